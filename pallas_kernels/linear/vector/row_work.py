"""Working out a `Sum` in a block: each warpgroup takes a span of it, and they pool what needs the whole row."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int32, Shaped

from pallas_kernels.arrays.basics import ceil_div, round_up
from pallas_kernels.arrays.quantizers import SMALLEST_RANGE, InputQuantizer
from pallas_kernels.arrays.sums import Norm, Sum
from pallas_kernels.block_fp8.reference import BLOCK
from pallas_kernels.gpu import mosaic
from pallas_kernels.gpu.mosaic import Ref
from pallas_kernels.linear.sm80.word_layout import STEP
from pallas_kernels.linear.vector import threads
from pallas_kernels.linear.vector.plan import WARPGROUPS, chunk_for

# Each warp's sum of squares, and its largest magnitude.
POOL_SHAPE = (2, WARPGROUPS * threads.WARPS)


class Spans(NamedTuple):
    """The warpgroups' spans lie side by side in shared memory. One that would leave the row is moved back into it.

    Attributes:
        width: If this is more than the row's own, the columns of its short last step are repeated in every `slot` of
            that step, with zeros between.
    """

    size: int
    width: int
    first: Any = 0
    slot: int = STEP

    @classmethod
    def over(cls, columns: int, width: int, inputs: InputQuantizer | None = None) -> "Spans":
        """`inputs` that are rounded in groups need each group within one warp."""
        in_groups = inputs is not None and inputs.scheme.dynamic and inputs.scheme.group_size
        chunk = threads.WARPS * BLOCK if in_groups else chunk_for(width)
        return cls(round_up(ceil_div(columns, WARPGROUPS), chunk), width)

    def start(self, group: Any) -> Any:
        return jnp.minimum(self.first + group * self.size, self.width - self.size)

    def place(self, column: Any) -> Any:
        group = lax.div(column - self.first, self.size)
        return group * self.size + column - self.start(group)

    def columns(self, group: Any) -> Int32[Array, " span"]:
        """The column that each element holds. Those beyond the row are zeros."""
        place = self.start(group) + threads.iota(self.size)
        return jnp.where(place < self.width - STEP, place, place & ~(STEP - self.slot))

    def without_overlap(self, x: Float32[Array, " span"], group: Any, row: Sum) -> Float32[Array, " span"]:
        """With zeros where an earlier span of the whole row, or an earlier slot, has the same columns."""
        if row.width < self.width:
            x = jnp.where(threads.iota(self.size) < row.width - self.start(group), x, 0.0)
        if WARPGROUPS * self.size == self.width:
            return x
        return jnp.where(threads.iota(self.size) >= group * self.size - self.start(group), x, 0.0)


class Loaded(NamedTuple):
    """A warpgroup's span of each term, and then of each that a gate multiplies; and of the norm's weight."""

    terms: list[list[Float[Array, " span"]]]
    weight: Float[Array, " span"] | None

    def total(self, half: int = 0) -> Float32[Array, " span"]:
        return functools.reduce(operator.add, (term.astype(jnp.float32) for term in self.terms[half]))

    def gain(self, norm: Norm) -> Float32[Array, " span"]:
        assert self.weight is not None
        return self.weight.astype(jnp.float32) + 1 if norm.adds_one else self.weight.astype(jnp.float32)


def load(row: Sum, spans: Spans, group: Any) -> Loaded:
    """The leaves of `row` are references."""

    def read(ref: Ref, shift: int = 0) -> Float[Array, " span"]:
        if spans.width == row.width:
            return threads.load(ref.at[pl.ds(spans.start(group) + shift, spans.size)])
        columns = spans.columns(group)  # `work_out` makes the zeros, since here that would wait for the load
        return threads.load_at(ref, jnp.where(columns < row.width, columns, 0) + shift)

    weight = None if row.norm is None else read(row.norm.weight)
    refs = [row.terms.at[term] for term in range(row.terms.shape[0])] + ([] if row.residual is None else [row.residual])
    return Loaded([[read(ref, shift) for ref in refs] for shift in range(0, row.terms.shape[-1], row.width)], weight)


def work_out(
    row: Sum, loaded: Loaded, spans: Spans, group: Any, pool: Ref, meet: Callable[[], None], *, finds_peak: bool
) -> tuple[Float32[Array, " span"], Float32[Array, ""] | None, Float32[Array, " span"]]:
    """Warpgroup `group`'s span, rounded to the row's dtype; if asked, the row's largest magnitude; and the span's sum.

    `meet` waits for the block's other warpgroups.
    """

    def pooled(kind: int, combine: Callable[[Any, Any], Any]) -> Float32[Array, ""]:
        return functools.reduce(combine, (pool[kind, warp] for warp in range(POOL_SHAPE[1])))

    def rounded(x: Float32[Array, "..."]) -> Float32[Array, "..."]:
        return (x if row.norm is None else x * factor).astype(row.dtype).astype(jnp.float32)

    x = summed = loaded.total()
    own_warps = pl.ds(group * threads.WARPS, threads.WARPS)
    if row.activation is not None:
        x = row.gate(x, loaded.total(1))
    if spans.width > row.width:
        x = jnp.where(spans.columns(group) < row.width, x, 0.0)
    if row.norm is not None:
        threads.store_warp_totals(pool.at[0, own_warps], spans.without_overlap(x * x, group, row), "sum")
        x *= loaded.gain(row.norm)
    if finds_peak:
        threads.store_warp_totals(pool.at[1, own_warps], jnp.abs(x), "max")
    if row.norm is not None or finds_peak:
        meet()
    if row.norm is not None:
        factor = lax.rsqrt(pooled(0, operator.add) * (1 / row.width) + row.norm.eps)
    return rounded(x), rounded(pooled(1, jnp.maximum)) if finds_peak else None, summed


def added_to_product(onto: Ref | None, bias: Ref | None) -> list[Ref]:
    terms = [] if onto is None else [onto.at[term] for term in range(onto.shape[0])]
    return terms if bias is None else [*terms, bias]


def for_kernel(inputs: InputQuantizer) -> InputQuantizer:
    """With any stored scale as a vector, since a kernel takes no scalars."""
    stored = None if inputs.scale is None else jnp.asarray(inputs.scale, jnp.float32).reshape(1)
    return InputQuantizer(inputs.scheme, stored)


def needs_peak(inputs: InputQuantizer) -> bool:
    return inputs.scheme.dynamic and inputs.scheme.group_size is None


def to_codes(
    x: Float32[Array, " span"], peak: Float32[Array, ""] | None, inputs: InputQuantizer
) -> tuple[Shaped[Array, " span"], Float32[Array, " span"]]:
    """Each element's code and scale. The leaves of `inputs` are references."""
    codes, scale = _in_range(x, peak, inputs)
    return (codes.astype(jnp.int32) if inputs.scheme.type == "int" else codes).astype(inputs.scheme.dtype), scale


