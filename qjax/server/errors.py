"""Errors, in OpenAI's shape and in Anthropic's."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
TOO_LONG = "context_length_exceeded"


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        # It has no codes. Its clients shorten a conversation when they see these words.
        message = f"prompt is too long: {self}" if self.code == TOO_LONG else str(self)
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        # Its tool runner asks for a thread unbidden, and goes on without one only after this code.
        details = {"details": {"error_code": "thread_unsupported_request"}} if self.param == "thread" else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}


def too_busy(reason: str) -> ApiError:
    return ApiError(429, f"{reason} Try again soon.", code="queue_full", headers={"Retry-After": "1"})


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # All ASCII, since a message may quote a lone surrogate, which UTF-8 cannot hold.
    return Response(json.dumps(body, separators=(",", ":")), status, headers, media_type="application/json")
