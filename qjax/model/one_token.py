"""A decoder layer for a single token, whose time goes as much to launches as to reading weights.

The residual stream stays a few unsummed terms. Each matmul's kernel sums them and applies the norm or the gate before
it, and adds the residual after it. A projection that the kernel cannot take runs as it does for any other batch.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.arrays import mapped_as, pad_to, sum_terms
from pallas_kernels.matmul.api import matmul
from pallas_kernels.vector.api import suits, vector_matmul
from pallas_kernels.vector.plan import MOST_SPLITS
from pallas_kernels.vector.row import Row, Terms
from qjax.model.attention import Context, LayerCache
from qjax.model.decoder_layer import DecoderLayer
from qjax.model.layers import ACTIVATIONS, KERNEL_GATES, MLP, Norm, activated
from qjax.model.linear import QuantizedLinear
from qjax.model.projections import ColumnParallel, RowParallel


def gains_from(layer: DecoderLayer) -> bool:
    return layer.pre_norm and any(map(_suits, [*layer.attention.qkv.parts, layer.attention.out.linear]))


def as_stream(x: Float[Array, "1 1 width"], layer: DecoderLayer) -> Terms:
    """As many as such a layer usually leaves, so that the first needs no kernels of its own."""
    ends_in_kernel = isinstance(layer.mlp, MLP) and layer.mlp.contract.is_plain and layer.mlp_out_norm is None
    return pad_to(x[0], (MOST_SPLITS if ends_in_kernel else 1, x.shape[-1]))


def total(terms: Terms) -> Float[Array, "1 1 N"]:
    return sum_terms(terms)[None, None]


@jax.jit
def run_layer(
    layer: DecoderLayer, stream: Terms, context: Context, cache: LayerCache | None
) -> tuple[Terms, LayerCache | None]:
    """`DecoderLayer.__call__`, from terms to terms."""
    attention, mlp, dtype = layer.attention, layer.mlp, layer.dtype
    with jax.named_scope("attention"):
        terms = _expand(attention.qkv, layer.attention_norm, stream, dtype)
        mixed, cache = attention.mix(terms[:, None, None], dtype, context, cache)
        stream = _contract(attention.out, Row(mixed[0], dtype), layer.attention_out_norm, stream)
    if not isinstance(mlp, MLP):
        return _added(mlp(layer.mlp_norm(total(stream)).astype(dtype)), layer.mlp_out_norm, stream), cache
    with jax.named_scope("mlp"):
        inner = _expand(mlp.expand, layer.mlp_norm, stream, dtype)
        if mlp.gated and mlp.activation in KERNEL_GATES:
            row = Row(inner, dtype, gate=ACTIVATIONS[mlp.activation])
        else:
            row = Row(activated(total(inner), mlp.activation, gated=mlp.gated)[0], dtype)
        return _contract(mlp.contract, row, layer.mlp_out_norm, stream), cache


def _expand(projection: ColumnParallel, norm: Norm, stream: Terms, dtype: jnp.dtype) -> Terms:
    if projection.is_adapted or not norm.is_rms or not all(map(_suits, projection.parts)):
        return projection(norm(total(stream)).astype(dtype))[0]
    row = Row(stream, dtype, gain=norm.weight, eps=norm.eps, adds_one=norm.adds_one)
    terms = _product(projection.parts, row)
    if all(part.bias is None for part in projection.parts):
        return terms
    biases = [jnp.zeros(part.weight.shape[0]) if part.bias is None else part.bias for part in projection.parts]
    return (sum_terms(terms) + jnp.concatenate(biases))[None]


def _contract(projection: RowParallel, row: Row, out_norm: Norm | None, stream: Terms) -> Terms:
    if not projection.is_plain or not _suits(projection.linear):
        return _added(projection(row.value()[None, None]), out_norm, stream)
    if out_norm is None:
        return _product([projection.linear], row, onto=stream)
    return _added(total(_product([projection.linear], row)), out_norm, stream)


def _added(change: Float[Array, "1 1 width"], out_norm: Norm | None, stream: Terms) -> Terms:
    return (total(stream) + (change if out_norm is None else out_norm(change)))[0]


def _product(linears: Iterable[Any], row: Row, onto: Terms | None = None) -> Terms:
    return mapped_as(vector_matmul, _as_in_a_batch)(row, [(linear.weight, linear.inputs) for linear in linears], onto)


def _as_in_a_batch(row: Row, weights: Any, onto: Terms | None) -> Terms:
    """Mapped tokens are many tokens, whose matmul reads the weights once for all."""
    y = jnp.concatenate([matmul(row.value(), *pair, out_dtype=jnp.float32) for pair in weights])
    return pad_to((y if onto is None else y + sum_terms(onto))[None], jax.eval_shape(vector_matmul, row, weights).shape)


def _suits(linear: QuantizedLinear) -> bool:
    return suits(linear.weight, linear.inputs)
