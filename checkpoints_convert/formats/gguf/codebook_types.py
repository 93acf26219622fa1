"""The IQ1 to IQ3 types, whose blocks hold indices into a codebook of short vectors.

A codebook has at most eight distinct values, so each entry of a vector becomes a 4-bit code: three bits pick the value,
and the fourth is its sign (in IQ1, the sign of a shift by 1/8).
"""

import functools
from typing import Any

import numpy as np
from gguf import quants
from jaxtyping import Int8, UInt, UInt8, UInt32

from checkpoints_convert.formats.common.bit_fields import split_fields
from checkpoints_convert.formats.gguf.blocks import Blocks, BlockType, Parts, half
from pallas_kernels import Encoding

Numbers = UInt[np.ndarray, "blocks count"]

# For a byte of eight signs, the top bits of eight codes.
SIGN_BITS = np.array([sum((byte >> i & 1) << (4 * i + 3) for i in range(8)) for byte in range(256)], np.uint32)
# Seven stored signs imply the eighth, which makes their number even.
SEVEN_SIGN_BITS = SIGN_BITS[[byte | (byte.bit_count() & 1) << 7 for byte in range(128)]]
ALL_SIGN_BITS = SIGN_BITS[255]


@functools.cache
def _codebook(kind: Any) -> UInt[np.ndarray, " vectors"]:
    """Each of the `gguf` package's vectors for this type, as one word of codes."""
    kind.init_grid()
    codes = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint8)
    packed = codes[:, ::2] | (codes[:, 1::2] << 4)
    return np.ascontiguousarray(packed).view(f"<u{packed.shape[1]}").ravel()


def _planes(kind: Any, indices: Numbers, signs: UInt32[np.ndarray, "blocks 32"]) -> tuple[Blocks]:
    return ((_codebook(kind).take(indices).view(np.uint32) | signs).view(np.uint8),)


def _fields(words: Numbers, width: int) -> Numbers:
    """The lowest four fields of each word."""
    return np.stack([(words >> (i * width)) & (2**width - 1) for i in range(4)], axis=-1).reshape(len(words), -1)


def _widened(low_bytes: Blocks, high_bits: Numbers) -> Numbers:
    return low_bytes | (high_bits.astype(np.uint16) << 8)


def _odd(scales: Numbers) -> Int8[np.ndarray, "blocks count"]:
    return (2 * scales + 1).astype(np.int8)


def _with_seven_signs(kind: Any, blocks: Blocks, indices: UInt8[np.ndarray, "blocks count"], words: Numbers) -> Parts:
    """Each word has the signs of 32 values, and their scale on top."""
    return Parts(_planes(kind, indices, SEVEN_SIGN_BITS.take(_fields(words, 7))), (half(blocks, 0), _odd(words >> 28)))


def _iq2_xxs(blocks: Blocks) -> Parts:
    words = blocks[:, 2:].view("<u4")
    return _with_seven_signs(quants.IQ2_XXS, blocks, words[:, ::2].copy().view(np.uint8), words[:, 1::2])


def _iq3_xxs(blocks: Blocks) -> Parts:
    return _with_seven_signs(quants.IQ3_XXS, blocks, blocks[:, 2:66], blocks[:, 66:].view("<u4"))


def _iq2_xs(blocks: Blocks) -> Parts:
    words = blocks[:, 2:66].view("<u2")
    planes = _planes(quants.IQ2_XS, words & 511, SEVEN_SIGN_BITS.take(words >> 9))
    return Parts(planes, (half(blocks, 0), _odd(split_fields(blocks[:, 66:], 4))))


def _iq2_s(blocks: Blocks) -> Parts:
    indices = _widened(blocks[:, 2:34], split_fields(blocks[:, 66:74], 2))
    planes = _planes(quants.IQ2_S, indices, SIGN_BITS.take(blocks[:, 34:66]))
    return Parts(planes, (half(blocks, 0), _odd(split_fields(blocks[:, 74:], 4))))


def _iq3_s(blocks: Blocks) -> Parts:
    indices = _widened(blocks[:, 2:66], split_fields(blocks[:, 66:74], 1))
    planes = _planes(quants.IQ3_S, indices, SIGN_BITS.take(blocks[:, 74:106]))
    return Parts(planes, (half(blocks, 0), _odd(split_fields(blocks[:, 106:], 4))))


def _iq1_s(blocks: Blocks) -> Parts:
    words = blocks[:, 34:].view("<u2")
    shifts = ((words >> 15) * ALL_SIGN_BITS).repeat(4, axis=1)
    planes = _planes(quants.IQ1_S, _widened(blocks[:, 2:34], _fields(words, 3)), shifts)
    return Parts(planes, (half(blocks, 0), _odd((words >> 12) & 7)))


def _iq1_m(blocks: Blocks) -> Parts:
    nibbles, words = split_fields(blocks[:, 32:48], 4), blocks[:, 48:].view("<u2")
    planes = _planes(quants.IQ1_S, _widened(blocks[:, :32], nibbles & 7), (nibbles >> 3) * ALL_SIGN_BITS)
    # The block's own scale is spread over the top nibbles of four words.
    scale = np.bitwise_or.reduce((words >> 12) << np.arange(0, 16, 4, dtype=np.uint16), axis=1, keepdims=True)
    return Parts(planes, (scale.view(np.float16), _odd(_fields(words, 3))))


def _table(without_sign: list[float], with_sign: list[float]) -> Encoding:
    unused = [0.0] * (8 - len(with_sign))
    return Encoding(table=(*without_sign, *unused, *with_sign, *unused))


def _signed(kind: Any, divisor: int) -> Encoding:
    return _table([value / divisor for value in kind.grid_map], [-value / divisor for value in kind.grid_map])


_SHIFTED = _table([-0.875, 0.125, 1.125], [-1.125, -0.125, 0.875])

CODEBOOK_TYPES = {
    "IQ1_S": BlockType(4, _SHIFTED, _iq1_s),
    "IQ1_M": BlockType(4, _SHIFTED, _iq1_m),
    "IQ2_XXS": BlockType(4, _signed(quants.IQ2_XXS, 8), _iq2_xxs),
    "IQ2_XS": BlockType(4, _signed(quants.IQ2_XS, 8), _iq2_xs),
    "IQ2_S": BlockType(4, _signed(quants.IQ2_S, 8), _iq2_s),
    "IQ3_XXS": BlockType(4, _signed(quants.IQ3_XXS, 4), _iq3_xxs),
    "IQ3_S": BlockType(4, _signed(quants.IQ3_S, 1), _iq3_s),
}
