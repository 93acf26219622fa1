"""Replacing a model whose files' names are fixed, in one step and without touching anyone else's."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from checkpoints_convert.errors import some_of
from checkpoints_convert.files.replacing import DRAFT_NAME, NO_LINKS, flush, is_draft_link, link_to, new_draft
from checkpoints_convert.files.sources import MANIFEST
from checkpoints_convert.formats.saved.folder import check_folder, read_contents, saving_to

# The size of each file that the save wrote, which tells them from a user's.
CONTENTS = ".qjax-contents.json"
CONFIG = "config.json"


def check_hf_destination(folder: Path) -> None:
    """Refuse any folder but a new one, an empty one, or one that an earlier save in this format wrote to."""
    if os.path.lexists(folder / MANIFEST):
        raise ValueError(f"{folder} holds a model in qjax's own format. Save to a new or empty folder.")
    check_folder(folder, CONTENTS, read_contents)


def replace_files(folder: Path, write: Callable[[Path], None]) -> None:
    """`write` fills an empty folder."""
    check_hf_destination(folder)
    with saving_to(folder):
        _settle(folder)
        try:
            (new := new_draft(folder) / "new").mkdir(parents=True)
            write(new)
            sizes = {path.relative_to(new).as_posix(): path.stat().st_size for path in new.rglob("*") if path.is_file()}
            (new / CONTENTS).write_text(json.dumps(sizes, indent=2, sort_keys=True) + "\n")
            flush(*new.rglob("*"), new)
            earlier = list(read_contents(folder / CONTENTS)) if (folder / CONTENTS).exists() else []
            if taken := [name for name in sizes if name not in earlier and os.path.lexists(folder / name)]:
                raise ValueError(f"Saving would overwrite your own {some_of(taken)} in {folder}. Nothing was replaced.")
            if CONFIG in earlier and (folder / CONFIG).exists():
                _switch(folder, new.parent, [CONTENTS, *{*earlier, *sizes}])
            else:
                _move_in(folder, new, earlier, list(sizes))
        finally:
            _settle(folder)


def _move_in(folder: Path, new: Path, unfinished: list[str], names: list[str]) -> None:
    """There is no model to keep whole, and none until its config is there."""
    for name in unfinished:
        (folder / name).unlink(missing_ok=True)
    for name in (CONTENTS, *sorted(names, key=CONFIG.__eq__)):
        (folder / name).parent.mkdir(exist_ok=True)
        os.replace(new / name, folder / name)
        flush((folder / name).parent)


def _switch(folder: Path, draft: Path, names: list[str]) -> None:
    """Each name becomes a link to its own file, by way of one more link. Replacing that one switches them all."""
    try:
        link_to(draft / "current", "old", draft)
        for name in filter(lambda name: (folder / name).exists(), names):
            (draft / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            os.link((folder / name).resolve(), draft / "old" / name)
    except OSError as error:
        if error.errno not in NO_LINKS:
            raise
        raise ValueError(
            f"{folder} is on a drive without links, where its model cannot be replaced in one step. "
            "Save to a new folder."
        ) from error
    flush(*filter(Path.is_dir, (draft / "old").rglob("*")), draft / "old", draft)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        link_to(folder / name, os.path.relpath(draft / "current" / name, (folder / name).parent), draft)
    link_to(draft / "current", "new", draft)


def _settle(folder: Path) -> None:
    """Put in place of each link the file that it leads to, and remove the drafts."""
    drafts = [path for path in folder.iterdir() if DRAFT_NAME.fullmatch(path.name) and not path.is_symlink()]
    for path in [*folder.glob("*"), *folder.glob("[!.]*/*")] if drafts else []:
        if is_draft_link(path):
            os.replace(path.resolve(), path) if path.exists() else path.unlink()
            flush(path.parent)
    for draft in drafts:
        shutil.rmtree(draft)
