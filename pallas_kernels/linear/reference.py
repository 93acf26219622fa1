"""The matmul in plain XLA: the definition, and what runs where no kernel does.

For 8 rows on an H100, nothing has beaten widening a whole matrix for cuBLAS. Widening field by field is as quick.
Pieces that stay in the L2 cache, XLA's Triton products, and one reduction with a sum for each token are 1.4 to 2.7
times slower.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, UInt32

from pallas_kernels.arrays.basics import dot, pad_to, sum_terms
from pallas_kernels.arrays.bit_planes import plane_fields
from pallas_kernels.arrays.grid import Grid, product
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.target import Target

# Up to here, reading the packed words once for each row beats widening them once for all.
MOST_FUSED_ROWS = 4
# cuBLAS gives a product as small as a batch's router to a few blocks, unless it is split along K.
THIN_TOKENS, THIN_ROWS, THIN_SPLITS = 128, 512, 8


def packed_matmul(
    x: Float[Array, "M K"], w: QuantizedArray, dtype: DTypeLike, out_dtype: DTypeLike, target: Target
) -> Float[Array, "M N"]:
    """`x` times a canonical `w`. Where the weights have to be widened, both operands become `dtype`."""
    span = _span(w)
    if len(x) <= MOST_FUSED_ROWS and span % _codes_per_word(w) == 0:
        return _fused_matvec(x, w, _codes_per_word(w) if target.is_cpu else span, target).astype(out_dtype)
    return widen_then_dot(x.astype(dtype), w, lambda w: w.dequantize(dtype), out_dtype, target)


def float_matmul(
    x: Float[Array, "M K"], w: Float[Array, "N K"], out_dtype: DTypeLike, target: Target
) -> Float[Array, "M N"]:
    """`x` times float weights, which may be narrower than it."""
    if len(x) == 1 and not target.is_cpu:  # as a dot, XLA may widen all of w to float32 first
        return (lax.optimization_barrier(x).astype(jnp.float32) * w).sum(-1)[None].astype(out_dtype)
    is_thin = len(x) <= THIN_TOKENS and len(w) <= THIN_ROWS and w.shape[1] >= THIN_SPLITS * 256
    if target.is_hopper and is_thin and w.dtype == x.dtype != jnp.float32 and w.shape[1] % (8 * THIN_SPLITS) == 0:
        x, w = (each.reshape(len(each), THIN_SPLITS, w.shape[1] // THIN_SPLITS) for each in (x, w))
        return sum_terms(jnp.einsum("msk,nsk->smn", x, w, preferred_element_type=jnp.float32)).astype(out_dtype)
    if w.dtype == x.dtype:
        return dot(x, w, out_dtype, target)
    if len(x) <= MOST_FUSED_ROWS:
        xs, ws = (jnp.split(each, math.gcd(w.shape[1], 8), axis=-1) for each in (x[:, None], w))
        products = (a.astype(jnp.float32) * b.astype(jnp.float32) for a, b in zip(xs, ws, strict=True))
        return _sum_last(functools.reduce(operator.add, products), target).astype(out_dtype)
    return widen_then_dot(x, w, lambda w: w.astype(x.dtype), out_dtype, target)


def transposed_matmul(
    y: Float[Array, "M N"], w: QuantizedArray | Float[Array, "N K"], target: Target
) -> Float[Array, "M K"]:
    """`y @ w`, for the backward pass."""

    def widen(w: QuantizedArray | Float[Array, "N K"]) -> Float[Array, "N K"]:
        return w.dequantize(y.dtype) if isinstance(w, QuantizedArray) else w.astype(y.dtype)

    if not isinstance(w, QuantizedArray) and w.dtype == y.dtype:
        return dot(y, w, y.dtype, target, transposed=True)
    return widen_then_dot(y, w, widen, y.dtype, target, transposed=True)


def widen_then_dot(
    x: Float[Array, "M K"],
    w: Any,
    widen: Callable[[Any], Float[Array, "N K"]],
    out_dtype: DTypeLike,
    target: Target,
    *,
    transposed: bool = False,
) -> Float[Array, "M N"]:
    """Widen `w` only once `x` is ready. Left to itself, XLA widens every layer's weights at the start."""
    if not target.is_cpu:
        x, w = lax.optimization_barrier((x, w))
        return dot(x, lax.optimization_barrier(widen(w)), out_dtype, target, transposed=transposed)

    # The CPU's scheduler ignores barriers, but cannot move work out of a branch that depends on x.
    def multiply() -> Float[Array, "M N"]:
        return dot(x, widen(w), out_dtype, target, transposed=transposed)

    return lax.cond(jnp.abs(x[0, 0]) != -1, multiply, lambda: jnp.zeros_like(jax.eval_shape(multiply)))


