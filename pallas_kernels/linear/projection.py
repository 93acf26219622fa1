"""A linear layer with all that its kernels can take over from its neighbours. Only `project` chooses among them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.arrays.basics import pad_to, standing_in, sum_terms
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.quantizers import InputQuantizer, RowCut
from pallas_kernels.arrays.stacks import Stacking, TileExperts
from pallas_kernels.arrays.sums import Sum, Terms
from pallas_kernels.linear.api import matmul
from pallas_kernels.linear.transforms import Matrix
from pallas_kernels.linear.vector import api as vector
from pallas_kernels.target import Target

# For up to so many tokens, the single-token kernel multiplies a few floats sooner than XLA and cuBLAS do.
# With 32, a router takes it 7 us, and cuBLAS 4.
MOST_SINGLE_TOKENS = 16


class Linear(NamedTuple):
    """A float or prepared weight, how its input is rounded, and its bias.

    Attributes:
        chosen: The weight is several float matrices, and each token takes this one. With -1 it gets anything.
    """

    weight: Matrix
    inputs: InputQuantizer | None = None
    bias: Float[Array, " N"] | None = None
    chosen: Int32[Array, " tokens"] | None = None

    @property
    def operand(self) -> vector.Operand:
        if self.chosen is None:
            return vector.Operand(self.weight, self.inputs, self.bias)
        count, rows, width = (floats := jnp.asarray(self.weight)).shape
        return vector.Operand(floats.reshape(-1, width), experts=TileExperts(self.chosen, Stacking(count, rows)))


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
    (w, inputs, *_), *others = linears
    if isinstance(w, QuantizedArray) and w.column_order is not None and inputs is None and not others:
        # The kernels for a few tokens take columns only as they are stored.
        stored = linears[0]._replace(weight=dataclasses.replace(w, column_order=None))
        rows = Sum.of(x.value()[..., w.column_order])
        return project(rows, [stored], target, onto=onto, out_dtype=out_dtype, cut=cut)[0], Sum.of(x.total(), x.dtype)
    if cut is None and _take_one_launch(x, [linears], target):
        (result,), stream = _in_one_launch(x, [linears], target, onto)
        return result, stream
    if cut is None and _are_streamed(x, linears, target):
        terms, total = _streamed(x, [each.weight for each in linears], target, out_dtype)
        return Sum(terms, x.dtype, None if onto is None else onto.total()), Sum.of(total, x.dtype)
    if cut is None and target.is_hopper and len(linears) == 1 and vector.rounds_rows(x, *linears[0][:2]):
        y, total = _rounded_in_a_kernel(x, linears[0], target, out_dtype)
    else:
        value, total = x.value(), x.total()
        y = jnp.concatenate([_plain(value, each.operand, target, out_dtype, cut) for each in linears], axis=-1)
    return Sum.of(y, x.dtype) if onto is None else onto.plus(y), Sum.of(total, x.dtype)


def project_each(
    x: Sum, groups: Sequence[Sequence[Linear]], target: Target, out_dtypes: Sequence[DTypeLike | None]
) -> tuple[list[Sum], Sum]:
    """`project` for several groups of layers, which for a few tokens may share a launch."""
    if _take_one_launch(x, groups, target):
        return _in_one_launch(x, groups, target, None)
    if _are_streamed(x, linears := [each for group in groups for each in group], target):
        y, stream = project(x, linears, target, out_dtype=jnp.float32)
        ends = itertools.accumulate(sum(each.weight.shape[0] for each in group) for group in groups[:-1])
        return [Sum(terms, x.dtype) for terms in jnp.split(y.terms, list(ends), axis=-1)], stream
    chooses = len(groups) == 2 and groups[1][0].chosen is not None and _take_one_launch(x, groups[1:], target)
    if chooses and x.norm is not None and vector.works_out(x) and math.prod(x.tokens) > 1:
        # The launch for each token's own weights does the norm too, which spares XLA two.
        x, own = x.without_residual(), [[groups[1][0].operand]]
        value, narrow = vector.vector_matmul(x.reshaped((math.prod(x.tokens),)), own, target, with_value=True)
        y, _ = project(Sum.of(value.reshape(*x.tokens, -1)), groups[0], target, out_dtype=out_dtypes[0])
        return [y, Sum(narrow, x.dtype).reshaped(x.tokens)], x.normed(None)
    y, stream = project(x, groups[0], target, out_dtype=out_dtypes[0])
    summed = x if x.residual is None else dataclasses.replace(x, terms=stream.total()[None], residual=None)
    later = zip(groups[1:], out_dtypes[1:], strict=True)
    return [y, *(project(summed, each, target, out_dtype=dtype)[0] for each, dtype in later)], stream


def for_several_products(x: Sum, target: Target) -> tuple[Sum, Sum]:
    """The same value, and `x` before its norm. A few tokens' kernels each work it out; for more that is done once."""
    if (count := math.prod(x.tokens)) <= MOST_SINGLE_TOKENS:
        return x.without_residual(), x.normed(None)

    def in_turn(rows: Sum) -> tuple[Array, Array]:
        return rows.value(), rows.total()

    work_out = standing_in(vector.normed_rows, in_turn) if vector.norms_rows(x, target) else in_turn
    value, total = (each.reshape(*x.tokens, -1) for each in work_out(x.reshaped((count,))))
    return Sum.of(value), Sum.of(total, x.dtype)


