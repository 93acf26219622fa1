"""A set of named files: a folder, or a repository on the Hugging Face Hub."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.files.replacing import is_draft_link, spare_pair
from checkpoints_convert.files.weight_file import WeightFile


@dataclasses.dataclass(frozen=True)
class Repository:
    """Files by their relative names, with forward slashes.

    Attributes:
        locate: Gives a file's local path, downloading it if need be.
        open_remote: If set, files of weights are opened with this, and not downloaded.
    """

    label: str
    names: frozenset[str]
    locate: Callable[[str], Path]
    open_remote: Callable[[str], WeightFile] | None = None

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def fetch(self, *names: str) -> list[Path]:
        """Local paths of these files. Nothing is downloaded unless all of them exist."""
        self._require(names)
        return [self.locate(name) for name in names]

    def weight_files(self, *names: str) -> list[WeightFile]:
        self._require(names)
        return [self.open_remote(name) if self.open_remote else WeightFile.local(self.locate(name)) for name in names]

    def _require(self, names: tuple[str, ...]) -> None:
        for name in names:
            if name not in self.names:
                raise CheckpointError(f"{self.label} has no file {name}")


def open_folder(folder: Path) -> Repository:
    try:
        # A save that was killed may leave links to the files that only its other model has.
        names = frozenset(entry.name for entry in folder.iterdir() if entry.exists() or not is_draft_link(entry))
    except OSError as error:
        raise CheckpointError(f"cannot read {folder}: {error.strerror}") from error
    spare = spare_pair(folder)
    return Repository(str(folder), names.union(spare), lambda name: spare.get(name, folder / name))
