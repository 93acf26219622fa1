"""Keeps qjax's compiled programs on disk, and leaves JAX's settings as they were for everything else."""

import contextlib
import hashlib
import json
import os
import stat
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock
import jax
from jax.experimental.compilation_cache import compilation_cache

from qjax.compiling.threads import Threads

# JAX's default for each setting, and qjax's. One that the user has changed is left alone.
_SETTINGS = {
    # Loading a model takes many programs that each compile in under a second.
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.0),
    # A limit also makes JAX lock the folder, so that processes can share it.
    "jax_compilation_cache_max_size": (-1, 2 * 2**30),
}

_MOST_PROGRAMS = 256
_CHECKS_AT_ONCE = 8

# JAX's settings belong to the process, so the first thread in changes them and the last one out changes them back.
_lock = threading.Lock()
_users: set[object] = set()
_ours: dict[str, object] = {}
_restore: dict[str, object] = {}


def cache_folder() -> Path | None:
    """`qjax/compiled` in the user's cache folder, or None if it cannot be written, or if others can write to it."""
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        folder = (base if base.is_absolute() else Path.home() / ".cache") / "qjax" / "compiled"
        for own in (folder.parent, folder):
            own.mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder if os.access(folder, os.W_OK | os.X_OK) and _is_private(folder) else None
    except (OSError, RuntimeError):
        return None


def programs_folder() -> Path | None:
    """Where exported programs are kept: inside whichever compile cache is in use, if that is on this machine."""
    with _lock:
        chosen = _restore.get("jax_compilation_cache_dir", jax.config.jax_compilation_cache_dir)
    if not jax.config.jax_enable_compilation_cache or "://" in str(chosen):
        return None
    folder = cache_folder() if chosen is None else Path(str(chosen))
    return None if folder is None else folder / "qjax-programs"


def read_program(folder: Path, key: str) -> bytes | None:
    """None unless the file is the whole of what was written for this key."""
    try:
        contents = (folder / key).read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(folder / key)
    return contents[32:] if contents[:32] == _seal(key, contents[32:]) else None


def write_program(folder: Path, key: str, program: bytes) -> None:
    """If there is room. The least recently used give way."""
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(_seal(key, program) + program)
        os.replace(file.name, folder / key)
        for path in sorted(folder.iterdir(), key=os.path.getmtime)[:-_MOST_PROGRAMS]:
            path.unlink()


def _seal(key: str, program: bytes) -> bytes:
    return hashlib.sha256(key.encode() + program).digest()


def _is_private(folder: Path) -> bool:
    """Whoever can write a program, or put another folder in this one's place, can run code as this user."""
    if not hasattr(os, "geteuid"):
        return True
    real = folder.resolve()
    for path in (real, *real.parents):
        status = path.stat()
        writers = stat.S_IWGRP | stat.S_IWOTH if path == real else 0 if status.st_mode & stat.S_ISVTX else stat.S_IWOTH
        if status.st_mode & writers or status.st_uid not in (0, os.geteuid()):
            warnings.warn(
                f"qjax keeps no compiled programs, because other users can write to {path}. Delete {folder} if it is "
                "that folder, or set XDG_CACHE_HOME to one that is yours alone.",
                stacklevel=1,
            )
            return False
    return True


def _drop_broken_entries(folder: Path) -> None:
    """JAX never replaces an entry that was cut short, and stops writing if one lacks its time of use."""
    from jax._src.compilation_cache import decompress_executable  # JAX has no public way to check an entry

    def if_whole(entry: Path) -> list[int] | None:
        status, used = entry.stat(), entry.with_name(entry.name.removesuffix("cache") + "atime")
        try:
            used.stat()
            if checked.get(entry.name) != [status.st_size, status.st_mtime_ns]:
                decompress_executable(entry.read_bytes())[0]
        except Exception:  # each compressor has its own
            entry.unlink()
            return None
        return [status.st_size, status.st_mtime_ns]

    record = folder / "checked.json"
    lock = filelock.FileLock(folder / ".lockfile", timeout=10)  # JAX's own
    with contextlib.suppress(OSError, NotImplementedError), lock:  # Some network drives have no locks.
        try:
            checked = dict(json.loads(record.read_bytes()))
        except (OSError, ValueError, TypeError):
            checked = {}
        entries = list(folder.glob("*-cache"))
        new = [entry for entry in entries if entry.name not in checked]
        threads = Threads(min(len(new), _CHECKS_AT_ONCE), "qjax-check")  # A large model's take seconds in turn.
        found = dict(zip(new, threads.map(if_whole, new), strict=True))
        whole = {entry.name: own for entry in entries if (own := found[entry] if entry in found else if_whole(entry))}
        if whole != checked:
            record.write_text(json.dumps(whole))


@contextlib.contextmanager
def persistent_compiles() -> Iterator[None]:
    """Programs that compile in here use `cache_folder()`, unless the user has a cache or has turned it off."""
    user = object()
    try:
        with _lock:
            _users.add(user)
            if len(_users) == 1:
                _turn_on()
        yield
    finally:
        with _lock:
            _users.discard(user)
            if not _users and _restore:
                # The user may have changed one while a program compiled in the background.
                _apply({name: old for name, old in _restore.items() if jax.config.values[name] == _ours[name]})
                _restore.clear()


def _turn_on() -> None:
    current = jax.config.values
    if not current["jax_enable_compilation_cache"] or current["jax_compilation_cache_dir"] is not None:
        return
    if (folder := cache_folder()) is None:
        return
    _drop_broken_entries(folder)
    settings: dict[str, object] = {name: ours for name, (usual, ours) in _SETTINGS.items() if current[name] == usual}
    settings["jax_compilation_cache_dir"] = str(folder)
    _ours.update(settings)
    _restore.update({name: current[name] for name in settings})
    _apply(settings)


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads the settings only once.
