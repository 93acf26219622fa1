"""What layers remember of a sequence. A mixer declares it, and all sizes follow from that."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from checkpoints_convert import spec
from pallas_kernels import PAGE_SIZE

# What a declaration's `type` describes: an array, or a tuple of them, each `[groups, pages or slots, ...]`.
# The engine has one group. A `qjax.Cache` has one for each row, so that it can be cut like any batch.
LayerState = Any
State = tuple[LayerState, ...]


class Unsettled(NamedTuple):
    """Recurrent state that a pass leaves as it was. It gives back its `tokens`, of which some may be added later."""

    slots: LayerState
    tokens: Any = None


class Pool(NamedTuple):
    """The layers that share a table, and what one of its pages takes in all of them together.

    Attributes:
        recurrent: Its pages are slots, of which a sequence of any length needs one.
    """

    window: int | None
    page_bytes: int
    recurrent: bool = False

    @property
    def kind(self) -> "Pool":
        return self._replace(page_bytes=0)


@dataclasses.dataclass(frozen=True)
class Pages:
    """One device keeps a row of each of its `heads` for every token, or for the last `window`."""

    heads: int
    row_width: int
    dtype: np.dtype
    window: int | None

    @property
    def pool(self) -> Pool:
        return Pool(self.window, self.heads * PAGE_SIZE * self.row_width * self.dtype.itemsize)

    def type(self, groups: int, pages: int, devices: int = 1) -> jax.ShapeDtypeStruct:
        """In integers, as `KVFormat` stores them."""
        shape = groups, pages, devices * self.heads, PAGE_SIZE, self.row_width
        return jax.ShapeDtypeStruct(shape, np.dtype(f"uint{8 * self.dtype.itemsize}"))


@dataclasses.dataclass(frozen=True)
class Borrowed:
    """It keeps nothing, and reads the pages of the layer `lender`."""

    lender: int
    window: int | None

    @property
    def pool(self) -> Pool:
        return Pool(self.window, 0)

    def type(self, groups: int, pages: int, devices: int = 1) -> tuple[()]:
        return ()


@dataclasses.dataclass(frozen=True)
class Slots:
    """One device keeps float32 arrays of these shapes for a whole sequence."""

    shapes: tuple[tuple[int, ...], ...]

    @property
    def pool(self) -> Pool:
        return Pool(None, 4 * sum(map(math.prod, self.shapes)), recurrent=True)

    def type(self, groups: int, slots: int, devices: int = 1) -> tuple[jax.ShapeDtypeStruct, ...]:
        shapes = ((groups, slots, devices * first, *rest) for first, *rest in self.shapes)
        return tuple(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)


Declared = Pages | Borrowed | Slots


def declaration(mixer: spec.Attention | spec.Latent | spec.Delta, devices: int, cache_dtype: np.dtype) -> Declared:
    """On each of the `devices` that share the mixer."""
    if isinstance(mixer, spec.Latent):
        return Pages(1, mixer.head_size, cache_dtype, None)
    if isinstance(mixer, spec.Attention) and mixer.lender is not None:
        return Borrowed(mixer.lender, mixer.window)
    if isinstance(mixer, spec.Attention):
        return Pages(max(1, mixer.kv_heads // devices), 2 * mixer.head_size, cache_dtype, mixer.window)
    tail = mixer.taps - 1, sum(mixer.channels) // devices
    return Slots((tail, (mixer.value_heads // devices, mixer.value_size, mixer.key_size)))


def unsettled(blocks: Sequence[Any], state: State) -> State:
    """For a pass whose tokens may be taken back. Pages need nothing for that: later tokens overwrite them."""
    pairs = zip(blocks, state, strict=True)
    return tuple(Unsettled(own) if isinstance(block.mixer.declared, Slots) else own for block, own in pairs)


def pools_of(layers: Sequence[Declared]) -> tuple[Pool, ...]:
    pools = [each.pool for each in layers]
    return tuple(
        kind._replace(page_bytes=sum(each.page_bytes for each in pools if each.kind == kind))
        for kind in dict.fromkeys(each.kind for each in pools)
    )
