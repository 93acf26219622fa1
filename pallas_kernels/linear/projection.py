"""A linear layer with all that its kernels can take over from its neighbours. Only `project` chooses among them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays.basics import pad_to, standing_in, sum_terms
from pallas_kernels.arrays.quantizers import InputQuantizer, RowCut
from pallas_kernels.arrays.sums import Sum, Terms
from pallas_kernels.linear.api import matmul
from pallas_kernels.linear.sm90.vector import api as vector
from pallas_kernels.linear.transforms import Matrix
from pallas_kernels.target import Target


class Linear(NamedTuple):
    """A float or prepared weight, how its input is rounded, and its bias."""

    weight: Matrix
    inputs: InputQuantizer | None = None
    bias: Float[Array, " N"] | None = None


def project(
    x: Sum,
    linears: Sequence[Linear],
    target: Target,
    *,
    onto: Sum | None = None,
    out_dtype: DTypeLike | None = None,
    cut: RowCut | None = None,
) -> tuple[Sum, Sum]:
    """`x.value()` through each linear layer, side by side, plus `onto`. `jax.grad` and `jax.vmap` work on it.

    It also gives back `x` before its norm, summed if that has been done anyway.

    Args:
        out_dtype: The narrowest type that the products may be rounded to. By default that of `x`.
        cut: How K is cut across devices, if an input's scale covers several. The caller sums across them.
    """
    out_dtype = jnp.dtype(out_dtype or x.dtype)
    may_fuse = cut is None and target.is_hopper
    if may_fuse and math.prod(x.tokens) == 1 and all(vector.suits(each.weight, each.inputs) for each in linears):
        return _single_token(x, linears, target, onto)
    if may_fuse and len(linears) == 1 and vector.rounds_rows(x, linears[0].weight, linears[0].inputs):
        y, total = _rounded_in_a_kernel(x, linears[0], target, out_dtype)
    else:
        value, total = x.value(), x.total()
        y = jnp.concatenate([_plain(value, each, target, out_dtype, cut) for each in linears], axis=-1)
    return Sum.of(y, x.dtype) if onto is None else onto.plus(y), Sum.of(total, x.dtype)


def _plain(
    x: Float[Array, "*tokens K"], linear: Linear, target: Target, out_dtype: DTypeLike, cut: RowCut | None
) -> Float[Array, "*tokens N"]:
    weight, inputs, bias = linear
    y = matmul(x, weight, inputs, target=target, out_dtype=out_dtype if bias is None else jnp.float32, cut=cut)
    return y if bias is None else (y + bias).astype(out_dtype)


def _single_token(x: Sum, linears: Sequence[Linear], target: Target, onto: Sum | None) -> tuple[Sum, Sum]:
    """One launch works out `x`, multiplies it, and adds `onto`. Its result stays a few terms."""

    def in_one_kernel(row: Sum, weights: Any, added: Terms | None) -> Terms:
        return vector.vector_matmul(row, weights, target, added)

    def as_in_a_batch(row: Sum, weights: Any, added: Terms | None) -> Terms:
        y = jnp.concatenate([matmul(row.value(), *pair, target=target, out_dtype=jnp.float32) for pair in weights])
        shape = jax.eval_shape(in_one_kernel, row, weights, added).shape
        return pad_to((y if added is None else y + sum_terms(added))[None], shape)

    x = x.without_residual()
    row = _with_tokens(x if vector.works_out(x) else Sum.of(x.value()), ())
    fuses_sum = onto is not None and len(linears) == 1
    added = _with_tokens(onto.without_residual(), ()).terms if onto is not None and fuses_sum else None
    terms = standing_in(in_one_kernel, as_in_a_batch)(row, [(each.weight, each.inputs) for each in linears], added)
    if any(each.bias is not None for each in linears):
        biases = [jnp.zeros(each.weight.shape[0]) if each.bias is None else each.bias for each in linears]
        terms = (sum_terms(terms) + jnp.concatenate(biases))[None]
    y = _with_tokens(Sum(terms, x.dtype), x.tokens)
    return y if onto is None or fuses_sum else onto.plus(y.total()), x.normed(None)


def _rounded_in_a_kernel(
    x: Sum, linear: Linear, target: Target, out_dtype: DTypeLike
) -> tuple[Float[Array, "*tokens N"], Float32[Array, "*tokens K"]]:
    """One launch works out every token's row and rounds it to 8 bits, and another multiplies. Also `x.total()`."""
    dtype = out_dtype if linear.bias is None else jnp.dtype(jnp.float32)

    def in_turn(rows: Sum, weight: Matrix, inputs: InputQuantizer) -> tuple[Array, Array]:
        return matmul(rows.value(), weight, inputs, target=target, out_dtype=dtype), rows.total()

    rows = _with_tokens(x.without_residual() if x.gated else x, (math.prod(x.tokens),))
    fused = functools.partial(vector.rows_matmul, target=target, out_dtype=dtype)
    y, total = standing_in(fused, in_turn)(rows, linear.weight, linear.inputs)
    y = y if linear.bias is None else (y + linear.bias).astype(out_dtype)
    return y.reshape(*x.tokens, -1), total.reshape(*x.tokens, -1)


def _with_tokens(x: Sum, tokens: tuple[int, ...]) -> Sum:
    residual = None if x.residual is None else x.residual.reshape(*tokens, -1)
    return dataclasses.replace(x, terms=x.terms.reshape(len(x.terms), *tokens, -1), residual=residual)
