"""What describes a GGUF block type."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float16, UInt8

from pallas_kernels import Encoding, NumberType

Blocks = UInt8[np.ndarray, "blocks bytes"]


class Parts(NamedTuple):
    """Arrays with one row for each block: the bytes of each plane, and the factors of the scale and the offset."""

    planes: tuple[np.ndarray, ...]
    scale: tuple[np.ndarray, ...]
    offset: tuple[np.ndarray, ...] = ()


@dataclasses.dataclass(frozen=True)
class BlockType:
    """`split` sorts the bytes of blocks into canonical parts."""

    bits: int
    encoding: Encoding
    split: Callable[[Blocks], Parts]
    type: NumberType = "int"


def half(blocks: Blocks, start: int) -> Float16[np.ndarray, "blocks 1"]:
    return blocks[:, start : start + 2].view(np.float16)
