"""A decoder layer for a single token, whose time goes as much to launches as to reading weights.

The residual stream stays a few unsummed terms. Each matmul's kernel sums them and applies the norm or the gate before
it, and adds the residual after it. A projection that the kernel cannot take runs as it does for any other batch.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

from pallas_kernels.arrays import pad_to
from pallas_kernels.matmul.api import matmul
from pallas_kernels.vector.api import suits, vector_matmul
from pallas_kernels.vector.plan import MOST_SPLITS
from pallas_kernels.vector.row import Row, Terms, sum_terms
from qjax.model.attention import Context, LayerCache
from qjax.model.decoder_layer import DecoderLayer
from qjax.model.layers import ACTIVATIONS, MLP, Norm, activated
from qjax.model.linear import QuantizedLinear
from qjax.model.projections import ColumnParallel, RowParallel

# Those that a kernel can compute.
_GATES = ("silu", "gelu_tanh")


def gains_from(layer: DecoderLayer) -> bool:
    return layer.pre_norm and any(map(_suits, [*layer.attention.qkv.parts, layer.attention.out.linear]))


def as_terms(x: Float[Array, "1 1 width"]) -> Terms:
    """As many as a layer usually leaves, so that the first layer needs no kernels of its own."""
    return pad_to(x[0], (MOST_SPLITS, x.shape[-1]))


@jax.jit
def run_layer(
    layer: DecoderLayer, stream: Terms, context: Context, cache: LayerCache | None
) -> tuple[Terms, LayerCache | None]:
    """`DecoderLayer.__call__`, from terms to terms."""
    attention, mlp, dtype = layer.attention, layer.mlp, layer.dtype
    with jax.named_scope("attention"):
        heads = _token(_expand(attention.qkv, layer.attention_norm, stream, dtype)).astype(dtype)
        mixed, cache = attention.mix(heads, context, cache)
        stream = _contract(attention.out, Row(mixed[0], dtype), layer.attention_out_norm, stream)
    if not isinstance(mlp, MLP):
        return _added(mlp(layer.mlp_norm(_token(stream)).astype(dtype)), layer.mlp_out_norm, stream), cache
    with jax.named_scope("mlp"):
        inner = _expand(mlp.expand, layer.mlp_norm, stream, dtype)
        if mlp.gated and mlp.activation in _GATES:
            row = Row(inner, dtype, gate=ACTIVATIONS[mlp.activation])
        else:
            row = Row(activated(_token(inner), mlp.activation, gated=mlp.gated)[0], dtype)
        return _contract(mlp.contract, row, layer.mlp_out_norm, stream), cache


def _expand(projection: ColumnParallel, norm: Norm, stream: Terms, dtype: jnp.dtype) -> Terms:
    is_adapted = any(adapter is not None for adapter in projection.adapters)
    if is_adapted or norm.centred or norm.bias is not None or not all(map(_suits, projection.parts)):
        return projection(norm(_token(stream)).astype(dtype))[0]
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
    return _added(_token(_product([projection.linear], row)), out_norm, stream)


def _added(change: Float[Array, "1 1 width"], out_norm: Norm | None, stream: Terms) -> Terms:
    return (_token(stream) + (change if out_norm is None else out_norm(change)))[0]


def _product(linears: Iterable[Any], row: Row, onto: Terms | None = None) -> Terms:
    return _multiply(row, [(linear.weight, linear.inputs) for linear in linears], onto)


_multiply = custom_vmap(vector_matmul)


@_multiply.def_vmap
def _as_a_batch(size: int, batched: Any, *arguments: Any) -> tuple[Array, bool]:
    """Mapped tokens are many tokens, whose matmul reads the weights once for all."""

    def plain(row: Row, weights: Any, onto: Terms | None) -> Terms:
        y = jnp.concatenate([matmul(row.value(), *pair, out_dtype=jnp.float32) for pair in weights])
        return pad_to(
            (y if onto is None else y + sum_terms(onto))[None], jax.eval_shape(vector_matmul, row, weights).shape
        )

    axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, list(batched))
    return jax.vmap(lambda own: plain(*own), [axes])(list(arguments)), True


def _suits(linear: QuantizedLinear) -> bool:
    return suits(linear.weight, linear.inputs)


def _token(terms: Terms) -> Float[Array, "1 1 N"]:
    return sum_terms(terms)[None, None]
