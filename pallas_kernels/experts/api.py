"""Sending tokens through their experts, the grouped matmul that does it, and the choice of what runs that."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.arrays.basics import pad_to, standing_in
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.quantizers import InputQuantizer
from pallas_kernels.arrays.ranking import Ranking
from pallas_kernels.arrays.stacks import Stacking, TileExperts
from pallas_kernels.arrays.sums import Sum, Terms
from pallas_kernels.block_fp8.reference import BLOCK
from pallas_kernels.experts import reference
from pallas_kernels.experts.dispatch import MOST_COMPARED, Dispatch, stay_in_order
from pallas_kernels.experts.reference import Stack
from pallas_kernels.linear import api as linear
from pallas_kernels.linear.projection import Linear
from pallas_kernels.linear.sm80.folded_layout import FoldedLayout
from pallas_kernels.linear.sm80.word_layout import ROW_TILE, WordLayout
from pallas_kernels.linear.sm90.byte_layout import ByteLayout
from pallas_kernels.linear.vector import api as vector
from pallas_kernels.target import Target

# Up to so many tiles of one row each take the single-token kernel, if each has a multiprocessor.
MOST_VECTOR_TILES = 128
# From what `Ranking.highest` gives, to each choice's weight and the total that divides their sum. Dividing the weights
# would be a launch of its own.
Weighing = Callable[[Int32[Array, "M k"], Float32[Array, "M k"]], tuple[Float32[Array, "M k"], Float32[Array, "M 1"]]]


class Experts(NamedTuple):
    """A float or prepared stack, how it is stacked, and how its input is rounded. Calibration may `watch` it."""

    weight: Stack
    stacking: Stacking
    inputs: InputQuantizer | None
    bias: Float[Array, " stacked"] | None = None
    watch: Callable[[Float[Array, "rows K"], Dispatch], None] | None = None


def route_experts(
    x: Sum,
    ranking: Ranking,
    weigh: Weighing,
    expand: Sequence[Experts],
    contract: Experts,
    gate: Callable[[Sum], Sum],
    target: Target,
    beside: tuple[Sum, Linear] | None = None,
) -> tuple[Float32[Array, "M K"], Float32[Array, "1 K"] | None]:
    """Each token's weighted sum of those gated MLPs that it chooses and this device holds.

    Then the product that is `beside` theirs, such as a shared expert's last, if it could join their last launch.
    """
    x = x.reshaped((len(ranking.keys),))
    if _ranks_itself(x, expand, ranking, target):
        expanded, chosen, shares = _through_ranked(x, _operands(expand, None), ranking, target)
        dispatch = Dispatch.of(ranking.among_held(chosen), ranking.held)
    else:
        chosen, shares, dispatch = sorted_choices(ranking, target)
        expanded = _through(x if dispatch.is_in_order else Sum.of(dispatch.spread(x.value())), expand, dispatch, target)
    inner, other = gate(expanded), None
    if beside is not None and (both := _with_slices(inner, contract, dispatch, *beside, target)):
        own, slices = jnp.split(through_stacks(inner, both, target).total(), [contract.stacking.outputs], axis=1)
        y, other = Sum.of(own, inner.dtype), slices.reshape(1, -1)
    else:
        y = _through(inner, [contract], dispatch, target)
    weights, total = weigh(chosen, shares)
    return dispatch.combine(y.total(), weights) / total, other


def sorted_choices(ranking: Ranking, target: Target) -> tuple[Int32[Array, "M k"], Float32[Array, "M k"], Dispatch]:
    """`ranking.highest()`, and the tiles of those that this device holds."""

    def in_turn(ranking: Ranking) -> tuple[Array, Array, Dispatch]:
        chosen, shares = ranking.highest()
        return chosen, shares, Dispatch.of(ranking.among_held(chosen), ranking.held)

    def in_kernels(ranking: Ranking) -> tuple[Array, Array, Dispatch]:
        from pallas_kernels.experts.sm90 import sorting

        chosen, shares = sorting.highest(ranking)
        return chosen, shares, sorting.dispatch_of(chosen, ranking)

    suits = vector.ranks(ranking) and ranking.choices % 8 == 0 and ranking.choices <= MOST_COMPARED
    suits &= not stay_in_order(len(ranking.keys), ranking.per_token, ranking.held)
    has_kernels = target.is_hopper and not target.why_no_kernel(operation="experts")
    return (standing_in(in_kernels, in_turn) if suits and has_kernels else in_turn)(ranking)


def through_stacks(rows: Sum, stacks: Sequence[Any], target: Target) -> Sum:
    """Tiles of `rows`, or one row for each equal run of tiles, times each `Operand`, side by side."""
    if not _are_single(rows, stacks, len(stacks[0].experts.experts), target):
        return Sum.of(_in_tiles(rows, stacks, target), rows.dtype)

    def in_one_kernel(rows: Sum, stacks: Any) -> Terms:
        return vector.vector_matmul(rows, [stacks], target)[0]

    def as_terms(rows: Sum, stacks: Any) -> Terms:
        shape = jax.eval_shape(in_one_kernel, rows, stacks).shape
        return pad_to(_in_tiles(rows, stacks, target)[None].astype(jnp.float32), shape)

    return Sum(standing_in(in_one_kernel, as_terms)(_for_one_kernel(rows), stacks), rows.dtype)


def _operands(stacks: Sequence[Experts], tile_experts: Any) -> list[vector.Operand]:
    return [vector.Operand(w, inputs, bias, TileExperts(tile_experts, own)) for w, own, inputs, bias, _ in stacks]


def _with_slices(
    inner: Sum, stack: Experts, dispatch: Dispatch, x: Sum, linear: Linear, target: Target
) -> list[vector.Operand] | None:
    """The stack, and then a lone token's `linear` as another, of which each choice takes a slice of the rows."""
    tiles, outputs = len(dispatch.tile_experts), linear.weight.shape[0]
    if math.prod(x.tokens) > 1 or x.width != inner.width or outputs % (tiles * BLOCK) or stack.watch:
        return None
    slices = TileExperts(dispatch.tile_experts, Stacking(tiles, outputs // tiles))
    row = _for_one_kernel(x.reshaped((1,)))
    both = [*_operands([stack], dispatch.tile_experts), vector.Operand(linear.weight, linear.inputs, None, slices, row)]
    return both if linear.bias is None and _are_single(inner, both, tiles, target) else None


def _through(rows: Sum, stacks: Sequence[Experts], dispatch: Dispatch, target: Target) -> Sum:
    for watch in (each.watch for each in stacks if each.watch is not None):
        watch(_repeated(rows, len(dispatch.row_tokens)), dispatch)
    return through_stacks(rows, _operands(stacks, dispatch.tile_experts), target)


def _ranks_itself(x: Sum, stacks: Sequence[Experts], ranking: Ranking, target: Target) -> bool:
    is_plain = stay_in_order(x.tokens[0], ranking.per_token, ranking.held) and not any(each.watch for each in stacks)
    return is_plain and vector.ranks(ranking) and _are_single(x, _operands(stacks, None), ranking.choices, target)


def _through_ranked(
    x: Sum, stacks: Sequence[Any], ranking: Ranking, target: Target
) -> tuple[Sum, Int32[Array, "M k"], Float32[Array, "M k"]]:
    """A row for each choice; and `ranking.highest()`."""

    def in_one_kernel(rows: Sum, stacks: Any, ranking: Ranking) -> list[Array]:
        return vector.vector_matmul(rows, [stacks], target, ranking=ranking)

    def in_turn(rows: Sum, stacks: Any, ranking: Ranking) -> list[Array]:
        chosen, shares = (each.ravel() for each in ranking.highest())
        listed = [
            each._replace(experts=TileExperts(ranking.among_held(chosen), each.experts.stacking)) for each in stacks
        ]
        shape = jax.eval_shape(in_one_kernel, rows, stacks, ranking)[-1].shape
        return [chosen, shares, pad_to(_in_tiles(rows, listed, target)[None].astype(jnp.float32), shape)]

    chosen, shares, terms = standing_in(in_one_kernel, in_turn)(_for_one_kernel(x), stacks, ranking)
    return Sum(terms, x.dtype), chosen.reshape(-1, ranking.per_token), shares.reshape(-1, ranking.per_token)


def _are_single(rows: Sum, stacks: Sequence[Any], tiles: int, target: Target) -> bool:
    """Whether the single-token kernel takes them."""
    is_few = rows.tokens[0] <= tiles <= min(MOST_VECTOR_TILES, target.multiprocessors)
    is_packed = isinstance(stacks[0].weight, QuantizedArray)
    return is_few and is_packed and "experts" not in target.failed and vector.takes(stacks, rows.dtype, target)


def _for_one_kernel(rows: Sum) -> Sum:
    return rows.without_residual() if vector.works_out(rows) else Sum.of(rows.value())


def _in_tiles(rows: Sum, stacks: Sequence[Any], target: Target) -> Float[Array, "rows N"]:
    tiles = len(stacks[0].experts.experts)

    def product(
        w: Stack, inputs: InputQuantizer | None, bias: Array | None, own: TileExperts, row: Sum | None
    ) -> Array:
        x, experts = (rows, own.experts) if row is None else (row, jnp.arange(tiles))
        y = grouped_matmul(_repeated(x, max(tiles, *x.tokens)), w, experts, own.stacking, inputs, target=target)
        return y if bias is None else y.astype(jnp.float32) + own.for_each_row(bias, len(y))

    return jnp.hstack([product(*each) for each in stacks])


def _repeated(rows: Sum, count: int) -> Float[Array, "count K"]:
    return rows.value().repeat(count // rows.tokens[0], axis=0)


def explain_experts(w: Stack, rows_each: int, dtype: DTypeLike, target: Target) -> str | None:
    """Why no kernel multiplies this stack by `dtype` activations, or None if one does."""
    uneven = f"the kernel takes experts of a multiple of {ROW_TILE} rows, not {rows_each}"
    return linear.explain_linear(w, dtype, target, "experts") or target.why_no_kernel(
        uneven if rows_each % ROW_TILE else None
    )


def prepare_experts(
    w: Stack, stacking: Stacking, dtype: DTypeLike, inputs: InputQuantizer | None, target: Target
) -> Stack:
    """The stack in the layout of whatever will multiply it. `w.canonical()` undoes this."""
    if not isinstance(w, QuantizedArray):
        return w
    if explain_experts(w, stacking.rows, dtype, target):
        return w.canonical()
    return linear.lay_out(w, inputs, target, math.gcd(stacking.rows, BLOCK))


@functools.partial(jax.jit, static_argnames=("stacking", "target"))
def grouped_matmul(
    x: Float[Array, "rows K"],
    w: Stack,
    tile_experts: Int32[Array, " tiles"],
    stacking: Stacking,
    inputs: InputQuantizer | None = None,
    *,
    target: Target,
) -> Float[Array, "rows N"]:
    """Each tile of a `Dispatch` times its expert, from a float stack or a prepared one. An idle tile gives anything.

    A stored input scale has an entry for each expert. Gradients pass straight through the rounding of `x`.
    """
    if x.ndim != 2 or x.shape[1] != w.shape[1] or len(x) % len(tile_experts) or w.shape[0] != stacking.total_rows:
        raise ValueError(f"{len(tile_experts)} equal tiles of x {x.shape} cannot meet a stack {w.shape} of {stacking}")
    if isinstance(w, QuantizedArray) and w.column_order is not None:
        raise ValueError("a stack of experts cannot have act-order")
    # Each element of a `vmap` has tiles of its own.
    product = sequential_vmap(lambda x, w, experts, inputs: _product(x, w, experts, inputs, stacking, target))
    multiply = jax.custom_vjp(product)
    transposed = sequential_vmap(lambda y, w, experts: reference.transposed_product(y, w, experts, stacking, target))

    def forward(*primals: Any) -> tuple[Array, Any]:
        x, *rest = custom_vjp_primal_tree_values(primals)
        trains_weights = any(leaf.perturbed for leaf in jax.tree.leaves(primals[1]))
        return multiply(x, *rest), (x if trains_weights else None, *rest)

    def backward(kept: Any, y: Float[Array, "rows N"]) -> tuple[Array, Stack | None, None, None]:
        x, w, experts, inputs = kept
        of_w = None if x is None else reference.weight_gradient(_rounded(x, experts, inputs), y, w, experts, stacking)
        return transposed(y, w, experts), of_w, None, None

    multiply.defvjp(forward, backward, symbolic_zeros=True)
    return multiply(x, w, tile_experts, inputs)


def _product(
    x: Float[Array, "rows K"],
    w: Stack,
    tile_experts: Int32[Array, " tiles"],
    inputs: InputQuantizer | None,
    stacking: Stacking,
    target: Target,
) -> Float[Array, "rows N"]:
    if isinstance(w, QuantizedArray) and isinstance(w.layout, ByteLayout):
        from pallas_kernels.experts.sm90.byte_product import grouped_byte_matmul

        assert inputs is not None
        rounded = _for_each_row(inputs, tile_experts, len(x)).round(x)
        return grouped_byte_matmul(rounded, inputs.group_size(x.shape[1]), w, tile_experts, stacking, x.dtype, target)
    rows = _rounded(x, tile_experts, inputs)
    if isinstance(w, QuantizedArray) and isinstance(w.layout, WordLayout | FoldedLayout):
        from pallas_kernels.experts.words import grouped_word_matmul

        return grouped_word_matmul(rows.astype(x.dtype), w, tile_experts, stacking, target)
    return reference.grouped_product(rows, w, tile_experts, stacking, x.dtype, target)


def _rounded(
    x: Float[Array, "rows K"], tile_experts: Int32[Array, " tiles"], inputs: InputQuantizer | None
) -> Float[Array, "rows K"]:
    if inputs is None:
        return x
    return _for_each_row(inputs, tile_experts, len(x)).round(x).values(inputs.group_size(x.shape[1]))


def _for_each_row(inputs: InputQuantizer, tile_experts: Int32[Array, " tiles"], rows: int) -> InputQuantizer:
    """With each stored number repeated for its expert's rows, in the shape that the rounding broadcasts."""
    shape = (rows, 1, 1, 1) if inputs.scheme.dynamic else (rows, 1)
    experts = jnp.maximum(tile_experts, 0).repeat(rows // len(tile_experts)).reshape(shape)
    return jax.tree.map(lambda numbers: numbers[experts], inputs)
