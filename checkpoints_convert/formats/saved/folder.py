"""The files of a saved model, and replacing them in one step without touching anyone else's."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from checkpoints_convert.errors import CheckpointError, UnsupportedError, some_of
from checkpoints_convert.files.local import read_json
from checkpoints_convert.files.replacing import DRAFT_NAME, flush
from checkpoints_convert.files.repository import Repository
from checkpoints_convert.files.settings import Settings, is_integer
from checkpoints_convert.files.sources import ADAPTER_CONFIG, MANIFEST

FORMAT, VERSION = "qjax", 3
# Each data folder lists its own files, so that they can be told from a user's even once no manifest names it.
CONTENTS = "contents.json"
LOCK = ".qjax-lock"
DATA_NAME = re.compile(r"qjax-data-[0-9a-f]{16}")
# How Python, TensorStore and the tokenizers library mention a full disk and the like. Only the first raises OSError.
OS_ERROR = re.compile(r"(?:\[Errno |os_error_code='|\(os error )(\d+)")
RELATIVE_NAME = re.compile(r"[^./\\:][^/\\:]*(/[^./\\:][^/\\:]*)*")


def read_manifest(path: Path) -> Settings:
    manifest = read_json(path)
    manifest.checked("format", lambda value: value == FORMAT, repr(FORMAT))
    if (version := manifest.count("version")) > VERSION:
        raise UnsupportedError(
            f"{path} has format version {version}, but this release of qjax knows only up to {VERSION}; upgrade qjax"
        )
    return manifest


def open_data(repository: Repository, manifest: Settings) -> tuple[Repository, Mapping[str, int]]:
    """The data folder that the manifest names, and the size that each of its files was written with."""
    name = manifest.checked("data", lambda value: bool(DATA_NAME.fullmatch(str(value))), "a data folder's name")
    sizes = read_contents(repository.locate(f"{name}/{CONTENTS}"))
    return Repository(repository.label, frozenset(sizes), lambda file: repository.locate(f"{name}/{file}")), sizes


def check_destination(folder: Path) -> None:
    check_folder(folder, MANIFEST, read_manifest)


def check_folder(folder: Path, marker: str, read_marker: Callable[[Path], object]) -> None:
    """Refuse any folder but a new one, an empty one, or one in which an earlier save left this file."""
    advice = "Save to a new or empty folder."
    if not os.path.lexists(folder):
        return
    if not folder.is_dir():
        raise ValueError(f"{folder} exists and is not a folder. {advice}")
    if os.path.lexists(folder / marker):
        try:
            read_marker(folder / marker)
        except CheckpointError as error:
            raise ValueError(f"{folder} will not be overwritten: {error}. {advice}") from error
    elif others := [name for name in os.listdir(folder) if not _is_leftover(name)]:
        raise ValueError(f"{folder} is not a saved model of this format, and holds {some_of(others)}. {advice}")
    if (folder / ADAPTER_CONFIG).exists():
        raise ValueError(f"{folder} holds an adapter, which loading would put on this model. Save to another folder.")


@contextlib.contextmanager
def saving_to(folder: Path) -> Iterator[None]:
    """Without the lock, one save would clear away another's files as leftovers."""
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / LOCK):
        try:
            yield
        except Exception as error:
            if code := OS_ERROR.search(str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1])), str(folder)) from error
            raise


def replace_model(folder: Path, write_data: Callable[[Path], dict[str, Any]]) -> None:
    """`write_data` fills an empty data folder and returns its description.

    Renaming the manifest into place is the one step that switches from the old model to the new.
    """
    check_destination(folder)
    token = uuid.uuid4().hex[-16:]
    draft, data = folder / f".qjax-draft-{token}", f"qjax-data-{token}"
    with saving_to(folder):
        _remove_leftovers(folder)
        try:
            (draft / data).mkdir(parents=True)
            description = write_data(draft / data)
            files = sorted(path for path in (draft / data).rglob("*") if path.is_file())
            sizes = {path.relative_to(draft / data).as_posix(): path.stat().st_size for path in files}
            _write_json(draft / data / CONTENTS, sizes)
            _write_json(draft / MANIFEST, {"format": FORMAT, "data": data, **description})
            flush(*draft.rglob("*"))
            os.replace(draft / data, folder / data)
            flush(folder)
            os.replace(draft / MANIFEST, folder / MANIFEST)
            flush(folder)
        finally:
            _remove_leftovers(folder)


def _is_leftover(name: str) -> bool:
    return name == LOCK or bool(DATA_NAME.fullmatch(name) or DRAFT_NAME.fullmatch(name))


def _remove_leftovers(folder: Path) -> None:
    """Remove drafts, and the data folders that the manifest does not name."""
    current = read_manifest(folder / MANIFEST).get("data") if (folder / MANIFEST).exists() else None
    for path in sorted(folder.iterdir()):
        if path.is_symlink() or not path.is_dir():
            continue
        if DRAFT_NAME.fullmatch(path.name):
            shutil.rmtree(path)
        elif DATA_NAME.fullmatch(path.name) and path.name != current:
            _remove_data(path)


def _remove_data(data: Path) -> None:
    """Remove the files that a save wrote, and the folders that this leaves empty."""
    try:
        listed = read_contents(data / CONTENTS)
    except CheckpointError:
        listed = {}  # with no sound list, any file might be the user's
    tree = list(os.walk(data, topdown=False))  # it follows no links
    for path in (Path(parent, name) for parent, _, names in tree for name in names):
        if path.relative_to(data).as_posix() in listed:
            path.unlink()
    if listed:
        (data / CONTENTS).unlink()  # last, so that the next save can finish a removal that is cut short
    for parent, _, _ in tree:
        with contextlib.suppress(OSError):
            os.rmdir(parent)


def read_contents(path: Path) -> Mapping[str, int]:
    contents = read_json(path)
    for name in contents.values:
        if not RELATIVE_NAME.fullmatch(name):
            raise CheckpointError(f"{path} lists {name!r}, which is not a file inside its folder")
        contents.checked(name, is_integer, "a size in bytes")
    return contents.values


def _write_json(path: Path, values: Mapping[str, Any]) -> None:
    """One line for each entry of each section, which is compact and still readable."""

    def lines(mapping: Mapping[str, Any], indent: str) -> str:
        def text(value: Any) -> str:
            is_section = isinstance(value, dict) and value and not indent
            return lines(value, "  ") if is_section else json.dumps(value, allow_nan=False)

        entries = ",\n".join(f"{indent}  {json.dumps(key)}: {text(value)}" for key, value in mapping.items())
        return f"{{\n{entries}\n{indent}}}"

    path.write_text(lines(values, "") + "\n", encoding="utf-8")
