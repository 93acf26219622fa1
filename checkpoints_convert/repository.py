"""A set of named files: a folder, or a repository on the Hugging Face Hub."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from checkpoints_convert.errors import CheckpointError


@dataclasses.dataclass(frozen=True)
class Repository:
    """`names` are relative, with forward slashes. `locate` gives a file's local path, downloading it if need be."""

    label: str
    names: frozenset[str]
    locate: Callable[[str], Path]

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def fetch(self, *names: str) -> list[Path]:
        """Local paths of these files. Nothing is downloaded unless all of them exist."""
        for name in names:
            if name not in self.names:
                raise CheckpointError(f"{self.label} has no file {name}")
        return [self.locate(name) for name in names]


def open_folder(folder: Path) -> Repository:
    try:
        names = frozenset(entry.name for entry in folder.iterdir())
    except OSError as error:
        raise CheckpointError(f"cannot read {folder}: {error.strerror}") from error
    return Repository(str(folder), names, folder.joinpath)
