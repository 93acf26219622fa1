"""A request's way from its first byte to its last. Limits, cancelling and metrics are here, whatever its API."""

import asyncio
import contextlib
import dataclasses
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from qjax.llm import LLM
from qjax.server import bodies
from qjax.server.clients import Client, Clients
from qjax.server.errors import ApiError, json_response, too_busy
from qjax.server.generation import Generation
from qjax.server.lanes import Lanes
from qjax.server.limits import Limits
from qjax.server.metrics import Metrics
from qjax.server.parameters import Parameters
from qjax.server.planning import Plan, Planner
from qjax.server.worker import Worker

_DISCONNECTED = 499


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """One API's way to ask for completions, as a plain ASGI app.

    Attributes:
        read: Translates a body.
        write: Sends the answer under the model's name, and returns the status to count. It raises only before sending.
    """

    service: "Service"
    read: Callable[[dict[str, Any]], Parameters]
    write: Callable[[Generation, str, Send], Awaitable[int]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = 500
        try:
            status = await self.service.complete(self, Request(scope, receive), send)
        except ClientDisconnect:
            status = _DISCONNECTED
        except ApiError as error:
            status = error.status
            await error.response()(scope, receive, send)
        finally:
            self.service.metrics.requests.labels(status).inc()


class Service:
    def __init__(self, llm: LLM, model_name: str, limits: Limits, clients: Clients, chat_template: str | None) -> None:
        self.metrics = Metrics(llm.engine)
        self._engine = llm.engine
        self._model_name = model_name
        self._limits = limits
        self._clients = clients
        self._bodies = bodies.Bodies(limits.max_body_bytes, limits.stall_timeout)
        self._lanes = Lanes()
        self._planner = Planner(llm, chat_template, limits.max_answer_entries)
        self._created = int(time.time())
        self._num_sequences = 0

    @contextlib.asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        self._worker = Worker(self._engine, asyncio.get_running_loop())
        try:
            yield
        finally:
            self._worker.stop()
            self._lanes.close()

    async def health(self) -> Response:
        if not self._worker.is_alive:
            raise ApiError(503, "The engine has stopped.")
        return json_response({"status": "ok"})

    async def report_metrics(self, request: Request) -> Response:
        text = self.metrics.render(with_prompts=self._clients.is_welcome(request))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def list_models(self, request: Request) -> Response:
        self._clients.admit(request)
        return json_response({"object": "list", "data": [self._model(self._model_name)]})

    async def describe_model(self, request: Request, name: str) -> Response:
        self._clients.admit(request)
        return json_response(self._model(name))

    async def complete(self, endpoint: Endpoint, request: Request, send: Send) -> int:
        arrival, client = time.perf_counter(), self._clients.admit(request)
        async with self._bodies.receive(request) as data:
            return await _while_connected(self._answer(endpoint, client, data, arrival, send), request.receive)

    async def _answer(self, endpoint: Endpoint, client: Client, data: bytearray, arrival: float, send: Send) -> int:
        # Each of these parses the body anew. Parsed, it can take 25 times the memory, so only its bytes wait.
        def survey() -> tuple[int, bool]:
            with self._parsed(data) as body:
                parameters = endpoint.read(body)
                return len(parameters.prompts) * parameters.n, parameters.has_schema

        def prepare() -> Plan:
            with self._parsed(data) as body:
                return self._planner.plan(endpoint.read(body), self._clients.prefix_scope(client, body))

        sender = client.credential if self._clients.api_keys else None, client.address  # what it cannot make up
        count, has_schema = await self._lanes.run(survey, sender, len(data))
        with self._room_for(count):
            plan = await self._lanes.run(prepare, sender, len(data), has_schema=has_schema)
            with contextlib.closing(Generation(plan, self._worker, self.metrics, arrival)) as generation:
                return await endpoint.write(generation, self._model_name, send)

    @contextlib.contextmanager
    def _parsed(self, data: bytearray) -> Iterator[dict[str, Any]]:
        """The body. What the library refuses within the block becomes a 400."""
        body = bodies.parse(data)
        try:
            if body.get("model") is not None:
                self._model(body["model"])
            yield body
        except RecursionError:
            raise ApiError(400, "The body is nested too deeply.") from None
        except ValueError as error:
            message = str(error)
            # The library's messages start with the name of what is wrong.
            subject = re.split(r"\W", message.removeprefix("The "), maxsplit=1)[0].lower()
            code = "context_length_exceeded" if "but max_model_len=" in message else None
            raise ApiError(400, message, param=subject if subject in body else None, code=code) from None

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

    @contextlib.contextmanager
    def _room_for(self, count: int) -> Iterator[None]:
        room = self._engine.capacity.max_num_seqs + self._limits.max_queue_length
        if count > room:
            raise ApiError(400, f"This request asks for {count} completions, and the server holds {room}.", param="n")
        if self._num_sequences + count > room:
            raise too_busy(f"The queue is full: the server holds {room} completions.")
        self._num_sequences += count
        try:
            yield
        finally:
            self._num_sequences -= count


async def _while_connected(work: Coroutine[Any, Any, int], receive: Receive) -> int:
    """Cancels `work` if the client leaves, which is all that there is to hear once its body has come."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(receive())
    leaving.add_done_callback(lambda _: working.cancel())
    try:
        return await working
    except asyncio.CancelledError:
        if leaving.done():
            raise ClientDisconnect from None
        raise
    finally:
        leaving.cancel()
