"""Moving packed bit fields into column order, mostly without unpacking them to a byte each."""

import numpy as np
from jaxtyping import UInt8, UInt32


def in_column_order(
    packed: UInt8[np.ndarray, "blocks bytes"], *, width: int, run: int
) -> UInt8[np.ndarray, "blocks bytes"]:
    """Reorder fields of `width` bits so that consecutive columns are adjacent, lowest bits first.

    In each `run` bytes of the input, field `p` of byte `j` belongs to column `p * run + j`.
    """
    per_byte = 8 // width
    # A word of `per_byte` input bytes gives one output byte for each p. Masking leaves field p at the
    # bottom of every byte, and one multiplication then gathers those in the top byte, with no carries.
    words = np.ascontiguousarray(packed).reshape(-1).view(f"<u{per_byte}")
    top = 8 * (per_byte - 1)
    mask = sum((2**width - 1) << (8 * byte) for byte in range(per_byte))
    gather = sum(1 << (top - (8 - width) * byte) for byte in range(per_byte))
    # Opaque pieces let numpy interleave whole stretches, not single bytes.
    piece = np.dtype((np.void, run // per_byte))
    result = np.empty((packed.size // run, per_byte), piece)
    for p in range(per_byte):
        fields = words >> (p * width)
        fields &= mask
        fields *= gather
        fields >>= top
        result[:, p] = fields.astype(np.uint8).view(piece)
    return result.view(np.uint8).reshape(packed.shape)


def split_fields(packed: UInt8[np.ndarray, "blocks bytes"], width: int) -> UInt8[np.ndarray, "blocks fields"]:
    """Adjacent fields, lowest bits first, as one byte each."""
    fields = [(packed >> shift) & (2**width - 1) for shift in range(0, 8, width)]
    return np.stack(fields, axis=-1).reshape(len(packed), -1)


def plane_of_triples(packed: UInt8[np.ndarray, "N bytes"], lowest: int, width: int) -> UInt8[np.ndarray, "N fewer"]:
    """From an unbroken stream of 3-bit fields, `width` bits of each, packed lowest first."""
    twelve_bits = np.arange(2**12)
    table = sum(((twelve_bits >> (3 * i + lowest)) & (2**width - 1)) << (width * i) for i in range(4))
    four_fields = np.asarray(table, f"u{width}")
    first, middle, last = (packed[:, i::3].astype(np.uint16) for i in range(3))
    lower, upper = four_fields.take(first | ((middle & 15) << 8)), four_fields.take((middle >> 4) | (last << 4))
    return (lower | (upper << (4 * width))).view(np.uint8)


def transpose_fields(words: UInt32[np.ndarray, "tiles fields columns"]) -> UInt32[np.ndarray, "tiles fields columns"]:
    """Make field `j` of `result[:, i]` from field `i` of `words[:, j]`, by swapping ever smaller corners."""
    tiles, count, columns = words.shape
    result, step = words.copy(), count // 2
    while step:
        shift = step * 32 // count
        lower_fields = sum((2**shift - 1) << start for start in range(0, 32, 2 * shift))
        upper, lower = np.moveaxis(result.reshape(tiles, -1, 2, step, columns), 2, 0)
        difference = ((upper >> shift) ^ lower) & lower_fields
        lower ^= difference
        upper ^= difference << shift
        step //= 2
    return result


def split_stream(words: UInt32[np.ndarray, "N words"], bits: int, count: int) -> UInt8[np.ndarray, "N count"]:
    """Fields of any width that run on from word to word, lowest bits first, as one byte each."""
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=1, count=count * bits, bitorder="little")
    return np.packbits(stream.reshape(len(words), count, bits), axis=2, bitorder="little")[..., 0]


def join_stream(fields: UInt8[np.ndarray, "N count"], bits: int) -> UInt32[np.ndarray, "N words"]:
    """The reverse of `split_stream`."""
    stream = np.unpackbits(fields[..., None], axis=2, count=bits, bitorder="little").reshape(len(fields), -1)
    whole_words = np.pad(stream, ((0, 0), (0, -stream.shape[1] % 32)))
    return np.ascontiguousarray(np.packbits(whole_words, axis=1, bitorder="little")).view(np.uint32)
