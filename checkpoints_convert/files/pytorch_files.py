"""`pytorch_model.bin`, as a zip archive or in the layout before PyTorch 1.6, mapped into memory without PyTorch."""

import io
import math
import pickle
import struct
import zipfile
from typing import IO, Any

import numpy as np

from checkpoints_convert.errors import CheckpointError, UnsupportedError, first_line
from checkpoints_convert.files.settings import is_integer
from checkpoints_convert.files.tensor_pool import RawTensor
from checkpoints_convert.files.tensor_unpickler import ForbiddenGlobalError, Storage, TensorUnpickler, TensorView
from checkpoints_convert.files.weight_file import WeightFile

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# The description of a tensor takes about 200 bytes.
MAX_PICKLE_BYTES = 2**23
# A zip entry's own header ends with the lengths of its name and its padding.
ENTRY_HEADER = struct.Struct("<4s22xHH")
# What the standard library raises on reading nonsense.
MALFORMED = (
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    pickle.UnpicklingError,
    struct.error,
    zipfile.BadZipFile,
)


def map_tensors(file: WeightFile) -> list[RawTensor]:
    with file.open() as stream:
        is_zip = stream.read(2) == b"PK"
        stream.seek(0)
        try:
            state, starts = (_read_zip if is_zip else _read_legacy)(stream, file)
            if not isinstance(state, dict) or not all(isinstance(view, TensorView) for view in state.values()):
                raise UnsupportedError(f"{file.path} is not a plain dict of tensors; save the model's state_dict")
            return [_tensor(file, str(name), view, starts[view.storage]) for name, view in state.items()]
        except ForbiddenGlobalError as error:
            raise UnsupportedError(
                f"{file.path} asks for {first_line(error)[:80]}, but qjax takes only tensors from a pickle, and runs "
                "nothing; if you trust the file, save the model again as safetensors"
            ) from error
        except MALFORMED as error:
            raise file.damaged(first_line(error)[:80]) from error


def _read_zip(stream: IO[bytes], file: WeightFile) -> tuple[Any, dict[Storage, int]]:
    """The pickled object, and where each storage starts in the file."""
    with zipfile.ZipFile(stream) as archive:
        # Every name starts with the archive's own.
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
            raise UnsupportedError(f"{file.path} is compressed, which torch.save never does; save the model again")
        if any(not 0 <= entry.header_offset < file.size for entry in entries.values()):
            raise file.damaged("an entry is outside the file")

        def read(name: str) -> bytes:
            with archive.open(entries[name]) as entry:
                return entry.read(MAX_PICKLE_BYTES)

        _check_byte_order(file, little_endian="byteorder" not in entries or read("byteorder") == b"little")
        unpickler = TensorUnpickler(io.BytesIO(read("data.pkl")))
    state, starts = unpickler.load(), {}
    for storage in unpickler.storages.values():
        entry = entries[f"data/{storage.key}"]
        if entry.file_size != _size(storage):
            raise file.damaged(f"storage {storage.key} has the wrong size")
        starts[storage] = entry.header_offset
        if file.contents is not None:  # otherwise no data is read, and each header would cost a request
            signature, name_bytes, padding = ENTRY_HEADER.unpack_from(file.contents.data, entry.header_offset)
            if signature != b"PK\3\4":
                raise file.damaged(f"storage {storage.key} is not where it is listed")
            starts[storage] += ENTRY_HEADER.size + name_bytes + padding
    return state, starts


def _read_legacy(stream: IO[bytes], file: WeightFile) -> tuple[Any, dict[Storage, int]]:
    """Five pickles, then the storages in the order that the last one lists, each after its length."""
    pickles = io.BytesIO(stream.read(MAX_PICKLE_BYTES))
    if TensorUnpickler(pickles).load() != LEGACY_MAGIC:
        raise CheckpointError(f"{file.path} was not written by torch.save")
    _version, system = TensorUnpickler(pickles).load(), TensorUnpickler(pickles).load()
    _check_byte_order(file, little_endian=system["little_endian"])
    unpickler = TensorUnpickler(pickles)
    state, keys = unpickler.load(), TensorUnpickler(pickles).load()
    position, starts = pickles.tell(), {}
    for storage in map(unpickler.storages.__getitem__, keys):
        starts[storage] = start = position + 8
        if file.contents is not None and file.contents[position:start].tobytes() != struct.pack("<q", storage.length):
            raise file.damaged(f"storage {storage.key} has the wrong size")
        position = start + _size(storage)
    return state, starts


def _check_byte_order(file: WeightFile, *, little_endian: bool) -> None:
    if not little_endian:
        raise UnsupportedError(f"{file.path} is big-endian; save the model again as safetensors")


def _size(storage: Storage) -> int:
    return storage.length * np.dtype(storage.dtype).itemsize


def _tensor(file: WeightFile, name: str, view: TensorView, storage_start: int) -> RawTensor:
    storage, dtype, offset, shape, strides = view
    if not all(is_integer(n) and n >= 0 for n in (offset, *shape, *strides)):
        raise file.damaged(f"{name} has a negative size")
    itemsize = np.dtype(dtype).itemsize
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    if (offset + span) * itemsize > _size(storage) or math.prod(shape) > span:
        raise file.damaged(f"{name} is larger than its storage")
    flat = file.tensor(name, dtype, (span,), storage_start + offset * itemsize, span * itemsize)

    def values() -> np.ndarray:
        bits = np.lib.stride_tricks.as_strided(
            flat.array().view(f"u{itemsize}"), shape, [n * itemsize for n in strides]
        )
        return np.require(bits, requirements="C").view(dtype)  # a copy only if it was saved transposed or sliced

    return flat.derive(dtype, tuple(shape), values)
