"""Starts `qjax serve` on loopback for a benchmark."""

import contextlib
import os
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

TINY = Path(__file__).resolve().parent.parent / "tests" / "data" / "zoo" / "ct-w4a16-group128"


@contextlib.contextmanager
def server(source: object, *flags: object) -> Iterator[tuple[subprocess.Popen[str], int]]:
    """The process and its port."""
    command = [sys.executable, "-m", "qjax", "serve", source, "--port", 0, "--no-progress", *flags]
    command += ["--dtype", "float32", "--generation-config", "none", "--no-log-requests"]
    environment = {name: value for name, value in os.environ.items() if name != "QJAX_API_KEY"}
    with subprocess.Popen(map(str, command), stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            for line in process.stderr:
                if found := re.match(r"Serving on .*:(\d+)", line):
                    threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
                    yield process, int(found[1])
                    return
                sys.stderr.write(line)
            sys.exit("The server did not start.")
        finally:
            process.terminate()
            process.wait()
