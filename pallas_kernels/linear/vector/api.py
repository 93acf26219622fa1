"""What suits the single-token kernel and the rounding kernel, and the calls to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.arrays.basics import pad_to, round_up
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.quantizers import InputQuantizer, Rounded
from pallas_kernels.arrays.ranking import Ranking
from pallas_kernels.arrays.stacks import TileExperts
from pallas_kernels.arrays.sums import Sum, Terms
from pallas_kernels.block_fp8.reference import BLOCK
from pallas_kernels.gpu.split_k import MOST_TOKENS
from pallas_kernels.linear.sm80.folded_layout import FoldedLayout
from pallas_kernels.linear.sm80.word_layout import ROW_TILE, STEP, WordLayout, row_scale
from pallas_kernels.linear.sm90.byte_layout import ByteLayout
from pallas_kernels.linear.vector.plan import MOST_TILES, WARPGROUPS
from pallas_kernels.target import Target, dtype_obstacle

# A block's threads may hold the whole row in their registers.
WIDEST_ROW = 32768
# Widths are a multiple of this, so that every thread's loads are aligned.
WIDTH_UNIT = 32
KERNEL_GATES = ("silu", "gelu_tanh")
# For more, XLA's product is as quick.
MOST_FLOAT_ROWS = 512
# Up to these, a lone token on Hopper still gains by sparing XLA's launches for the norm, the bias and the residual.
MOST_LONE_BYTES, WIDEST_LONE_ROW = 2**25, 4096


class Operand(NamedTuple):
    """A prepared or float weight, how its input is rounded, and its bias. If it is a stack, the `experts` chosen.

    Attributes:
        row: For a stack, one token in place of the launch's own. Whatever is chosen, choice i then takes expert i.
    """

    weight: QuantizedArray | Float[Array, "N K"]
    inputs: InputQuantizer | None = None
    bias: Float[Array, " N"] | None = None
    experts: TileExperts | None = None
    row: Sum | None = None

    @property
    def outputs(self) -> int:
        return self.weight.shape[0] if self.experts is None else self.experts.stacking.outputs


def takes(group: Sequence[Operand], dtype: DTypeLike, target: Target, *, alone: bool = False) -> bool:
    """Whether `vector_matmul` can give one result for all of these, which may be `alone` in a launch for one token."""
    if dtype_obstacle(dtype) or target.why_no_kernel(operation="linear"):
        return False
    (w, inputs, *_), *others = group
    if not isinstance(w, QuantizedArray):
        is_lone = alone and target.is_hopper and w.nbytes <= MOST_LONE_BYTES and w.shape[1] <= WIDEST_LONE_ROW
        is_small = is_lone or group[0].outputs <= MOST_FLOAT_ROWS
        return is_small and _is_spanned(w.shape[1]) and w.dtype == dtype and inputs is None and not others
    # A stack has a stored scale for each expert's inputs.
    is_plain = all(suits(*each[:2]) and not (each.experts and jax.tree.leaves(each.inputs)) for each in group)
    return is_plain and (target.is_hopper or all(_shared_bytes(w) <= target.shared_bytes for w, *_ in group))


def _is_spanned(width: int) -> bool:
    """Whether the warpgroups' spans can cover it with no padding."""
    return STEP <= width <= WIDEST_ROW and width % WIDTH_UNIT == 0


def _shared_bytes(w: Any) -> float:
    """For two tiles in each warpgroup, or for one and the most sums that a block keeps. Then the row, and any table."""
    stage = WARPGROUPS * w.nbytes * ROW_TILE / (w.planes[0].shape[0] * w.planes[0].shape[1])
    sums = 4 * MOST_TILES * WARPGROUPS * ROW_TILE + 5 * 1024
    return stage + max(stage, sums) + 2.25 * w.shape[1] + (w.encoding.table is not None) * 32 * 1024


def works_out(x: Sum) -> bool:
    """Whether these kernels can follow this recipe."""
    return (x.norm is None or x.norm.is_rms) and (x.activation is None or (x.gated and x.activation in KERNEL_GATES))


def ranks(ranking: Ranking) -> bool:
    """Whether `vector_matmul` can follow this one. Each thread of a warp holds equally many keys."""
    return ranking.keys.shape[1] % 32 == 0


def suits(w: object, inputs: InputQuantizer | None) -> bool:
    """Whether `vector_matmul` takes this prepared weight, with its input rounded in this way."""
    if not isinstance(w, QuantizedArray) or w.column_order is not None or w.shape[1] > WIDEST_ROW:
        return False
    in_words = isinstance(w.layout, WordLayout | FoldedLayout) and w.shape[1] % WIDTH_UNIT == 0
    if inputs is None:
        return in_words
    in_bytes = isinstance(w.layout, ByteLayout) and w.shape[1] % STEP == 0
    if not (in_words or in_bytes) or inputs.scheme.bits != 8 or not inputs.scheme.symmetric:
        return False
    if not inputs.scheme.dynamic:
        return True
    is_plain = inputs.scale is None and inputs.max_magnitude is None and not inputs.power_of_two
    # A group's largest magnitude is found within one warp.
    groups = (None, BLOCK) if w.shape[1] >= 4 * BLOCK else (None,)
    return is_plain and inputs.scheme.group_size in groups


