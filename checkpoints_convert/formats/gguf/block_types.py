"""GGUF's block types, each as a description and a function that sorts a block's bytes into canonical parts."""

import ml_dtypes
import numpy as np
from jaxtyping import Int8

from checkpoints_convert.formats.common.bit_fields import in_column_order, split_fields
from checkpoints_convert.formats.gguf.blocks import Blocks, BlockType, Parts, half
from checkpoints_convert.formats.gguf.codebook_types import CODEBOOK_TYPES
from pallas_kernels import Encoding, Scheme, pack_planes

IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4 = Encoding.of(Scheme(4, "float", "group", 16))


def _nibbles(packed: Blocks, run: int = 16) -> Blocks:
    return in_column_order(packed, width=4, run=run)


def _q4_0(blocks: Blocks) -> Parts:
    return Parts((_nibbles(blocks[:, 2:]),), (half(blocks, 0),))


def _q4_1(blocks: Blocks) -> Parts:
    return Parts((_nibbles(blocks[:, 4:]),), (half(blocks, 0),), (half(blocks, 2),))


def _q5_0(blocks: Blocks) -> Parts:
    return Parts((_nibbles(blocks[:, 6:]), blocks[:, 2:6]), (half(blocks, 0),))


def _q5_1(blocks: Blocks) -> Parts:
    return Parts((_nibbles(blocks[:, 8:]), blocks[:, 4:8]), (half(blocks, 0),), (half(blocks, 2),))


def _q8_0(blocks: Blocks) -> Parts:
    codes = blocks[:, 2:].copy()
    codes ^= 0x80  # two's complement to offset binary
    return Parts((codes,), (half(blocks, 0),))


def _q2_k(blocks: Blocks) -> Parts:
    scales, minimums = (blocks[:, :16] & 15).view(np.int8), (blocks[:, :16] >> 4).view(np.int8)
    plane = in_column_order(blocks[:, 16:80], width=2, run=32)
    return Parts((plane,), (half(blocks, 80), scales), (-half(blocks, 82), minimums))


def _q3_k(blocks: Blocks) -> Parts:
    planes = in_column_order(blocks[:, 32:96], width=2, run=32), in_column_order(blocks[:, :32], width=1, run=32)
    low = split_fields(_nibbles(blocks[:, 96:104], run=8), 4)
    high = split_fields(in_column_order(blocks[:, 104:108], width=2, run=4), 2)
    return Parts(planes, (half(blocks, 108), (low | (high << 4)).view(np.int8) - 32))


def _q4_k(blocks: Blocks) -> Parts:
    scales, minimums = _six_bit_pairs(blocks[:, 4:16])
    return Parts((_nibbles(blocks[:, -128:], run=32),), (half(blocks, 0), scales), (-half(blocks, 2), minimums))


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
    return Parts(planes, (half(blocks, 208), blocks[:, 192:208].view(np.int8)))


def _iq4_xs(blocks: Blocks) -> Parts:
    scales = split_fields(blocks[:, 4:8], 4) | (split_fields(blocks[:, 2:4], 2) << 4)
    return Parts((_nibbles(blocks[:, 8:]),), (half(blocks, 0), scales.view(np.int8) - 32))


def _tq1_0(blocks: Blocks) -> Parts:
    # A byte is a fraction of 256 in base 3. Multiplying by 3 drops its leading digit.
    runs = (blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)
    fractions = np.concatenate([run * np.uint8(3**digit) for run, digits in runs for digit in range(digits)], axis=1)
    codes = (fractions > 85).view(np.uint8) + (fractions > 170)
    return Parts((np.asarray(pack_planes(codes, 2)[0]).view(np.uint8),), (half(blocks, 52),))


def _tq2_0(blocks: Blocks) -> Parts:
    return Parts((in_column_order(blocks[:, :64], width=2, run=32),), (half(blocks, 64),))


def _mxfp4(blocks: Blocks) -> Parts:
    powers_of_two = blocks[:, :1].view(ml_dtypes.float8_e8m0fnu).astype(ml_dtypes.bfloat16)
    return Parts((_nibbles(blocks[:, 1:]),), (powers_of_two,))


def _nvfp4(blocks: Blocks) -> Parts:
    # llama.cpp ignores the scales' sign, and reads e4m3's NaN as zero.
    scales = np.where(blocks[:, :4] == 0x7F, 0, blocks[:, :4] & 0x7F)
    return Parts((_nibbles(blocks[:, 4:], run=8),), (scales.view(ml_dtypes.float8_e4m3fn),))


BLOCK_TYPES = {
    "Q4_0": BlockType(4, Encoding(bias=8), _q4_0),
    "Q4_1": BlockType(4, Encoding(), _q4_1),
    "Q5_0": BlockType(5, Encoding(bias=16), _q5_0),
    "Q5_1": BlockType(5, Encoding(), _q5_1),
    "Q8_0": BlockType(8, Encoding(bias=128), _q8_0),
    "Q2_K": BlockType(2, Encoding(), _q2_k),
    "Q3_K": BlockType(3, Encoding(bias=4), _q3_k),
    "Q4_K": BlockType(4, Encoding(), _q4_k),
    "Q5_K": BlockType(5, Encoding(), _q5_k),
    "Q6_K": BlockType(6, Encoding(bias=32), _q6_k),
    "IQ4_NL": BlockType(4, Encoding(table=IQ4_TABLE), _q4_0),
    "IQ4_XS": BlockType(4, Encoding(table=IQ4_TABLE), _iq4_xs),
    "TQ1_0": BlockType(2, Encoding(bias=1), _tq1_0),
    "TQ2_0": BlockType(2, Encoding(bias=1), _tq2_0),
    "MXFP4": BlockType(4, FP4, _mxfp4, "float"),
    "NVFP4": BlockType(4, FP4, _nvfp4, "float"),
    **CODEBOOK_TYPES,
}
