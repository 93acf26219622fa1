"""Rounding weights and activations to codes."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Shaped

from pallas_kernels.arrays.basics import AnyArray, pad_to, round_up, straight_through
from pallas_kernels.arrays.grid import grid_shape
from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.scheme import Scheme

# A block of zeros gets the scale of this magnitude, so that nothing is divided by zero.
SMALLEST_RANGE = 1e-10
# A search tries the scales that put a block's largest value so many codes past the end of their range.
OVERSHOOTS = (0, -0.4, -0.2, 0.2, 0.4, 0.6, 0.8, 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 6)


class Rounded(NamedTuple):
    """`x = (codes - zero_point) * scale`, with one scale and zero point for each block."""

    codes: Shaped[Array, "M K"]
    scale: Float[Array, "row_blocks column_blocks"]
    zero_point: Float32[Array, "row_blocks column_blocks"] | None

    def values(self, group_size: int) -> Float32[Array, "M K"]:
        """What the codes stand for, if each block is `group_size` columns of one row."""

        def spread(per_group: Float32[Array, "M groups"]) -> Float32[Array, "M K"]:
            return per_group.repeat(group_size, axis=1)[:, : self.codes.shape[1]]

        # Without the barrier, XLA drops a narrowing that is undone at once.
        codes = jax.lax.optimization_barrier(self.codes).astype(jnp.float32)
        return (codes if self.zero_point is None else codes - spread(self.zero_point)) * spread(self.scale)

    def packed(self, scheme: Scheme) -> QuantizedArray:
        zero_point = None if self.zero_point is None else self.zero_point.astype(jnp.int8)
        return QuantizedArray.from_codes(self.codes, self.scale, scheme, zero_point)


@dataclasses.dataclass(frozen=True)
class RowCut:
    """Each row is cut across a mesh axis, and a dynamic scale covers columns on several devices.

    It covers `shared_groups` neighbouring groups, counted along the whole row. None means the whole row.
    """

    axis_name: str
    shared_groups: int | None = None

    def widen(self, peaks: Float32[Array, "M groups"]) -> Float32[Array, "M groups"]:
        """From the largest value in each of this device's groups, the largest under its scale."""
        if self.shared_groups is None:
            return jax.lax.pmax(peaks, self.axis_name)
        rows, groups = peaks.shape
        first = jax.lax.axis_index(self.axis_name) * groups
        whole = jnp.zeros((rows, round_up(groups * jax.lax.axis_size(self.axis_name), self.shared_groups)), jnp.float32)
        whole = jax.lax.dynamic_update_slice_in_dim(whole, peaks, first, axis=1)
        shared = jax.lax.pmax(whole.reshape(rows, -1, self.shared_groups).max(-1), self.axis_name)
        return jax.lax.dynamic_slice_in_dim(shared.repeat(self.shared_groups, axis=1), first, groups, axis=1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class InputQuantizer:
    """How a linear layer rounds its input: by a dynamic scheme, or by a stored scale and zero point.

    Attributes:
        scale: With a dynamic scheme this is NVFP4's global scale: each computed one is rounded to `e4m3 / scale`.
        max_magnitude: Caps the range that a computed scale covers.
        power_of_two: Rounds a computed scale up to a power of two. "mx" is compressed-tensors' rule instead: the power
            that brings a group's largest magnitude into [3.5, 7) for e2m1, and into [224, 448) for e4m3.
    """

    scheme: Scheme = dataclasses.field(metadata={"static": True})
    scale: Float32[AnyArray, ""] | None = None
    zero_point: Shaped[AnyArray, ""] | None = None
    max_magnitude: float | None = dataclasses.field(default=None, metadata={"static": True})
    power_of_two: bool | Literal["mx"] = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, inputs: "Scheme | InputQuantizer | None") -> "InputQuantizer | None":
        if not isinstance(inputs, Scheme):
            return inputs
        if inputs.strategy == "block":
            raise ValueError("inputs are quantized per 'token', 'group' or 'tensor', not per 'block'")
        if not inputs.dynamic:
            raise ValueError("a Scheme holds no stored scale, so one that quantizes inputs must have dynamic=True")
        return cls(inputs)

    def group_size(self, width: int) -> int:
        """The columns that share a scale. A dynamic per-tensor scale is taken per token."""
        return min(self.scheme.group_size or width, width)

    def across(self, axis_name: str, width: int) -> tuple["InputQuantizer", RowCut | None]:
        """How devices that each have `width` columns of a row round them as one device would."""
        group = self.scheme.group_size
        if not self.scheme.dynamic or (group and width % group == 0):
            return self, None
        if group is None:
            return self, RowCut(axis_name)
        finer = dataclasses.replace(self.scheme, group_size=math.gcd(group, width))
        return dataclasses.replace(self, scheme=finer), RowCut(axis_name, group // math.gcd(group, width))

    def rounded_values(self, x: Float[Array, "M K"], cut: RowCut | None = None) -> Float32[Array, "M K"]:
        """What the codes of `x` stand for. Gradients pass straight through."""
        return straight_through(lambda x, inputs: inputs.round(x, cut).values(inputs.group_size(x.shape[1])), x, self)

    def round(self, x: Float[Array, "M K"], cut: RowCut | None = None) -> Rounded:
        block = (1, self.group_size(x.shape[1]))
        if self.scheme.dynamic:
            return round_blocks(x, self.scheme, block, cut, self._adjust)
        assert self.scale is not None
        scale = jnp.full((len(x), 1), self.scale, jnp.float32)
        zero_point = None if self.zero_point is None else jnp.full((len(x), 1), self.zero_point, jnp.float32)
        return Rounded(to_codes(x, scale, zero_point, self.scheme), scale, zero_point)

    def _adjust(self, scale: Float32[Array, "..."], peak: Float32[Array, "..."]) -> Float32[Array, "..."]:
        if self.power_of_two == "mx":  # a mantissa of 1.75 or more carries into the exponent
            power = ((peak.view(jnp.uint32) + 0x00200000) & 0x7F800000).view(jnp.float32)
            return power * 2.0 ** -math.floor(math.log2(self.scheme.code_range[1]))
        if self.max_magnitude is not None:
            scale = jnp.minimum(scale, self.max_magnitude / self.scheme.code_range[1])
        if self.power_of_two:  # filling the mantissa carries into the exponent unless it was empty
            scale = ((scale.view(jnp.uint32) + 0x007FFFFF) & 0x7F800000).view(jnp.float32)
        if self.scale is not None:
            # A group so small that its scale rounds to 0 gets the least that e4m3 has.
            local = jnp.clip(scale * self.scale, 2.0**-9, 448).astype(jnp.float8_e4m3fn)
            scale = jax.lax.optimization_barrier(local).astype(jnp.float32) / self.scale
        return scale


def to_codes(x: Float[Array, "..."], scale: Any, zero_point: Any, scheme: Scheme) -> Shaped[Array, "..."]:
    codes = x.astype(jnp.float32) / scale
    if scheme.type == "int":
        codes = jnp.round(codes) if zero_point is None else jnp.round(codes) + zero_point
    return jnp.clip(codes, *scheme.code_range).astype(scheme.dtype)  # a cast to fp8 does not saturate


def round_blocks(
    x: Float[Array, "M K"],
    scheme: Scheme,
    block: tuple[int, int],
    cut: RowCut | None = None,
    adjust: Callable[[Array, Array], Array] = lambda scale, peak: scale,
) -> Rounded:
    """Round to nearest, with scales that fit each block's range to the codes' as compressed-tensors does."""
    blocks = _in_blocks(x.astype(jnp.float32), block)

    def peak(values: Float32[Array, "R r C c"]) -> Float32[Array, "R 1 C 1"]:
        local = values.max((1, 3), keepdims=True, initial=0)
        return local if cut is None else cut.widen(local[:, 0, :, 0]).reshape(local.shape)

    low, high = scheme.code_range
    if scheme.symmetric:
        half_range = jax.lax.optimization_barrier(jnp.float32((high - low) / 2))  # or XLA uses its reciprocal
        largest = jnp.maximum(peak(jnp.abs(blocks)), SMALLEST_RANGE)
        scale, zero_point = adjust(largest / half_range, largest), None
    else:
        below_zero = peak(-blocks)
        scale = jnp.maximum(peak(blocks) + below_zero, SMALLEST_RANGE) / (high - low)
        zero_point = jnp.clip(jnp.round(low + below_zero / scale), low, high)
    codes = _out_of_blocks(to_codes(blocks, scale, zero_point, scheme), x.shape)
    return Rounded(codes, scale[:, 0, :, 0], None if zero_point is None else zero_point[:, 0, :, 0])


def _in_blocks(x: Shaped[Array, "M K"], block: tuple[int, int]) -> Shaped[Array, "R r C c"]:
    rows, columns = grid_shape((x.shape[0], x.shape[1]), block)
    return pad_to(x, (rows * block[0], columns * block[1])).reshape(rows, block[0], columns, block[1])


def _out_of_blocks(blocks: Shaped[Array, "R r C c"], shape: tuple[int, ...]) -> Shaped[Array, "M K"]:
    return blocks.reshape(len(blocks) * blocks.shape[1], -1)[: shape[0], : shape[1]]


def round_weights(
    w: Float[Array, "N K"], scheme: Scheme, search: bool, importance: Float32[Array, " K"] | None = None
) -> Rounded:
    """As `quantize` does. A search sums the errors' fourth powers, or their squares by each column's `importance`."""
    block = scheme.block((w.shape[0], w.shape[1]))
    widest = round_blocks(w, scheme, block)
    if not search or scheme.type == "float":
        return widest
    blocks, (low, high) = _in_blocks(w, block), scheme.code_range
    zero_point = None if widest.zero_point is None else widest.zero_point[:, None, :, None]
    dtype = w.dtype if w.dtype in (jnp.bfloat16, jnp.float16) else jnp.float32
    shrunk = widest.scale / (1 + 2 * jnp.array(OVERSHOOTS)[:, None, None] / (high - low))
    # Each is tried as it will be stored. Without the barrier, XLA drops a narrowing that is undone at once.
    limits = jnp.finfo(dtype)
    tried = jax.lax.optimization_barrier(jnp.clip(shrunk, limits.smallest_subnormal, limits.max).astype(dtype))

    def codes_under(scale: Float[Array, "R C"]) -> Shaped[Array, "R r C c"]:
        return to_codes(blocks, scale[:, None, :, None].astype(jnp.float32), zero_point, scheme)

    def error(scale: Float[Array, "R C"]) -> Float32[Array, "R C"]:
        steps = codes_under(scale).astype(jnp.float32) - (0 if zero_point is None else zero_point)
        squares = jnp.square(steps * scale[:, None, :, None] - blocks)
        # Plain squares would clip the large weights, which matter most, and gain a model nothing.
        return (squares * (squares if importance is None else _in_blocks(importance[None], (1, block[1])))).sum((1, 3))

    scale = jnp.take_along_axis(tried, jax.lax.map(error, tried).argmin(0)[None], axis=0)[0]
    return Rounded(_out_of_blocks(codes_under(scale), w.shape), scale, widest.zero_point)


@jax.custom_jvp
def refusing_gradients(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """Codes carry no derivative, so only the largest entry under each scale would get one."""
    return x


@refusing_gradients.defjvp
def _(primals: tuple, tangents: tuple) -> tuple:
    raise TypeError(
        "Rounding to codes has no gradient. To pass one straight through, write "
        "w + jax.lax.stop_gradient(quantize(jax.lax.stop_gradient(w), scheme).dequantize() - w)."
    )


@functools.partial(jax.jit, static_argnames=("scheme", "search"))
def quantize(w: Float[AnyArray, "N K"], scheme: Scheme, *, search: bool = True) -> QuantizedArray:
    """Round a float matrix `[out, in]` to the nearest codes of `scheme`. It has no gradient.

    Args:
        search: Each block of integers takes, of several scales, the one with the least error, in the type of `w`.
            Otherwise, and for float codes, a float32 scale fits the block's largest value.
    """
    if w.ndim != 2 or 0 in w.shape:
        raise ValueError(f"quantize takes a matrix [out, in] with at least one entry, not one of shape {w.shape}")
    return round_weights(refusing_gradients(jnp.asarray(w)), scheme, search).packed(scheme)