def streams(tokens: int, group: Sequence[Operand], dtype: DTypeLike, target: Target) -> bool:
    """Whether `words.word_terms` takes these."""
    weights: list[Any] = [each.weight for each in group]
    if not target.is_hopper or not 1 < tokens <= MOST_TOKENS or not takes(group, dtype, target):
        return False
    is_plain = all(isinstance(getattr(w, "layout", None), WordLayout) and w.scale[0].values.ndim > 1 for w in weights)
    is_plain &= all(each.inputs is None and each.bias is None and each.weight.shape[1] % STEP == 0 for each in group)
    return is_plain and len({w.layout.interleaved for w in weights}) == 1


def rounds_rows(x: Sum, w: object, inputs: InputQuantizer | None) -> bool:
    """Whether `rows_matmul` takes these."""
    return isinstance(w, QuantizedArray) and isinstance(w.layout, ByteLayout) and suits(w, inputs) and works_out(x)


def rows_matmul(
    rows: Sum, w: QuantizedArray, inputs: InputQuantizer, *, target: Target, out_dtype: DTypeLike
) -> tuple[Float[Array, "M N"], Float32[Array, "M K"]]:
    """`rows.value()`, rounded, times `w`; and `rows.total()`."""
    from pallas_kernels.linear.sm90.byte_product import byte_matmul
    from pallas_kernels.linear.vector import row_work
    from pallas_kernels.linear.vector.rounding import round_rows

    codes, scales, total = round_rows(rows, row_work.for_kernel(inputs))
    return byte_matmul(Rounded(codes, scales, None), inputs.group_size(rows.width), w, out_dtype, target), total


def norms_rows(x: Sum, target: Target) -> bool:
    """Whether `normed_rows` takes these, and spares XLA's three launches."""
    has_kernel = target.is_hopper and not dtype_obstacle(x.dtype) and not target.why_no_kernel(operation="linear")
    return has_kernel and x.norm is not None and works_out(x) and _is_spanned(x.width)


def normed_rows(rows: Sum) -> tuple[Float[Array, "M K"], Float32[Array, "M K"]]:
    """`rows.value()` and `rows.total()`."""
    from pallas_kernels.linear.vector.rounding import round_rows

    return round_rows(rows, None)[::2]


def vector_matmul(
    rows: Sum,
    groups: Sequence[Sequence[Operand]],
    target: Target,
    onto: Terms | None = None,
    *,
    with_value: bool = False,
    ranking: Ranking | None = None,
) -> list[Float32[Array, "terms choices N"]]:
    """For each group, terms whose sum is its weights times `rows.value()`, one after another, plus that of `onto`.

    Each row takes an equal run of the stacks' choices, and an idle choice gives anything. Several rows that have no
    choices must meet floats. With floats, `rows.value()` may come first. A `ranking` stands for the stacks' choices,
    and what its `highest` gives comes first, flat.
    """
    from pallas_kernels.linear.vector.float_rows import FloatRows
    from pallas_kernels.linear.vector.product import planned, vector_product

    def for_the_kernel(group: Sequence[Operand]) -> Any:
        w, _, bias, experts, _ = group[0]
        if isinstance(w, QuantizedArray):
            return [_matrix(each, rows.dtype, target) for each in group]
        count, chosen = (1, None) if experts is None else (experts.stacking.experts, experts.experts)
        return FloatRows(jnp.reshape(w, (count, -1, rows.width)), chosen, bias)

    listed = groups[0][0].experts
    choices = ranking.choices if ranking else len(listed.experts) if listed else rows.tokens[0]
    own, plan = planned(rows, list(map(for_the_kernel, groups)), choices, target)
    if onto is not None and isinstance(own[0], list):
        onto = pad_to(onto, (round_up(onto.shape[-1], ROW_TILE),))
    return vector_product(rows, own, onto, ranking, choices, plan, target, with_value)


def _matrix(operand: Any, dtype: Any, target: Target) -> Any:
    from pallas_kernels.linear.sm80.word_product import kernel_parts
    from pallas_kernels.linear.vector import row_work
    from pallas_kernels.linear.vector.byte_tiles import ByteTiles
    from pallas_kernels.linear.vector.share import Matrix, Tiles
    from pallas_kernels.linear.vector.word_tiles import WordTiles

    tiles: Tiles
    w, inputs, bias, experts, row = operand
    inputs = None if inputs is None else row_work.for_kernel(inputs)
    if inputs is None or not isinstance(w.layout, ByteLayout):
        streamed, folding, scale = kernel_parts(w)
        tiles = WordTiles(streamed, inputs, folding, dtype, target)
    else:
        by_row = row_scale(w)
        tiles = ByteTiles(jnp.asarray(w.planes[0]), w.scale[0] if by_row is None else None, inputs)
        scale = None if by_row is None else jnp.asarray(by_row.values)
    in_tiles = (round_up(w.shape[0], ROW_TILE),)
    if scale is not None:
        is_one = len(w.scale) == 1 and w.scale[0].values.size == 1  # spreading it would be a launch
        scale = jnp.reshape(w.scale[0].values, 1) if is_one else pad_to(scale, in_tiles)
    return Matrix(tiles, scale, None if bias is None else pad_to(bias, in_tiles), operand.outputs, experts, row)
