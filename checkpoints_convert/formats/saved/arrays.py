"""Named arrays, spread over Orbax checkpoints of bounded size. Orbax takes seconds to import, so that is put off."""

import errno
import os
import re
import tempfile
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from checkpoints_convert.errors import CheckpointError, first_line, some_of
from checkpoints_convert.files.repository import Repository
from checkpoints_convert.files.settings import Settings, is_index

# Orbax writes a checkpoint all at once, so this bounds the host memory that a save takes.
SHARD_BYTES = 2**28
SHARD_NAME = re.compile(r"arrays-\d{5}")
# More than Orbax adds for each array.
METADATA_BYTES = 2**13


class ArrayWriter:
    """`index` is the manifest's record of every array added."""

    def __init__(self, folder: Path) -> None:
        self.index: dict[str, dict[str, Any]] = {}
        self._folder = folder
        self._pending: dict[str, np.ndarray] = {}
        self._shards_written = 0

    def add(self, arrays: Mapping[str, Any]) -> None:
        """Add one tensor's arrays, which stay in one shard."""
        if sum(array.nbytes for array in (*self._pending.values(), *arrays.values())) > SHARD_BYTES:
            self.flush()
        for key, values in arrays.items():
            array = self._pending[key] = np.ascontiguousarray(values)
            self.index[key] = {
                "shard": self._shard,
                "dtype": array.dtype.name,
                "shape": list(array.shape),
                "crc32": _checksum(array),
            }

    def flush(self) -> None:
        if self._pending:
            self._ask_for_room()
            path = self._folder.absolute() / self._shard
            _checkpointer().save(path, self._pending)
            # Orbax puts the absolute path in this marker, which does not belong in a folder that may be published.
            (path / "commit_success.txt").write_text("complete")
            self._pending = {}
            self._shards_written += 1

    def _ask_for_room(self) -> None:
        """Where Orbax meets a full disk itself, its threads print pages of tracebacks."""
        if hasattr(os, "posix_fallocate"):
            size = sum(array.nbytes + METADATA_BYTES for array in self._pending.values())
            try:
                with tempfile.TemporaryFile(dir=self._folder) as probe:
                    os.posix_fallocate(probe.fileno(), 0, size)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise

    @property
    def _shard(self) -> str:
        return f"arrays-{self._shards_written:05}"


class ArrayReader:
    """Checks arrays against the index as they are claimed, and against their checksums as they are read."""

    def __init__(self, index: Settings, data: Repository) -> None:
        self._index = index
        self._data = data
        self._unclaimed = set(index.values)

    def claim(self, key: str, shape: tuple[int, ...], dtypes: Collection[str]) -> None:
        if key not in self._index:
            raise CheckpointError(f"{self._index.file} lists no array {key}")
        entry = self._index.section(key)
        entry.checked("shard", lambda value: bool(SHARD_NAME.fullmatch(str(value))), "a shard's name")
        entry.checked("shape", lambda value: value == list(shape), str(list(shape)))
        entry.checked("dtype", lambda value: str(value) in dtypes, f"one of {', '.join(dtypes)}")
        entry.checked("crc32", is_index, "a checksum")
        self._unclaimed.discard(key)

    def check_all_claimed(self) -> None:
        if self._unclaimed:
            raise CheckpointError(f"{self._index.file} lists arrays that no tensor uses: {some_of(self._unclaimed)}")

    def outline(self, *keys: str) -> dict[str, np.ndarray]:
        """Like `read`, but zeros that take no memory. Equal column orders get equal stand-ins."""

        def stand_in(key: str) -> np.ndarray:
            entry = self._index.get(key)
            if key.endswith(".column_order"):
                return np.random.default_rng(entry["crc32"]).permutation(np.arange(*entry["shape"], dtype=np.int32))
            return np.broadcast_to(np.zeros((), jnp.dtype(entry["dtype"])), entry["shape"])

        return {key: stand_in(key) for key in keys}

    def read(self, *keys: str) -> dict[str, np.ndarray]:
        """One tensor's arrays."""
        import orbax.checkpoint as ocp

        path = self._data.locate(f"{self._index.section(keys[0]).text('shard')}/_METADATA").parent.absolute()
        request = ocp.args.PyTreeRestore(
            item=dict.fromkeys(keys, 0),
            restore_args={key: ocp.RestoreArgs(restore_type=np.ndarray) for key in keys},
            partial_restore=True,
        )
        try:
            arrays = _checkpointer().restore(path, args=request)
        except Exception as error:  # Orbax and TensorStore raise nothing more specific
            raise _damaged(path, f"{keys[0]} cannot be read ({first_line(error)})") from error
        for key in keys:
            array, entry = np.asarray(arrays[key]), self._index.section(key)
            found = {"dtype": array.dtype.name, "shape": list(array.shape), "crc32": _checksum(array)}
            if any(entry.get(name) != value for name, value in found.items()):
                raise _damaged(path, f"{key} does not match the checksum, type and shape in {self._index.file}")
        return arrays


def fetch_shards(data: Repository, sizes: Mapping[str, int]) -> None:
    """Download the shards if need be, and check that each of their files is whole."""
    for name in sorted(name for name in sizes if SHARD_NAME.match(name)):
        path = data.locate(name)
        if not path.is_file():
            raise _damaged(path, "it is missing")
        if (size := path.stat().st_size) != sizes[name]:
            raise _damaged(path, f"it has {size} bytes, not {sizes[name]} (it may be cut short, or a Git LFS pointer)")


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    # Packed codes hardly compress, and trying would slow both saving and loading.
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True, use_compression=False))


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data)


def _damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {reason}; copy or save the model again")
