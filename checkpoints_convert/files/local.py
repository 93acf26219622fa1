"""Opening local files, with the usual accidents named."""

import json
import mmap
from pathlib import Path

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.files.settings import Settings

LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def map_file(path: Path) -> mmap.mmap:
    """The file's bytes, read-only. The mapping lasts as long as any array that views it."""
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
            if not start:
                raise CheckpointError(f"{path} is empty; download it again")
            if start == LFS_POINTER:
                raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error


def read_json(path: Path) -> Settings:
    try:
        with map_file(path) as contents:
            values = json.loads(contents.read())  # given bytes, it allows a byte-order mark
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(values, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(values).__name__}")
    return Settings(values, path.name)