def _computed_once(x: Float32[Array, "..."], target: Target) -> Float32[Array, "..."]:
    """Or XLA works out whatever made `x` again for every row of the weights. jax 0.10's CPU ignores the barrier."""
    if target.is_cpu and jax.__version_info__ < (0, 11):
        return lax.cond(jnp.abs(x.ravel()[0]) != -1, lambda: x, lambda: -x)
    return lax.optimization_barrier(x)


def _sum_last(terms: Float32[Array, "M N terms"], target: Target) -> Float32[Array, "M N"]:
    """On a CPU, XLA hands a sum and the products before it to a library that wants their factors widened in memory."""
    return terms @ lax.optimization_barrier(jnp.ones(terms.shape[-1], jnp.float32)) if target.is_cpu else terms.sum(-1)


def _codes_per_word(w: QuantizedArray) -> int:
    return 32 // plane_fields(w.scheme.bits)[0][1]


def _span(w: QuantizedArray) -> int:
    """The most columns that tile a row of words without crossing any block's edge."""
    blocks = [grid.block[1] for grid in w.grids if grid.values.shape[1] > 1]
    return math.gcd(w.planes[0].shape[1] * _codes_per_word(w), *blocks)


def _fused_matvec(x: Float[Array, "M K"], w: QuantizedArray, span: int, target: Target) -> Float32[Array, "M N"]:
    """One multiply-and-sum over the words, which XLA fuses so that nothing is widened in memory."""
    (rows, words), per_word = w.planes[0].shape, _codes_per_word(w)
    spans = words * per_word // span

    def per_span(*factors: Grid, first_divides: bool = False) -> Float32[Array, "N spans 1"]:
        return jnp.asarray(product(factors, (rows, spans * span), (1, span), first_divides))[..., None]

    if w.column_order is not None:
        x = x[:, w.column_order]
    x = pad_to(x.astype(jnp.float32), (spans * span,)).reshape(len(x), 1, spans, -1, per_word)
    x = jnp.moveaxis(x, -1, 0)
    x = _computed_once(x.ravel(), target).reshape(x.shape)  # flat, or XLA may leave it in the order that it had
    planes = [plane.reshape(rows, spans, -1) for plane in _aligned_planes(w)]
    total: Any = 0
    for i in range(per_word):
        codes: Any = 0
        for plane, (lowest, width) in zip(planes, plane_fields(w.scheme.bits), strict=True):
            codes |= ((plane >> (i * width)) & (2**width - 1)) << lowest
        values = w.encoding.values(codes)
        total += (values if w.zero_point is None else values - per_span(w.zero_point)) * x[i]
    total *= per_span(*w.scale, first_divides=w.scale_divides)
    if w.offset:
        total += per_span(*w.offset) * x.sum(0)
    return _sum_last(total.reshape(len(total), rows, -1), target)


def _aligned_planes(w: QuantizedArray) -> list[UInt32[Array, "N words"]]:
    """The planes, with narrow ones spread out so that word j of each starts with the same column."""
    first, *narrow = map(jnp.asarray, w.planes)
    (_, first_width), *fields = plane_fields(w.scheme.bits)
    aligned, word = [first], jnp.arange(first.shape[1], dtype=jnp.uint32)
    for plane, (_, width) in zip(narrow, fields, strict=True):
        sharers = first_width // width
        aligned.append(plane.repeat(sharers, axis=1)[:, : len(word)] >> (word % sharers * (32 // sharers)))
    return aligned
