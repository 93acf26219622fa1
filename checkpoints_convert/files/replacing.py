"""Replacing files so that a kill or a power cut leaves the old ones or the new."""

import errno
import os
import re
import shutil
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path

# What making a symbolic link gives on FAT, on some network and cloud drives, and on Windows without the privilege.
NO_LINKS = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL)
DRAFT_NAME = re.compile(r"\.qjax-draft-[0-9a-f]{16}")


def flush(*paths: Path) -> None:
    """Wait for the disk, so that a power cut cannot keep a rename and lose the data before it."""
    if sys.platform == "win32":  # it can flush neither a folder nor a file that is open for reading
        return
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network drives cannot flush a folder.
                raise
        finally:
            os.close(descriptor)


def new_draft(folder: Path) -> Path:
    return folder / f".qjax-draft-{uuid.uuid4().hex[-16:]}"


def link_to(path: Path, target: str, draft: Path) -> None:
    """Make `path` a symbolic link, in one step."""
    os.symlink(target, draft / "link", target_is_directory=path.parent == draft)
    os.replace(draft / "link", path)
    flush(path.parent)


def is_draft_link(path: Path) -> bool:
    return path.is_symlink() and any(map(DRAFT_NAME.fullmatch, path.readlink().parts))


def replace_pair(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Replace a file of data and then its config, under names that other readers fix. Saves need not take turns."""
    _, config = contents
    draft = new_draft(folder)
    (new := draft / "new").mkdir(parents=True)
    try:
        for name, data in contents.items():
            (new / name).write_bytes(data)
        flush(*new.iterdir())
        # Where the config stays as it is, as from one step of training to the next, a rename is enough.
        if (folder / config).exists() and (folder / config).read_bytes() != contents[config]:
            _switch_to_new(folder, draft, list(contents))
        for name in contents:
            os.replace(new / name, folder / name)
            flush(folder)
    finally:
        in_use = [*((folder / name).resolve() for name in contents), *spare_pair(folder.resolve()).values()]
        if not any(path.is_relative_to(draft.resolve()) for path in in_use):
            shutil.rmtree(draft)


def spare_pair(folder: Path) -> dict[str, Path]:
    """The files to read in place of a pair that was left half replaced, where links cannot be made."""
    for spare in sorted(folder.glob(".qjax-draft-*/spare"), key=os.path.getmtime, reverse=True):
        pair = {path.name: path for path in spare.iterdir()}
        if sum((folder / name).exists() for name in pair) == 1:
            return pair
    return {}


def _switch_to_new(folder: Path, draft: Path, names: list[str]) -> None:
    """Each name becomes a link to a copy of itself, by way of one more link. Replacing that one switches them all."""
    try:
        link_to(draft / "current", "old", draft)
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        # To other readers, a moment with no config is better than one with files that do not belong together.
        flush(*shutil.copytree(draft / "new", draft / "copy").iterdir(), draft / "copy")
        os.replace(draft / "copy", draft / "spare")
        flush(draft)
        (folder / names[-1]).unlink()
        return
    (old := draft / "old").mkdir()
    for name in filter(lambda name: (folder / name).exists(), names):
        shutil.copyfile(folder / name, old / name)
    flush(*old.iterdir(), old, draft / "new")
    for name in names:
        link_to(folder / name, os.path.join(draft.name, "current", name), draft)
    link_to(draft / "current", "new", draft)
