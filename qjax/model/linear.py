"""Linear layers over packed or float weights."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import QuantizedArray, Scheme
from pallas_kernels.arrays import AnyArray
from pallas_kernels.matmul.api import matmul, prepare
from pallas_kernels.quantizers import InputQuantizer

Weight = QuantizedArray | Float[AnyArray, "N K"]


class QuantizedLinear(nnx.Module):
    """`x @ weight.T + bias`, with the weight kept packed and laid out once for its backend.

    Args:
        weight: A `QuantizedArray`, or a float matrix, of shape [out, in].
        bias: Added to the result.
        inputs: Quantize `x` first: by a dynamic `Scheme`, or by an entry of a checkpoint's `input_schemes`.
        backend: "auto", "pallas" or "xla".
        dtype: The activations' dtype, for which the weight is laid out. Others work, but may rearrange it each call.
        axis_name: For a row-parallel layer inside `jax.shard_map`, the mesh axis across which `in` is cut.
    """

    def __init__(
        self,
        weight: Weight,
        *,
        bias: Float[AnyArray, " N"] | None = None,
        inputs: Scheme | InputQuantizer | None = None,
        backend: str = "auto",
        dtype: DTypeLike = jnp.bfloat16,
        axis_name: str | None = None,
    ) -> None:
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape {weight.shape[:1]} to match the weight, not {bias.shape}")
        self.backend = backend
        self.axis_name = axis_name
        self.inputs = nnx.data(jax.device_put(InputQuantizer.of(inputs)))
        self.bias = nnx.data(jax.device_put(bias))
        self.weight = nnx.data(self._prepared(jax.device_put(weight), dtype))

    def __call__(self, x: Float[Array, "*batch K"], *, out_dtype: DTypeLike | None = None) -> Float[Array, "*batch N"]:
        out_dtype = out_dtype or x.dtype
        sum_dtype = out_dtype if self.bias is None and self.axis_name is None else jnp.float32
        y = matmul(x, self._prepared(self.weight, x.dtype), self.inputs, out_dtype=sum_dtype, axis_name=self.axis_name)
        if self.axis_name is not None:
            y = jax.lax.psum(y, self.axis_name)
        return (y if self.bias is None else y + self.bias).astype(out_dtype)

    def _prepared(self, weight: Weight, dtype: DTypeLike) -> Weight:
        return prepare(weight, dtype, self.inputs, self.backend) if isinstance(weight, QuantizedArray) else weight


class FusedLinear(nnx.Module):
    """Projections of one input, such as q, k and v, in as few matmuls as their schemes allow."""

    def __init__(self, parts: Sequence[QuantizedLinear]) -> None:
        self.parts = nnx.List(parts)

    def __call__(self, x: Float[Array, "*batch K"]) -> Float[Array, "*batch N"]:
        return jnp.concatenate([part(x) for part in self.parts], axis=-1)
