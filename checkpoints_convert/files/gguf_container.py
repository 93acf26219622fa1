"""The GGUF container: metadata, a table of tensors, then their data.

`gguf.GGUFReader` makes two numpy arrays for every string, which takes many seconds for a real
vocabulary, and it trusts the header's counts. So the header is parsed here.
"""

import dataclasses
import functools
import math
import struct
from typing import IO, Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from checkpoints_convert.errors import CheckpointError, UnsupportedError
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import RawTensor
from checkpoints_convert.files.weight_file import WeightFile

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
# Far beyond any real header. They keep a damaged count in a large file from taking minutes and gigabytes.
MAX_HEADER_BYTES = 2**27
MAX_COUNT = 2**22


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


class Header(NamedTuple):
    metadata: Settings
    tensors: tuple[TensorEntry, ...]
    data_start: int


def read_header(file: WeightFile) -> Header:
    """The checkpoint and its tokenizer both need the vocabulary, so an unchanged file is parsed once."""
    return _parse_header(dataclasses.replace(file, contents=None))  # the cache must not keep the file mapped


@functools.lru_cache(maxsize=1)
def _parse_header(file: WeightFile) -> Header:
    with file.open() as stream:
        cursor = _Cursor(stream, file)
        if (magic := cursor.take(4)) != b"GGUF":
            raise CheckpointError(f"{file.path} is not a GGUF file: it starts with {magic!r}")
        if (version := cursor.number("I")) not in (2, 3):
            raise UnsupportedError(f"{file.path} has GGUF version {version}; qjax reads little-endian versions 2 and 3")
        tensor_count, key_count = cursor.count(), cursor.count()
        metadata = Settings(dict(cursor.key_and_value() for _ in range(key_count)), file.path.name)
        tensors = tuple(cursor.tensor_entry() for _ in range(tensor_count))
    alignment = metadata.count("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    return Header(metadata, tensors, cursor.position + -cursor.position % alignment)


def map_tensors(file: WeightFile, header: Header) -> list[RawTensor]:
    path = file.path
    tensors = []
    for name, shape, type_id, offset in header.tensors:
        if type_id not in GGML_QUANT_SIZES:
            raise UnsupportedError(f"{path.name}: {name} has GGML type {type_id}, which qjax does not know")
        kind = GGMLQuantizationType(type_id)
        block_values, block_bytes = GGML_QUANT_SIZES[kind]
        if not shape or shape[-1] % block_values:
            raise CheckpointError(f"{path.name}: {name} has shape {list(shape)}, not whole {kind.name} blocks")
        nbytes = math.prod(shape) // block_values * block_bytes
        dtype = NUMPY_NAMES.get(kind.name, kind.name)
        tensors.append(file.tensor(name, dtype, shape, header.data_start + offset, nbytes))
    return tensors


class _Cursor:
    """Reads forward through a header, never past the end of the file."""

    def __init__(self, stream: IO[bytes], file: WeightFile) -> None:
        self.stream, self.path, self.position, self.end = stream, file.path, 0, min(file.size, MAX_HEADER_BYTES)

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
        if count > min(MAX_COUNT, self.end - self.position):
            raise self._damaged()
        return count

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def strings(self, count: int) -> list[str]:
        take = self.take
        return [take(int.from_bytes(take(8), "little")).decode(errors="replace") for _ in range(count)]

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self.end:
            raise self._damaged()
        return self.stream.read(size)

    def _damaged(self) -> CheckpointError:
        return CheckpointError(f"{self.path} has a truncated or damaged header; download it again")
