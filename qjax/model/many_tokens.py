"""A decoder layer for many tokens and 8-bit inputs, where a quarter of the time would go to what lies between matmuls.

One kernel adds the last change to the residual stream, applies the norm or the gate, and rounds the result to codes. A
projection that it cannot serve runs as it does in any other pass.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from pallas_kernels.matmul.rows import rounds_rows, rows_matmul
from pallas_kernels.vector.row import Row
from qjax.model.attention import Context, LayerCache
from qjax.model.decoder_layer import DecoderLayer
from qjax.model.layers import ACTIVATIONS, KERNEL_GATES, MLP, Norm, activated
from qjax.model.linear import QuantizedLinear
from qjax.model.projections import ColumnParallel, RowParallel


class Stream(NamedTuple):
    """The residual stream, and a change that is yet to be added to it."""

    residual: Float32[Array, "B T width"]
    change: Float[Array, "B T width"]


def gains_from(layer: DecoderLayer) -> bool:
    return layer.pre_norm and _takes(layer.attention.qkv, layer.attention_norm)


def as_stream(x: Float32[Array, "B T width"], layer: DecoderLayer) -> Stream:
    """With a change of the kind that such a layer leaves, so that the first needs no kernels of its own."""
    return Stream(x, jnp.zeros(x.shape, layer.dtype if layer.mlp_out_norm is None else jnp.float32))


def total(stream: Stream) -> Float32[Array, "B T width"]:
    return stream.residual + stream.change


@jax.jit
def run_layer(
    layer: DecoderLayer, stream: Stream, context: Context, cache: LayerCache | None
) -> tuple[Stream, LayerCache | None]:
    """`DecoderLayer.__call__`, from stream to stream."""
    attention, mlp, dtype = layer.attention, layer.mlp, layer.dtype
    with jax.named_scope("attention"):
        qkv, residual = _expand(attention.qkv, layer.attention_norm, stream, dtype)
        mixed, cache = attention.mix(qkv[None], dtype, context, cache)
        stream = _changed(residual, _contract(attention.out, mixed, None), layer.attention_out_norm)
    if not isinstance(mlp, MLP) or not mlp.gated or mlp.activation not in KERNEL_GATES:
        return _changed(total(stream), mlp(layer.mlp_norm(total(stream)).astype(dtype)), layer.mlp_out_norm), cache
    with jax.named_scope("mlp"):
        inner, residual = _expand(mlp.expand, layer.mlp_norm, stream, dtype)
        return _changed(residual, _contract(mlp.contract, inner, mlp.activation), layer.mlp_out_norm), cache


def _expand(
    projection: ColumnParallel, norm: Norm, stream: Stream, dtype: jnp.dtype
) -> tuple[Float[Array, "B T N"], Float32[Array, "B T width"]]:
    """The projection of the normed stream, and the stream's total."""
    if not _takes(projection, norm):
        return projection(norm(total(stream)).astype(dtype)), total(stream)
    (linear,), (residual, change) = projection.parts, map(_rows, stream)
    rows = Row(change[None], dtype, gain=norm.weight, eps=norm.eps, adds_one=norm.adds_one, residual=residual)
    y, summed = rows_matmul(rows, linear.weight, linear.inputs, dtype if linear.bias is None else jnp.float32)
    y = y if linear.bias is None else (y + linear.bias).astype(dtype)
    return y.reshape(*stream.change.shape[:2], -1), summed.reshape(stream.change.shape)


def _contract(projection: RowParallel, x: Float[Array, "B T K"], gate: str | None) -> Float[Array, "B T width"]:
    linear = projection.linear
    if not projection.is_plain or not _suits(linear):
        return projection(x if gate is None else activated(x, gate, gated=True))
    rows = Row(_rows(x)[None], x.dtype, gate=None if gate is None else ACTIVATIONS[gate])
    return rows_matmul(rows, linear.weight, linear.inputs, x.dtype)[0].reshape(*x.shape[:2], -1)


def _changed(residual: Float32[Array, "B T width"], change: Float[Array, "B T width"], out_norm: Norm | None) -> Stream:
    return Stream(residual, change if out_norm is None else out_norm(change))


def _takes(projection: ColumnParallel, norm: Norm) -> bool:
    return norm.is_rms and not projection.is_adapted and len(projection.parts) == 1 and _suits(projection.parts[0])


def _suits(linear: QuantizedLinear) -> bool:
    return rounds_rows(linear.weight, linear.inputs)


def _rows(x: Float[Array, "B T K"]) -> Float[Array, "M K"]:
    return x.reshape(-1, x.shape[-1])
