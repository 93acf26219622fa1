"""Moving GGUF's bit fields into column order, without ever unpacking them to a byte each."""

import numpy as np
from jaxtyping import UInt8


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
    """Adjacent fields, lowest bits first, as one byte each. For scales, which are few."""
    fields = [(packed >> shift) & (2**width - 1) for shift in range(0, 8, width)]
    return np.stack(fields, axis=-1).reshape(len(packed), -1)
