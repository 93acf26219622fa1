"""Finding a repository's safetensors files, and mapping their tensors into memory."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors

from checkpoints_convert.errors import CheckpointError, UnsupportedError, first_line, some_of
from checkpoints_convert.files import map_file, read_json
from checkpoints_convert.repository import Repository
from checkpoints_convert.tensor_pool import RawTensor

SINGLE_FILE = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
OTHER_WEIGHT_SUFFIXES = (".bin", ".pt", ".pth", ".h5", ".msgpack", ".onnx")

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


def read_tensors(repository: Repository) -> list[RawTensor]:
    return [tensor for path in repository.fetch(*_weight_files(repository)) for tensor in _map_tensors(path)]


def _weight_files(repository: Repository) -> list[str]:
    if SINGLE_FILE in repository:
        return [SINGLE_FILE]
    if SHARD_INDEX in repository:
        # A repository hands out only the files that it lists, so an index cannot point outside it.
        weight_map = read_json(*repository.fetch(SHARD_INDEX)).section("weight_map")
        return sorted({weight_map.text(name) for name in weight_map.values})
    others = [name for name in repository.names if name.endswith(OTHER_WEIGHT_SUFFIXES) and "model" in name]
    if others:
        raise UnsupportedError(
            f"{repository.label} stores its weights as {some_of(others, 2)}, but qjax reads only safetensors and GGUF; "
            "save the model again with transformers"
        )
    raise CheckpointError(f"{repository.label} has no weights: neither {SINGLE_FILE} nor {SHARD_INDEX}")


def _map_tensors(path: Path) -> Iterator[RawTensor]:
    contents = map_file(path)
    try:
        # The library checks the header against the file. Its own arrays are copies and lack fp8, so we map ours.
        with safetensors.safe_open(path, framework="numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is truncated or damaged ({first_line(error)}); download it again") from error
    data_start = 8 + int.from_bytes(contents[:8], "little")
    header = json.loads(contents[8:data_start])
    header.pop("__metadata__", None)
    data = np.frombuffer(contents, np.uint8)[data_start:]
    for name, entry in header.items():
        dtype = NUMPY_NAMES.get(entry["dtype"], entry["dtype"])
        yield RawTensor(name, path.name, dtype, tuple(entry["shape"]), data[slice(*entry["data_offsets"])])
