"""Unsigned codes in 32-bit words: the canonical packing.

A code is cut into planes of 8, 4, 2 or 1 bits, its lowest bits first: 6-bit codes are a 4-bit plane
and a 2-bit plane. Within a plane, columns run from the lowest bits of a row's first word upward,
and the last word is padded with zeros.
"""

from typing import Any

import numpy as np
from jaxtyping import UInt8, UInt32

from pallas_kernels.arrays.basics import AnyArray, namespace, pad_to, round_up

Planes = tuple[UInt32[AnyArray, "N words"], ...]


def plane_fields(bits: int) -> list[tuple[int, int]]:
    """For each plane, the lowest bit of the code that it holds, and its width."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [(sum(widths[:i]), width) for i, width in enumerate(widths)]


def pack_planes(codes: UInt8[AnyArray, "N K"], bits: int) -> Planes:
    return tuple(_pack((codes >> lowest) & (2**width - 1), width) for lowest, width in plane_fields(bits))


def unpack_planes(planes: Planes, bits: int, columns: int) -> UInt8[AnyArray, "N K"]:
    xp = namespace(*planes)
    codes: Any = 0
    for words, (lowest, width) in zip(planes, plane_fields(bits), strict=True):
        fields = (words[..., None] >> xp.arange(0, 32, width, dtype=np.uint32)) & (2**width - 1)
        codes |= fields.reshape(len(words), -1)[:, :columns].astype(np.uint8) << lowest
    return codes


def _pack(fields: UInt8[AnyArray, "N K"], width: int) -> UInt32[AnyArray, "N words"]:
    fields = pad_to(fields, (round_up(fields.shape[1], 32 // width),))
    per_byte = 8 // width
    packed: Any = fields[:, ::per_byte]
    for i in range(1, per_byte):
        packed = packed | (fields[:, i::per_byte] << (i * width))
    return (np.ascontiguousarray(packed) if isinstance(packed, np.ndarray) else packed).view(np.uint32)
