"""A request's way from its first byte to its last. Limits, cancelling and metrics are here, whatever its API."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

import qjax
from qjax.engine.engine import Engine
from qjax.server import bodies
from qjax.server.clients import Client, Clients
from qjax.server.errors import TOO_LONG, ApiError, json_response, too_busy
from qjax.server.fields import Ignore
from qjax.server.generation import Generation, Write
from qjax.server.lanes import Lanes
from qjax.server.limits import Limits
from qjax.server.metrics import Metrics
from qjax.server.models import Model, Models
from qjax.server.parameters import Parameters
from qjax.server.planning import Plan, Planner
from qjax.server.records import Ignored, Record, record_of, refuse
from qjax.server.worker import Worker
from qjax.server.writing import JSON_HEADERS, TEXT_HEADERS, Output, to_json

# How an API asks for completions, and how a route that generates nothing answers. Threads run both.
Read = Callable[[Mapping[str, Any], Ignore], tuple[Parameters, Write]]
Query = Callable[[Mapping[str, Any], Ignore], dict[str, Any] | str]
Handle = Callable[[Client, bytearray, Record, Send], Coroutine[Any, Any, None]]


class Endpoint:
    """A route that takes a body, as a plain ASGI app."""

    def __init__(self, service: "Service", handle: Handle) -> None:
        self._service = service
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request, record = self._service, Request(scope, receive), record_of(scope)
        try:
            client = service.clients.admit(request)
            async with service.bodies.receive(request) as data:
                await _while_connected(self._handle(client, data, record, send), receive)
        except ClientDisconnect:
            record.error = ApiError(499, "The connection closed before the answer ended.")
        except ApiError as error:
            await refuse(scope, error)(scope, receive, send)
        except Exception:
            service.metrics.requests.labels(500).inc()
            raise
        service.metrics.requests.labels(record.error.status if record.error else 200).inc()


class Service:
    def __init__(self, engine: Engine, planner: Planner, models: Models, limits: Limits, clients: Clients) -> None:
        self.metrics = Metrics(engine)
        self.clients = clients
        self.bodies = bodies.Bodies(limits.max_body_bytes, limits.stall_timeout)
        self._engine = engine
        self._planner = planner
        self._models = models
        self._limits = limits
        self._lanes = Lanes()
        self._ignore = Ignored()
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
        text = self.metrics.render(with_prompts=self.clients.is_welcome(request))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def version(self, request: Request) -> Response:
        self.clients.admit(request)
        return json_response({"version": qjax.__version__})

    async def list_models(self, request: Request) -> Response:
        self.clients.admit(request)
        return json_response({"object": "list", "data": list(map(self._models.describe, self._models.all()))})

    async def describe_model(self, request: Request, name: str) -> Response:
        self.clients.admit(request)
        return json_response(self._models.describe(self._models.resolve(name)))

    async def complete(self, read: Read, client: Client, data: bytearray, record: Record, send: Send) -> None:
        # Each of these parses the body anew. Parsed, it can take 25 times the memory, so only its bytes wait.
        def survey() -> tuple[int, bool]:
            with self._parsed(data) as (body, _):
                parameters = read(body, self._ignore)[0]
                return len(parameters.prompts) * parameters.n, parameters.has_schema

        def prepare() -> tuple[Plan, Write]:
            with self._parsed(data) as (body, model):
                parameters, write = read(body, self._ignore)
                return self._planner.plan(model, parameters, self.clients.prefix_scope(client, body)), write

        count, has_schema = await self._lanes.run(survey, client.sender, len(data))
        with self._room_for(count):
            plan, write = await self._lanes.run(prepare, client.sender, len(data), "schema" if has_schema else "")
            with contextlib.closing(Generation(plan, self._worker, self.metrics, record)) as generation:
                await write(generation, send)

    async def query(self, answer: Query, lane: str, client: Client, data: bytearray, _: Record, send: Send) -> None:
        def work() -> tuple[Mapping[bytes, bytes], str]:
            with self._parsed(data) as (body, _):
                found = answer(body, self._ignore)
                return (TEXT_HEADERS, found) if isinstance(found, str) else (JSON_HEADERS, to_json(found))

        headers, text = await self._lanes.run(work, client.sender, len(data), lane)
        await Output(send, headers).write([text], is_last=True)

    def give_up(self) -> None:
        self._worker.give_up()

    @contextlib.contextmanager
    def _parsed(self, data: bytearray) -> Iterator[tuple[dict[str, Any], Model]]:
        """The body, and the model that it names. What the library refuses within the block becomes a 400."""
        body = bodies.parse(data)
        try:
            yield body, self._models.resolve(body.get("model"))
        except RecursionError:
            raise ApiError(400, "The body is nested too deeply.") from None
        except ValueError as error:
            message = str(error)
            # The library's messages start with the name of what is wrong.
            subject = re.split(r"\W", message.removeprefix("The "), maxsplit=1)[0].lower()
            code = TOO_LONG if "but max_model_len=" in message else None
            raise ApiError(400, message, param=subject if subject in body else None, code=code) from None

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


async def _while_connected(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Cancels `work` if the client leaves, which is all that there is to hear once its body has come."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(receive())
    leaving.add_done_callback(lambda _: working.cancel())
    try:
        await working
    except asyncio.CancelledError:
        if leaving.done():
            raise ClientDisconnect from None
        raise
    finally:
        leaving.cancel()
