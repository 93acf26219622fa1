"""What is known of each request as it goes, and the line that it leaves in the log. No line has a user's text."""

import logging
import re
import threading
import time
import traceback
import uuid

from fastapi import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from qjax.server import limits
from qjax.server.errors import ApiError, json_response

_logger = logging.getLogger(__name__)

_POLLED = ("/health", "/metrics")
_ID_HEADERS = (b"x-request-id", b"request-id")  # OpenAI's and Anthropic's
# A message shows what it was given only after one of these: a colon, ", got", a bracket or an opening quote.
_GIVEN = re.compile(r""":|, got |\(|"|(?<!\w)'""")


class Record:
    def __init__(self) -> None:
        self.id = uuid.uuid4().hex
        self.arrival = time.perf_counter()
        self.first_token: float | None = None
        self.counts: dict[str, int] = {}
        self.error: ApiError | None = None

    def describe(self) -> str:
        parts = [f"{name}={count}" for name, count in self.counts.items()]
        parts += [] if self.first_token is None else [f"first_token={self.first_token - self.arrival:.3f}s"]
        parts += [f"total={time.perf_counter() - self.arrival:.3f}s"]
        if (error := self.error) is not None:
            reason, *rest = _GIVEN.split(str(error), maxsplit=1)
            details = {"code": error.code, "param": error.param, "error": reason.strip() + " ..." * bool(rest)}
            parts += [f"{name}={_quoted(text)}" for name, text in details.items() if text]
        return " ".join(parts)


def record_of(scope: Scope) -> Record:
    record: Record = scope["qjax.record"]
    return record


def refuse(scope: Scope, error: ApiError) -> Response:
    record_of(scope).error = error
    body = error.for_anthropic() if scope["path"].startswith("/v1/messages") else error.for_openai()
    return json_response(body, error.status, error.headers)


class Recorder:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        record = scope["qjax.record"] = Record()
        name, status = f"req_{record.id}", None

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *((key, name.encode()) for key in _ID_HEADERS)]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            stack = "".join(traceback.format_tb(error.__traceback__))  # without its message, which may quote the body
            _logger.error("%s failed. Traceback:\n%s%s", name, stack, type(error).__name__)
            response = refuse(scope, ApiError(500, "The server failed. Its log says why."))
            if status is None:
                await response(scope, receive, send_with_id)
        finally:
            if record.error or scope["path"] not in _POLLED:
                route = _quoted(f"{scope['method']} {scope['path']}")
                _logger.info(
                    "%s %s %s %s", name, route, record.error.status if record.error else status, record.describe()
                )


class Ignored:
    """Called, from any thread, with the name of something that a request holds and the server passes over."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, name: str) -> None:
        name = _quoted(name, limits.MAX_NAME_LENGTH)
        with self._lock:
            if name not in self._names and len(self._names) < limits.MAX_LOGGED_NAMES:
                self._names.add(name)
                is_last = len(self._names) == limits.MAX_LOGGED_NAMES
                _logger.warning("Ignoring %s in requests.%s", name, " No more names will be logged." * is_last)


def _quoted(text: str, length: int = 200) -> str:
    return ascii(text[:length])
