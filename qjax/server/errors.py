"""Errors in OpenAI's shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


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
        self.status, self.headers = status, headers
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def too_busy(reason: str) -> ApiError:
    return ApiError(429, f"{reason} Try again soon.", code="queue_full", headers={"Retry-After": "1"})


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    # All ASCII, since a message may quote a lone surrogate, which UTF-8 cannot hold.
    return Response(json.dumps(body, separators=(",", ":")), status, headers, media_type="application/json")
