"""The routes, and what a request must pass before it reaches the engine."""

import asyncio
import contextlib
import hmac
import json
import re
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from qjax.llm import LLM
from qjax.server.answer import DISCONNECTED, Answer
from qjax.server.errors import ApiError, json_response
from qjax.server.limits import Limits
from qjax.server.metrics import Metrics
from qjax.server.parameters import read_parameters
from qjax.server.planning import Planner
from qjax.server.worker import Worker

_PLANNING_THREADS = 4


def create_app(
    llm: LLM, model_name: str, limits: Limits, *, api_key: str | None = None, chat_template: str | None = None
) -> FastAPI:
    service = _Service(llm, model_name, limits, api_key, chat_template)
    app = FastAPI(lifespan=service.lifespan, openapi_url=None)
    app.add_api_route("/health", service.health)
    app.add_api_route("/metrics", service.report_metrics)
    app.add_api_route("/v1/models", service.list_models)
    app.add_api_route("/v1/models/{name:path}", service.describe_model)
    app.add_route("/v1/completions", _Completions(service, is_chat=False), ["POST"])  # type: ignore[arg-type]
    app.add_route("/v1/chat/completions", _Completions(service, is_chat=True), ["POST"])  # type: ignore[arg-type]
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


class _Service:
    def __init__(
        self, llm: LLM, model_name: str, limits: Limits, api_key: str | None, chat_template: str | None
    ) -> None:
        self.metrics = Metrics(llm.engine)
        self._engine = llm.engine
        self._model_name = model_name
        self._limits = limits
        self._api_key = api_key
        self._planner = Planner(llm, chat_template)
        self._created = int(time.time())
        self._num_sequences = 0

    @contextlib.asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self._worker = Worker(self._engine, asyncio.get_running_loop())
        with ThreadPoolExecutor(_PLANNING_THREADS) as self._planning:
            try:
                yield
            finally:
                self._worker.stop()

    async def health(self) -> Response:
        if not self._worker.is_alive:
            raise ApiError(503, "The engine has stopped.")
        return json_response({"status": "ok"})

    async def report_metrics(self) -> Response:
        return Response(self.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    async def list_models(self, request: Request) -> Response:
        self._authorize(request)
        return json_response({"object": "list", "data": [self._model(self._model_name)]})

    async def describe_model(self, request: Request, name: str) -> Response:
        self._authorize(request)
        return json_response(self._model(name))

    async def complete(self, scope: Scope, receive: Receive, send: Send, is_chat: bool) -> int:
        arrival, request = time.perf_counter(), Request(scope, receive)
        self._authorize(request)
        body = await self._read_body(request)
        if body.get("model") is not None:
            self._model(body["model"])
        with _bad_values_refused(body):
            parameters = read_parameters(body, is_chat=is_chat)
        with self._room_for(len(parameters.prompts) * parameters.n):
            with _bad_values_refused(body):
                plan = await asyncio.wrap_future(self._planning.submit(self._planner.plan, parameters))
            return await Answer(plan, self._worker, self._model_name, self.metrics, arrival).send(scope, receive, send)

    def _authorize(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and hmac.compare_digest(key.encode("latin-1"), self._api_key.encode())):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})

    def _model(self, name: object) -> dict[str, Any]:
        if name != self._model_name:
            message = f"There is no model {name!r:.200} here. This server has {self._model_name!r}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "qjax",
            "max_model_len": self._engine.capacity.max_model_len,
        }

    async def _read_body(self, request: Request) -> dict[str, Any]:
        limit, patience = self._limits.max_body_bytes, self._limits.stall_timeout
        declared, data, chunks = int(request.headers.get("content-length", 0)), bytearray(), request.stream()
        try:
            while max(declared, len(data)) <= limit and (chunk := await asyncio.wait_for(anext(chunks), patience)):
                data += chunk
        except TimeoutError:
            message = f"Nothing more of the body came for {patience:g} seconds."
            raise ApiError(408, message, headers={"Connection": "close"}) from None
        if max(declared, len(data)) > limit:
            raise ApiError(413, f"The body is larger than this server's limit of {limit} bytes.")
        try:
            body = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(body, dict):
            raise ApiError(400, "The body must be a JSON object.")
        return body

    @contextlib.contextmanager
    def _room_for(self, count: int) -> Iterator[None]:
        room = self._engine.capacity.max_num_seqs + self._limits.max_queue_length
        if count > room:
            raise ApiError(400, f"This request asks for {count} completions, and the server holds {room}.", param="n")
        if self._num_sequences + count > room:
            message = f"The queue is full: the server holds {room} completions. Try again soon."
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self._num_sequences += count
        try:
            yield
        finally:
            self._num_sequences -= count


class _Completions:
    """A plain ASGI endpoint, so that one block holds a request's room and pages until its response has ended."""

    def __init__(self, service: _Service, *, is_chat: bool) -> None:
        self._service = service
        self._is_chat = is_chat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = 500
        try:
            status = await self._service.complete(scope, receive, send, self._is_chat)
        except ClientDisconnect:
            status = DISCONNECTED
        except ApiError as error:
            status = error.status
            await error.response()(scope, receive, send)
        finally:
            self._service.metrics.requests.labels(status).inc()


@contextlib.contextmanager
def _bad_values_refused(body: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        message = str(error)
        # The library's messages start with the name of what is wrong.
        subject = re.split(r"\W", message.removeprefix("The "), maxsplit=1)[0].lower()
        code = "context_length_exceeded" if "but max_model_len=" in message else None
        raise ApiError(400, message, param=subject if subject in body else None, code=code) from None


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path}"
        return ApiError(error.status_code, message, headers=error.headers).response()
    return (error if isinstance(error, ApiError) else ApiError(500, "The server failed. Its log says why.")).response()
