"""The small modules in which families differ: embeddings, norms and MLPs."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int32

from checkpoints_convert.model_config import ModelConfig
from pallas_kernels import QuantizedArray
from pallas_kernels.rearrange import take_rows
from qjax.model.linear import Weight
from qjax.model.projections import ColumnParallel, RowParallel

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
# Those that a kernel can compute.
KERNEL_GATES = ("silu", "gelu_tanh")


def look_up(table: Weight, ids: Int32[Array, "B T"], size: int, axis_name: str | None) -> Float32[Array, "B T width"]:
    """Rows of an embedding table of `size` rows, of which each device along `axis_name` holds a run.

    A trace cannot raise, so an id outside the table gives NaN.
    """

    def own_rows(ids: Int32[Array, "B T"], otherwise: float) -> Float32[Array, "B T width"]:
        inside = (ids >= 0) & (ids < table.shape[0])
        flat = jnp.where(inside, ids, 0).reshape(-1)
        rows = take_rows(table, flat).dequantize() if isinstance(table, QuantizedArray) else table[flat]
        return jnp.where(inside[..., None], rows.reshape(*ids.shape, -1).astype(jnp.float32), otherwise)

    if axis_name is None:
        return own_rows(ids, jnp.nan)
    rows = jax.lax.psum(own_rows(ids - jax.lax.axis_index(axis_name) * table.shape[0], 0), axis_name)
    return jnp.where(((ids >= 0) & (ids < size))[..., None], rows, jnp.nan)


class Norm(nnx.Module):
    """RMS norm, or layer norm if `centred`, in float32. With `adds_one` it multiplies by 1 + weight."""

    def __init__(
        self,
        weight: Float[Array, " width"],
        bias: Float[Array, " width"] | None,
        *,
        eps: float,
        centred: bool,
        adds_one: bool,
    ) -> None:
        self.weight = nnx.data(weight)
        self.bias = nnx.data(bias)
        self.eps = eps
        self.centred = centred
        self.adds_one = adds_one

    @property
    def is_rms(self) -> bool:
        return not self.centred and self.bias is None

    def __call__(self, x: Float[Array, "*batch width"]) -> Float32[Array, "*batch width"]:
        x = x.astype(jnp.float32)
        if self.centred:
            x -= x.mean(-1, keepdims=True)
        gain = 1 + self.weight.astype(jnp.float32) if self.adds_one else self.weight
        x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.eps) * gain
        return x if self.bias is None else x + self.bias


def activated(hidden: Float[Array, "*batch inner"], name: str, *, gated: bool) -> Float[Array, "*batch width"]:
    """Computed in float32. A gated input holds the gates, and then what they multiply."""
    wide, activate = hidden.astype(jnp.float32), ACTIVATIONS[name]
    if not gated:
        return activate(wide).astype(hidden.dtype)
    gate, up = jnp.split(wide, 2, axis=-1)
    return (activate(gate) * up).astype(hidden.dtype)


class MLP(nnx.Module):
    """Gated or plain."""

    def __init__(self, config: ModelConfig, expand: ColumnParallel, contract: RowParallel) -> None:
        self.activation = config.hidden_act
        self.gated = config.gated_mlp
        self.expand = expand
        self.contract = contract

    @jax.named_scope("mlp")
    def __call__(self, x: Float[Array, "B T width"]) -> Float[Array, "B T width"]:
        return self.contract(self.inner(x))

    def inner(self, x: Float[Array, "B T width"]) -> Float[Array, "B T inner"]:
        return activated(self.expand(x), self.activation, gated=self.gated)
