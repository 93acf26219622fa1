"""The one pytree that every checkpoint format becomes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32, Shaped

from pallas_kernels.arrays.basics import AnyArray, namespace
from pallas_kernels.arrays.bit_planes import Planes, pack_planes, unpack_planes
from pallas_kernels.arrays.grid import Grid, product
from pallas_kernels.arrays.scheme import Scheme

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """What an unsigned code stands for: `table[code]`, else an e4m3 number's bits, else `code - bias`."""

    bias: int = 0
    table: tuple[float, ...] | None = None
    fp8: bool = False
    # AMD's e4m3: each number is worth half as much, and the top one is finite.
    fnuz: bool = False

    @classmethod
    def of(cls, scheme: Scheme) -> "Encoding":
        """The encoding of a scheme's plain signed codes."""
        if scheme.type == "int":
            return cls(bias=2 ** (scheme.bits - 1))
        return cls(fp8=True) if scheme.bits == 8 else E2M1_CODES

    @property
    def is_integer(self) -> bool:
        return self.table is None and not self.fp8

    def values(self, codes: Shaped[Array, "*shape"]) -> Float32[Array, "*shape"]:
        if self.table is not None:
            return jnp.asarray(self.table, jnp.float32).at[codes].get(mode="promise_in_bounds")
        if self.fp8:
            dtype = jnp.float8_e4m3fnuz if self.fnuz else jnp.float8_e4m3fn
            return jax.lax.bitcast_convert_type(codes.astype(jnp.uint8), dtype).astype(jnp.float32)
        return (codes.astype(jnp.int32) - self.bias).astype(jnp.float32)


E2M1_CODES = Encoding(table=(*E2M1, *(-value for value in E2M1)))


class Layout(Protocol):
    """A backend's arrangement of the leaves. It is hashable, and it can undo itself."""

    def restore(self, w: "QuantizedArray") -> "QuantizedArray": ...

    def take_rows(self, w: "QuantizedArray", rows: Int32[AnyArray, " R"]) -> "QuantizedArray":
        """The listed rows as a canonical array, without restoring the others."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class QuantizedArray:
    """A packed matrix `W[out, in] = scale * (value(code) - zero_point) + offset`.

    `shape`, `nbytes`, `scheme`, `dequantize` and `from_codes` are public. The leaves are not: a
    backend may rearrange them.
    """

    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    scheme: Scheme = dataclasses.field(metadata={"static": True})
    encoding: Encoding = dataclasses.field(metadata={"static": True})
    planes: Planes
    # The scale and the offset are each a product of factors, coarsest first, which keeps nested ones exact.
    scale: tuple[Grid, ...]
    zero_point: Grid | None = None
    offset: tuple[Grid, ...] = ()
    # Act-order: stored column j is the matrix's column `column_order[j]`. Blocks count stored columns.
    column_order: Int32[AnyArray, " K"] | None = None
    # Whether the scale's first factor divides the others.
    scale_divides: bool = dataclasses.field(default=False, metadata={"static": True})
    layout: Layout | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def from_codes(
        cls, codes: Shaped[AnyArray, "N K"], scale: Any, scheme: Scheme, zero_point: Any = None
    ) -> "QuantizedArray":
        """Pack signed integer or float codes. `scale` and `zero_point` have one entry for each block of `scheme`."""
        codes = codes if isinstance(codes, jax.Array) else np.asarray(codes)
        if codes.ndim != 2 or 0 in codes.shape:
            raise ValueError(f"codes must be a matrix [out, in] with at least one entry, not of shape {codes.shape}")
        shape, encoding = (codes.shape[0], codes.shape[1]), Encoding.of(scheme)
        block = scheme.block(shape)
        if scheme.type == "float":
            if codes.dtype != scheme.dtype:
                raise ValueError(f"the codes of a 'float' scheme must be {scheme.dtype}, not {codes.dtype}")
            unsigned = codes.view(np.uint8) if scheme.bits == 8 else _e2m1_bits(codes)
        else:
            unsigned = _as_int8("codes", codes, scheme).view(np.uint8) + np.uint8(encoding.bias)
        zeros = None
        if zero_point is not None:
            if scheme.symmetric:
                raise ValueError("a zero_point needs a scheme with symmetric=False")
            zeros = Grid.over(shape, block, zero_point, "zero_point")
            zeros = Grid(_as_int8("zero_point", zeros.values, scheme), block)
        return cls(
            shape, scheme, encoding, pack_planes(unsigned, scheme.bits), (Grid.over(shape, block, scale),), zeros
        )

    @property
    def nbytes(self) -> int:
        """The bytes that codes, scales and padding occupy."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "N K"]:
        """The matrix that this array stands for, computed in float32 and then rounded to `dtype`."""
        w = jax.tree.map(jnp.asarray, self.canonical())
        values = w.encoding.values(jnp.asarray(unpack_planes(w.planes, w.scheme.bits, w.shape[1])))
        if w.zero_point is not None:
            values -= product((w.zero_point,), w.shape, (1, 1))
        values *= product(w.scale, w.shape, (1, 1), w.scale_divides)
        if w.offset:
            values += product(w.offset, w.shape, (1, 1))
        if w.column_order is not None:
            values = values[:, jnp.argsort(w.column_order)]
        return values.astype(dtype)

    def canonical(self) -> "QuantizedArray":
        """The same matrix in the layout that converters make."""
        return self if self.layout is None else self.layout.restore(self)

    @property
    def grids(self) -> tuple[Grid, ...]:
        return (*self.scale, *([] if self.zero_point is None else [self.zero_point]), *self.offset)

    def with_grids(self, grids: list[Grid], **changes: Any) -> "QuantizedArray":
        """A copy with other grids, given in the order of `self.grids`."""
        scale, rest = tuple(grids[: len(self.scale)]), grids[len(self.scale) :]
        zero_point, offset = (None, rest) if self.zero_point is None else (rest[0], rest[1:])
        return dataclasses.replace(self, scale=scale, zero_point=zero_point, offset=tuple(offset), **changes)

    def map_grids(self, change: Callable[[Grid], Grid], **changes: Any) -> "QuantizedArray":
        return self.with_grids([change(grid) for grid in self.grids], **changes)

    def __repr__(self) -> str:
        return f"QuantizedArray({self.shape}, {self.scheme})"


def _e2m1_bits(codes: AnyArray) -> AnyArray:
    xp, values = namespace(codes), codes.astype(np.float32)
    return (xp.searchsorted(xp.asarray(E2M1), abs(values)) + 8 * xp.signbit(values)).astype(np.uint8)


def _as_int8(name: str, values: AnyArray, scheme: Scheme) -> AnyArray:
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(f"{name} of an 'int' scheme must be integers, not {values.dtype}")
    low, high = scheme.code_range
    if not isinstance(values, jax.core.Tracer) and (values.dtype, scheme.bits) != (np.int8, 8):
        least, greatest = int(values.min()), int(values.max())
        if least < low or greatest > high:
            raise ValueError(f"{scheme.bits}-bit {name} must lie in [{low}, {high}]; found {least} to {greatest}")
    return namespace(values).asarray(values, np.int8)
