"""Keeps qjax's compiled programs on disk, and leaves JAX's settings as they were for everything else."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

# JAX's default for each setting, and qjax's. One that the user has changed is left alone.
_SETTINGS = {
    # Loading a model takes many programs that each compile in under a second.
    "jax_persistent_cache_min_compile_time_secs": (1.0, 0.0),
    # A limit also makes JAX lock the folder, so that processes can share it.
    "jax_compilation_cache_max_size": (-1, 2 * 2**30),
}

# JAX's settings belong to the process, so the first thread in changes them and the last one out changes them back.
_lock = threading.Lock()
_users: set[object] = set()
_restore: dict[str, object] = {}


def cache_folder() -> Path | None:
    """`qjax/compiled` in the user's cache folder, or None if nothing can be written there."""
    try:
        base = Path(os.environ.get("XDG_CACHE_HOME", ""))
        folder = (base if base.is_absolute() else Path.home() / ".cache") / "qjax" / "compiled"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Whoever can write a program can run it as this user.
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK | os.X_OK) else None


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
                _apply(_restore)
                _restore.clear()


def _turn_on() -> None:
    current = jax.config.values
    if not current["jax_enable_compilation_cache"] or current["jax_compilation_cache_dir"] is not None:
        return
    if (folder := cache_folder()) is None:
        return
    settings: dict[str, object] = {name: ours for name, (usual, ours) in _SETTINGS.items() if current[name] == usual}
    settings["jax_compilation_cache_dir"] = str(folder)
    _restore.update({name: current[name] for name in settings})
    _apply(settings)


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # JAX reads the settings only once.
