"""A linear layer over packed or float weights."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import AnyArray, InputQuantizer, Linear, QuantizedArray, Scheme, Target, matmul, prepare

Weight = QuantizedArray | Float[AnyArray, "N K"]


class QuantizedLinear(nnx.Module):
    """`x @ weight.T + bias`, with the weight kept packed and laid out once for its backend.

    Args:
        weight: A `QuantizedArray`, or a float matrix, of shape [out, in].
        bias: Added to the result.
        inputs: Quantize `x` first: by a dynamic `Scheme`, or by an entry of a checkpoint's `input_schemes`.
        backend: "auto", "pallas", "mma" or "xla".
        dtype: The activations' dtype, for which the weight is laid out. Others work, but may rearrange it each call.
    """

    def __init__(
        self,
        weight: Weight,
        *,
        bias: Float[AnyArray, " N"] | None = None,
        inputs: Scheme | InputQuantizer | None = None,
        backend: str | Target = "auto",
        dtype: DTypeLike = jnp.bfloat16,
    ) -> None:
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape {weight.shape[:1]} to match the weight, not {bias.shape}")
        self.target = Target.of(backend)
        self.inputs = nnx.data(jax.tree.map(jnp.asarray, InputQuantizer.of(inputs)))
        self.bias = nnx.data(jax.tree.map(jnp.asarray, bias))
        self.weight = nnx.data(prepare(jax.tree.map(jnp.asarray, weight), dtype, self.inputs, self.target))

    def __call__(self, x: Float[Array, "*batch K"], *, out_dtype: DTypeLike | None = None) -> Float[Array, "*batch N"]:
        x = jnp.asarray(x)
        y = matmul(
            x, *self.taking(x.dtype)[:2], target=self.target, out_dtype=out_dtype if self.bias is None else jnp.float32
        )
        return y if self.bias is None else (y + self.bias).astype(out_dtype or x.dtype)

    def taking(self, dtype: DTypeLike) -> Linear:
        """As `project` takes it, for activations of this type."""
        return Linear(prepare(self.weight, dtype, self.inputs, self.target), self.inputs, self.bias)
