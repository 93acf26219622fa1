"""Progress on standard error. `show=None` means only when someone is watching: in a terminal or a notebook."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from tqdm import tqdm  # Unlike rich's bars, it needs no widgets in a notebook.

_SAVE_CURSOR, _RESTORE_CURSOR, _ERASE_BELOW = "\x1b7", "\x1b8", "\x1b[J"
_this_thread = threading.local()


def _is_watched() -> bool:
    console = Console(stderr=True)
    return console.is_terminal or console.is_jupyter


def _is_shown(show: bool | None) -> bool:
    return _is_watched() if show is None else show


@contextlib.contextmanager
def progress_bar(description: str, total: int, show: bool | None) -> Iterator[Callable[..., None]]:
    """Yields a function that moves the bar on by one. It ignores its arguments, so that it can be any callback."""
    if not _is_shown(show):
        yield lambda *_: None
        return
    layout = "{desc} {bar} {n}/{total} [{elapsed}<{remaining}{postfix}]"
    outer = getattr(_this_thread, "bar", None)
    with tqdm(desc=description, total=total, leave=not _is_watched(), bar_format=layout, miniters=1) as bar:

        def advance(*_: object) -> None:
            bar.update()

        try:
            _this_thread.bar = bar
            yield advance
        finally:
            _this_thread.bar = outer


@contextlib.contextmanager
def notice(text: str, show: bool | None) -> Iterator[None]:
    """Says what a pause is for: beside this thread's bar if it has one."""
    if not _is_shown(show):
        yield
    elif (bar := getattr(_this_thread, "bar", None)) is not None:
        bar.set_postfix_str(text)
        yield
        bar.set_postfix_str("")
    elif sys.stderr.isatty():
        # Streamed text may be on this line. Without wrapping, the screen cannot scroll away from the saved place.
        print(f"{_SAVE_CURSOR}\x1b[?7l [{text}]\x1b[?7h", end="", file=sys.stderr, flush=True)
        try:
            yield
        finally:
            print(_RESTORE_CURSOR + _ERASE_BELOW, end="", file=sys.stderr, flush=True)
    else:
        start = time.perf_counter()
        print(f"[{text}", end="", file=sys.stderr, flush=True)
        try:
            yield
        finally:
            print(f": {time.perf_counter() - start:.1f} s]", file=sys.stderr, flush=True)
