"""A linear layer over packed or float weights."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels import QuantizedArray, Scheme
from pallas_kernels.arrays import AnyArray
from pallas_kernels.matmul.api import matmul, prepare
from pallas_kernels.quantizers import InputQuantizer, RowCut

Weight = QuantizedArray | Float[AnyArray, "N K"]


class QuantizedLinear(nnx.Module):
    """`x @ weight.T + bias`, with the weight kept packed and laid out once for its backend.

    Args:
        weight: A `QuantizedArray`, or a float matrix, of shape [out, in].
        bias: Added to the result.
        inputs: Quantize `x` first: by a dynamic `Scheme`, or by an entry of a checkpoint's `input_schemes`.
        backend: "auto", "pallas" or "xla".
        dtype: The activations' dtype, for which the weight is laid out. Others work, but may rearrange it each call.
    """

    def __init__(
        self,
        weight: Weight,
        *,
        bias: Float[AnyArray, " N"] | None = None,
        inputs: Scheme | InputQuantizer | None = None,
        backend: str = "auto",
        dtype: DTypeLike = jnp.bfloat16,
    ) -> None:
        if bias is not None and bias.shape != weight.shape[:1]:
            raise ValueError(f"bias must have shape {weight.shape[:1]} to match the weight, not {bias.shape}")
        self.backend = backend
        self.inputs = nnx.data(jax.tree.map(jnp.asarray, InputQuantizer.of(inputs)))
        self.bias = nnx.data(jax.tree.map(jnp.asarray, bias))
        self.weight = nnx.data(_prepared(self, jax.tree.map(jnp.asarray, weight), dtype))

    def __call__(self, x: Float[Array, "*batch K"], *, out_dtype: DTypeLike | None = None) -> Float[Array, "*batch N"]:
        out_dtype = out_dtype or x.dtype
        if self.bias is None:
            return product(self, x, out_dtype)
        return (product(self, x, jnp.float32) + self.bias).astype(out_dtype)


def product(
    layer: QuantizedLinear, x: Float[Array, "*batch K"], out_dtype: DTypeLike, cut: RowCut | None = None
) -> Float[Array, "*batch N"]:
    """The layer's result without its bias."""
    return matmul(x, _prepared(layer, layer.weight, x.dtype), layer.inputs, out_dtype=out_dtype, cut=cut)


def _prepared(layer: QuantizedLinear, weight: Weight, dtype: DTypeLike) -> Weight:
    return prepare(weight, dtype, layer.inputs, layer.backend) if isinstance(weight, QuantizedArray) else weight
