"""Mapping the tensors of a safetensors file into memory."""

import json
import operator

import safetensors

from checkpoints_convert.errors import first_line
from checkpoints_convert.files.tensor_pool import RawTensor
from checkpoints_convert.files.weight_file import WeightFile

# The format's own limit.
MAX_HEADER_BYTES = 100_000_000
NUMPY_NAMES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def map_tensors(file: WeightFile) -> list[RawTensor]:
    try:
        if file.contents is not None:
            # The library checks the header against the file. Its own arrays are copies and lack fp8, so we map ours.
            with safetensors.safe_open(file.path, framework="numpy"):
                pass
        return _listed_tensors(file)
    except (safetensors.SafetensorError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise file.damaged(first_line(error)) from error


def _listed_tensors(file: WeightFile) -> list[RawTensor]:
    with file.open() as stream:
        header_bytes = int.from_bytes(stream.read(8), "little")
        if header_bytes > min(file.size, MAX_HEADER_BYTES):
            raise file.damaged("the header is larger than the file")
        header = json.loads(stream.read(header_bytes))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        dtype, shape = NUMPY_NAMES.get(entry["dtype"], entry["dtype"]), tuple(map(operator.index, entry["shape"]))
        start, end = entry["data_offsets"]
        tensors.append(file.tensor(name, dtype, shape, 8 + header_bytes + start, end - start))
    return tensors
