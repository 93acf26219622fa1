"""The GGUF container: metadata, a table of tensors, then their data.

`gguf.GGUFReader` makes two numpy arrays for every string, which takes many seconds for a real
vocabulary, and it trusts the header's counts. So the header is parsed here.
"""

import functools
import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from checkpoints_convert.errors import CheckpointError, UnsupportedError
from checkpoints_convert.files import map_file
from checkpoints_convert.settings import Settings
from checkpoints_convert.tensor_pool import RawTensor

NUMBER_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
NUMPY_NAMES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
STRING_LENGTH = struct.Struct("<Q")


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


class Header(NamedTuple):
    metadata: Settings
    tensors: tuple[TensorEntry, ...]
    data_start: int


def read_header(path: Path) -> Header:
    """The checkpoint and its tokenizer both need the vocabulary, so an unchanged file is parsed once."""
    with map_file(path):
        status = path.stat()
    return _parse_header(path.absolute(), (status.st_ino, status.st_size, status.st_ctime_ns))


def map_tensors(path: Path, header: Header) -> list[RawTensor]:
    data = np.frombuffer(map_file(path), np.uint8)[header.data_start :]
    tensors = []
    for name, shape, type_id, offset in header.tensors:
        if type_id not in GGML_QUANT_SIZES:
            raise UnsupportedError(f"{path.name}: {name} has GGML type {type_id}, which qjax does not know")
        kind = GGMLQuantizationType(type_id)
        block_values, block_bytes = GGML_QUANT_SIZES[kind]
        if not shape or shape[-1] % block_values:
            raise CheckpointError(f"{path.name}: {name} has shape {list(shape)}, not whole {kind.name} blocks")
        end = offset + math.prod(shape) // block_values * block_bytes
        if end > len(data):
            raise CheckpointError(f"{path} is truncated: {name} ends beyond the file; download it again")
        tensors.append(RawTensor(name, path.name, NUMPY_NAMES.get(kind.name, kind.name), shape, data[offset:end]))
    return tensors


@functools.lru_cache(maxsize=1)
def _parse_header(path: Path, file_identity: tuple[int, ...]) -> Header:
    with map_file(path) as contents:
        cursor = _Cursor(contents, path)
        if contents[:4] != b"GGUF":
            raise CheckpointError(f"{path} is not a GGUF file: it starts with {contents[:4]!r}")
        version = cursor.numbers("I", 2)[1]
        if version not in (2, 3):
            raise UnsupportedError(f"{path} has GGUF version {version}; qjax reads little-endian versions 2 and 3")
        tensor_count, key_count = cursor.count(), cursor.count()
        metadata = Settings(dict(cursor.key_and_value() for _ in range(key_count)), path.name)
        tensors = tuple(cursor.tensor_entry() for _ in range(tensor_count))
    alignment = metadata.count("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    return Header(metadata, tensors, cursor.position + -cursor.position % alignment)


class _Cursor:
    """Reads forward through a header, never past the end of the file."""

    def __init__(self, contents: mmap.mmap, path: Path) -> None:
        self.contents, self.path, self.position = contents, path, 0

    def key_and_value(self) -> tuple[str, Any]:
        key, kind = self.name(), self.number("I")
        if kind != GGUFValueType.ARRAY:
            return key, self.values(kind, 1)[0]
        kind = self.number("I")
        return key, self.values(kind, self.count())

    def tensor_entry(self) -> TensorEntry:
        name, axes = self.name(), self.number("I")
        if axes > 4:
            raise self._damaged()
        innermost_first = self.numbers("Q", axes)
        return TensorEntry(name, innermost_first[::-1], self.number("I"), self.number("Q"))

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind not in NUMBER_FORMATS:  # llama.cpp rejects nested arrays too
            raise self._damaged()
        return list(self.numbers(NUMBER_FORMATS[kind], count))

    def name(self) -> str:
        [name] = self.strings(1)
        if not name:  # a run of zeros would otherwise read as millions of entries
            raise self._damaged()
        return name

    def count(self) -> int:
        count = self.number("Q")
        if count > len(self.contents) - self.position:
            raise self._damaged()
        return count

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start = self.position
        self.position += count * struct.calcsize(f"<{code}")
        if self.position > len(self.contents):
            raise self._damaged()
        return struct.unpack_from(f"<{count}{code}", self.contents, start)

    def strings(self, count: int) -> list[str]:
        # This loop runs once for each token and each merge, so it avoids method calls.
        contents, end, size, strings = self.contents, self.position, len(self.contents), []
        for _ in range(count):
            start = end + STRING_LENGTH.size
            if start > size or (end := start + STRING_LENGTH.unpack_from(contents, end)[0]) > size:
                raise self._damaged()
            strings.append(contents[start:end].decode(errors="replace"))
        self.position = end
        return strings

    def _damaged(self) -> CheckpointError:
        return CheckpointError(f"{self.path} has a truncated or damaged header; download it again")
