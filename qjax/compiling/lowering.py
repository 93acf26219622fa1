"""Lowers a recipe in a process of its own.

Lowering kernels is seconds of Python. In a thread it would hold up the engine, the user's own code and the lowering of
every other program.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from qjax.compiling.recipe import Recipe

_CHOICES_OF_DEVICE = ("JAX_PLATFORM_NAME", "JAX_DEFAULT_DEVICE")


def export_apart(recipe: Recipe, on_start: Callable[[subprocess.Popen[bytes]], object]) -> bytes | None:
    """`recipe.export()`. The process opens no accelerator, and a terminal's Ctrl-C does not reach it.

    None if it gave nothing. There may be no folder to write to, or `sys.executable` may only embed Python.
    """
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(prefix="qjax-") as folder:
        environment = {name: value for name, value in os.environ.items() if name not in _CHOICES_OF_DEVICE}
        environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        source, result = Path(folder) / "recipe", Path(folder) / "program"
        source.write_bytes(pickle.dumps(recipe.portable()))
        command = [sys.executable or "", "-P", "-Wignore", "-m", __name__, str(source), str(result)]
        nothing = subprocess.DEVNULL
        with subprocess.Popen(
            command, env=environment, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True
        ) as process:
            on_start(process)
        return None if process.returncode else result.read_bytes()
    return None


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.loads(Path(sys.argv[1]).read_bytes()).export())
    os._exit(0)  # tearing JAX down takes another second
