"""GGUF's block types, each as a description and a function that sorts a block's bytes into canonical parts."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float16, Int8, UInt8

from checkpoints_convert.gguf.bit_fields import in_column_order, split_fields
from pallas_kernels.quantized_array import Encoding

Blocks = UInt8[np.ndarray, "blocks bytes"]

IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Parts(NamedTuple):
    """Arrays with one row for each block: the bytes of each plane, and the factors of the scale and the offset."""

    planes: tuple[np.ndarray, ...]
    scale: tuple[np.ndarray, ...]
    offset: tuple[np.ndarray, ...] = ()


@dataclasses.dataclass(frozen=True)
class BlockType:
    bits: int
    encoding: Encoding
    split: Callable[[Blocks], Parts]


def _half(blocks: Blocks, start: int) -> Float16[np.ndarray, "blocks 1"]:
    return blocks[:, start : start + 2].view(np.float16)


def _nibbles(packed: Blocks, run: int = 16) -> Blocks:
    return in_column_order(packed, width=4, run=run)


def _q4_0(blocks: Blocks) -> Parts:
    return Parts((_nibbles(blocks[:, 2:]),), (_half(blocks, 0),))


def _q4_1(blocks: Blocks) -> Parts:
    return Parts((_nibbles(blocks[:, 4:]),), (_half(blocks, 0),), (_half(blocks, 2),))


def _q5_0(blocks: Blocks) -> Parts:
    return Parts((_nibbles(blocks[:, 6:]), blocks[:, 2:6]), (_half(blocks, 0),))


def _q5_1(blocks: Blocks) -> Parts:
    return Parts((_nibbles(blocks[:, 8:]), blocks[:, 4:8]), (_half(blocks, 0),), (_half(blocks, 2),))


def _q8_0(blocks: Blocks) -> Parts:
    codes = blocks[:, 2:].copy()
    codes ^= 0x80  # two's complement to offset binary
    return Parts((codes,), (_half(blocks, 0),))


def _q4_k(blocks: Blocks) -> Parts:
    scales, minimums = _six_bit_pairs(blocks[:, 4:16])
    return Parts((_nibbles(blocks[:, -128:], run=32),), (_half(blocks, 0), scales), (-_half(blocks, 2), minimums))


def _q5_k(blocks: Blocks) -> Parts:
    parts = _q4_k(blocks)  # the same, with the fifth bits in the middle
    return parts._replace(planes=(*parts.planes, in_column_order(blocks[:, 16:48], width=1, run=32)))


def _six_bit_pairs(packed: Blocks) -> tuple[Int8[np.ndarray, "blocks 8"], Int8[np.ndarray, "blocks 8"]]:
    """Eight scales and eight minimums in three words. The last four of each borrow the top bits of the first four."""
    scales, minimums, shared = packed.view("<u4").T

    def eight(first: np.ndarray, low_nibbles: np.ndarray) -> Int8[np.ndarray, "blocks 8"]:
        last = (low_nibbles & 0x0F0F0F0F) | ((first >> 2) & 0x30303030)
        return np.stack([first & 0x3F3F3F3F, last], axis=1).view(np.int8)

    return eight(scales, shared), eight(minimums, shared >> 4)


def _q6_k(blocks: Blocks) -> Parts:
    planes = _nibbles(blocks[:, :128], run=64), in_column_order(blocks[:, 128:192], width=2, run=32)
    return Parts(planes, (_half(blocks, 208), blocks[:, 192:208].view(np.int8)))


def _iq4_xs(blocks: Blocks) -> Parts:
    scales = split_fields(blocks[:, 4:8], 4) | (split_fields(blocks[:, 2:4], 2) << 4)
    return Parts((_nibbles(blocks[:, 8:]),), (_half(blocks, 0), scales.view(np.int8) - 32))


BLOCK_TYPES = {
    "Q4_0": BlockType(4, Encoding(bias=8), _q4_0),
    "Q4_1": BlockType(4, Encoding(), _q4_1),
    "Q5_0": BlockType(5, Encoding(bias=16), _q5_0),
    "Q5_1": BlockType(5, Encoding(), _q5_1),
    "Q8_0": BlockType(8, Encoding(bias=128), _q8_0),
    "Q4_K": BlockType(4, Encoding(), _q4_k),
    "Q5_K": BlockType(5, Encoding(), _q5_k),
    "Q6_K": BlockType(6, Encoding(bias=32), _q6_k),
    "IQ4_NL": BlockType(4, Encoding(table=IQ4_TABLE), _q4_0),
    "IQ4_XS": BlockType(4, Encoding(table=IQ4_TABLE), _iq4_xs),
}
