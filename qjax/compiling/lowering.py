"""Lowers a recipe in a process of its own.

Lowering kernels is seconds of Python. In a thread it would hold up the engine, the user's own code and the lowering of
every other program.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from qjax.compiling.recipe import Recipe


def export_apart(recipe: Recipe, on_start: Callable[[subprocess.Popen[bytes]], object]) -> bytes:
    """`recipe.export()`. The process opens no accelerator, and a terminal's Ctrl-C does not reach it."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with tempfile.TemporaryDirectory(prefix="qjax-") as folder:
        path = Path(folder) / "program"
        path.write_bytes(pickle.dumps(recipe.portable()))
        command, pipe = [sys.executable, "-P", "-m", __name__, str(path)], subprocess.PIPE
        with subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        ) as process:
            on_start(process)
            printed, _ = process.communicate()
        if process.returncode:
            raise RuntimeError(f"Lowering ended with status {process.returncode}:\n{printed.decode(errors='replace')}")
        return path.read_bytes()


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(pickle.loads(file.read_bytes()).export())
    os._exit(0)  # tearing JAX down takes another second
