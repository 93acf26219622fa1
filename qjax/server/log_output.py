"""Writes the server's log from a thread of its own, so that a pipe that nobody reads holds up no request."""

import contextlib
import logging
import os
import queue
import threading
from collections.abc import Iterator

_MAX_WAITING_LINES = 10_000
_STANDARD_ERROR = 2


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()

    def emit(self, record: logging.LogRecord) -> None:
        if self.lines.qsize() < _MAX_WAITING_LINES:
            self.lines.put(self.format(record))

    def write_all(self) -> None:
        # Stuck in `sys.stderr`, it would hold a lock that Python needs in order to exit.
        with contextlib.suppress(OSError):
            for line in iter(self.lines.get, None):
                os.write(_STANDARD_ERROR, f"{line}\n".encode(errors="backslashreplace"))


@contextlib.contextmanager
def to_standard_error(level: int) -> Iterator[None]:
    logger, handler = logging.getLogger("qjax.server"), _Handler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    writer = threading.Thread(target=handler.write_all, name="qjax-log", daemon=True)
    writer.start()
    logger.addHandler(handler)
    logger.setLevel(level)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True
        handler.lines.put(None)
        writer.join(timeout=1)