def to_values(
    x: Float32[Array, " span"], peak: Float32[Array, ""] | None, inputs: InputQuantizer
) -> Float32[Array, " span"]:
    """What `to_codes` stands for. It needs no fp8 instruction, which cards before Ada lack."""
    codes, scale = _in_range(x, peak, inputs)
    if inputs.scheme.type == "float":
        # A sum with this has e4m3's last bit as its own, so float32 does the rounding.
        power = lax.bitcast_convert_type(lax.bitcast_convert_type(codes, jnp.int32) & 0x7F800000, jnp.float32)
        large = jnp.maximum(power, 2.0**-6) * (1.5 * 2**20)
        codes = (codes + large) - large
    return codes * scale


def _in_range(
    x: Float32[Array, " span"], peak: Float32[Array, ""] | None, inputs: InputQuantizer
) -> tuple[Float32[Array, " span"], Float32[Array, " span"]]:
    """Each element over its scale, whole if codes are integers; and that scale."""
    scheme, (low, high) = inputs.scheme, inputs.scheme.code_range
    if inputs.scale is not None:
        scale: Any = inputs.scale[0]
    else:
        largest = threads.group_totals(jnp.abs(x), BLOCK, "max") if peak is None else peak
        scale = mosaic.divide(jnp.maximum(largest, SMALLEST_RANGE), (high - low) / 2)
    scale = plgpu.layout_cast(jnp.broadcast_to(scale, x.shape), threads.layout(len(x)))
    codes = mosaic.divide(x, scale)
    return jnp.clip(jnp.round(codes) if scheme.type == "int" else codes, low, high), scale
