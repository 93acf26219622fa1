"""What goes wrong with a checkpoint."""

from collections.abc import Iterable


class CheckpointError(Exception):
    """The checkpoint is missing, damaged or inconsistent."""


class UnsupportedError(CheckpointError):
    """The checkpoint is sound, but qjax cannot run it."""


def first_line(error: BaseException) -> str:
    """A library's complaint, cut to fit inside one of ours."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def some_of(names: Iterable[str], limit: int = 4) -> str:
    """The first few names, and how many more there are."""
    listed = sorted(names)
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")