def _plain(
    x: Float[Array, "*tokens K"],
    operand: vector.Operand,
    target: Target,
    out_dtype: DTypeLike,
    cut: RowCut | None,
) -> Float[Array, "*tokens N"]:
    weight, inputs, bias, experts, _ = operand
    if experts is not None:
        own = (
            jnp.asarray(weight).reshape(experts.stacking.experts, -1, x.shape[-1]).at[experts.experts].get(mode="clip")
        )
        y = (x.reshape(len(own), 1, -1).astype(jnp.float32) * own).sum(-1)
        return y.reshape(*x.shape[:-1], -1).astype(out_dtype)
    y = matmul(x, weight, inputs, target=target, out_dtype=out_dtype if bias is None else jnp.float32, cut=cut)
    return y if bias is None else (y + bias).astype(out_dtype)


def _take_one_launch(x: Sum, groups: Sequence[Sequence[Linear]], target: Target) -> bool:
    """Several tokens do only if each has weights of its own, or if a few meet nothing but floats."""
    operands, count = [[each.operand for each in group] for group in groups], math.prod(x.tokens)
    are_floats = not any(isinstance(each.weight, QuantizedArray) for group in operands for each in group)
    is_few = 0 < count <= (MOST_SINGLE_TOKENS if are_floats else 1) or all(
        each.experts for group in operands for each in group
    )
    return is_few and all(vector.takes(each, x.dtype, target, alone=count == len(groups) == 1) for each in operands)


def _are_streamed(x: Sum, linears: Sequence[Linear], target: Target) -> bool:
    return vector.streams(math.prod(x.tokens), [each.operand for each in linears], x.dtype, target)


def _in_one_launch(
    x: Sum, groups: Sequence[Sequence[Linear]], target: Target, onto: Sum | None
) -> tuple[list[Sum], Sum]:
    """It works out `x`, multiplies it, and adds `onto`. Each result stays a few terms."""

    def in_one_kernel(rows: Sum, operands: Any, added: Terms | None) -> list[Terms]:
        return vector.vector_matmul(rows, operands, target, added)

    def as_in_a_batch(rows: Sum, operands: Any, added: Terms | None) -> list[Terms]:
        def of(group: Sequence[vector.Operand], like: Any) -> Terms:
            y = jnp.hstack([_plain(rows.value(), each, target, jnp.float32, None) for each in group])
            return pad_to((y if added is None else y + sum_terms(added))[None], like.shape)

        return list(map(of, operands, jax.eval_shape(in_one_kernel, rows, operands, added)))

    def finished(terms: Terms) -> Sum:
        y = Sum(terms, x.dtype).reshaped(x.tokens)
        return y if onto is None or fuses_sum else onto.plus(y.total())

    count = math.prod(x.tokens)
    in_kernel = count == 1 or (count <= MOST_SINGLE_TOKENS and x.norm is not None)
    x = x.without_residual() if in_kernel else x
    rows = (x if in_kernel and vector.works_out(x) else Sum.of(x.value())).reshaped((count,))
    fuses_sum = onto is not None and len(groups[0]) == count == 1
    added = onto.without_residual().reshaped(()).terms if onto is not None and fuses_sum else None
    operands = [[each.operand for each in group] for group in groups]
    return list(map(finished, standing_in(in_one_kernel, as_in_a_batch)(rows, operands, added))), x.normed(None)


def _streamed(
    x: Sum, weights: Sequence[Matrix], target: Target, out_dtype: DTypeLike
) -> tuple[Terms, Float32[Array, "*tokens K"]]:
    """A few tokens' products stay terms, for the next launch to add. Also `x.total()`."""
    from pallas_kernels.linear.words import word_terms

    def in_turn(rows: Sum, weights: Sequence[Matrix]) -> tuple[Array, Array]:
        y = jnp.hstack([matmul(rows.value(), w, target=target, out_dtype=jnp.float32) for w in weights])
        like = jax.eval_shape(fused, rows, weights)[0]
        return pad_to(y[None], like.shape).astype(like.dtype), rows.total()

    fused = functools.partial(word_terms, out_dtype=out_dtype, target=target)
    terms, total = standing_in(fused, in_turn)(x.reshaped((math.prod(x.tokens),)), weights)
    return terms.reshape(len(terms), *x.tokens, -1), total.reshape(*x.tokens, -1)


def _rounded_in_a_kernel(
    x: Sum, linear: Linear, target: Target, out_dtype: DTypeLike
) -> tuple[Float[Array, "*tokens N"], Float32[Array, "*tokens K"]]:
    """One launch works out every token's row and rounds it to 8 bits, and another multiplies. Also `x.total()`."""
    dtype = out_dtype if linear.bias is None else jnp.dtype(jnp.float32)

    def in_turn(rows: Sum, weight: Matrix, inputs: InputQuantizer) -> tuple[Array, Array]:
        return matmul(rows.value(), weight, inputs, target=target, out_dtype=dtype), rows.total()

    rows = (x.without_residual() if x.gated else x).reshaped((math.prod(x.tokens),))
    fused = functools.partial(vector.rows_matmul, target=target, out_dtype=dtype)
    y, total = standing_in(fused, in_turn)(rows, linear.weight, linear.inputs)
    y = y if linear.bias is None else (y + linear.bias).astype(out_dtype)
    return y.reshape(*x.tokens, -1), total.reshape(*x.tokens, -1)
