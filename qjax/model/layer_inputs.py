"""An embedding for each layer, which that layer gates and adds to the stream."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float32

from pallas_kernels import Norm, Sum
from qjax.model.projections import ColumnParallel


class LayerInputs(nnx.Module):
    """Mixes a projection of the token's embedding into its row of the layers' own table. Every device has all of it."""

    def __init__(self, projection: ColumnParallel, norm: Norm, size: int) -> None:
        self.projection = projection
        self.norm = nnx.data(norm)
        self.size = size

    def __call__(self, x: Sum, rows: Float32[Array, "B T all"]) -> Float32[Array, "B T layers size"]:
        shape = *x.tokens, -1, self.size
        projected = self.norm(self.projection(x)[0].total().reshape(shape) * x.width**-0.5)
        return (projected + rows.reshape(shape) * float(x.dtype.type(self.size**0.5))) * 0.5**0.5


class InputGate(nnx.Module):
    def __init__(self, gate: ColumnParallel, out: ColumnParallel, norm: Norm, activation: str) -> None:
        self.gate = gate
        self.out = out
        self.norm = nnx.data(norm)
        self.activation = activation

    def __call__(self, x: Sum, own: Sum) -> Sum:
        gates, x = self.gate(x)
        inner = Sum.of(jnp.concatenate([gates.total(), own.total()], axis=-1), x.dtype)
        return x.plus(self.norm(self.out(inner.activated(self.activation, gated=True))[0].total()))
