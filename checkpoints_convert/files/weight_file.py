"""A file of tensors: mapped into memory if it is here, or still on the Hub, with only its header to be read."""

import dataclasses
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import UInt8

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.files.local import map_file
from checkpoints_convert.files.tensor_pool import RawTensor


@dataclasses.dataclass(frozen=True)
class WeightFile:
    """Two of these are equal if they are the same `version` of one file. `contents` is None for a remote file."""

    path: Path
    size: int
    version: Hashable
    open: Callable[[], AbstractContextManager[IO[bytes]]] = dataclasses.field(compare=False)
    contents: UInt8[np.ndarray, " bytes"] | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def local(cls, path: Path) -> "WeightFile":
        contents, status = np.frombuffer(map_file(path), np.uint8), path.stat()
        return cls(path, len(contents), (status.st_ino, status.st_ctime_ns), lambda: path.open("rb"), contents)

    def tensor(self, name: str, dtype: str, shape: tuple[int, ...], start: int, nbytes: int) -> RawTensor:
        if start + nbytes > self.size:
            raise CheckpointError(f"{self.path} is truncated: {name} ends beyond the file; download it again")
        data = None if self.contents is None else self.contents[start : start + nbytes]
        return RawTensor(name, self.path.name, dtype, shape, data)

    def damaged(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is truncated or damaged ({reason}); download it again")
