"""The routes."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from qjax.llm import LLM
from qjax.server.apis import completions, messages, responses, tokens
from qjax.server.apis.adapters import AdapterLoader
from qjax.server.browsers import BrowserGuard, Sites
from qjax.server.clients import Clients
from qjax.server.errors import ApiError
from qjax.server.limits import Limits
from qjax.server.models import Models
from qjax.server.planning import Planner
from qjax.server.records import Recorder, refuse
from qjax.server.service import Endpoint, Read, Service

_ANY_CLIENT, _NO_SITE = Clients(), Sites()
_APIS: dict[str, Read] = {
    "/v1/completions": completions.read_text,
    "/v1/chat/completions": completions.read_chat,
    "/v1/responses": responses.read,
    "/v1/messages": messages.read,
}
_TOKEN_QUERIES = {
    "/v1/messages/count_tokens": tokens.count_tokens,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}


def create_app(
    llm: LLM,
    model_name: str,
    limits: Limits,
    *,
    clients: Clients = _ANY_CLIENT,
    sites: Sites = _NO_SITE,
    chat_template: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    lora_folder: Path | None = None,
) -> FastAPI:
    """Clients may load adapters only if there is a `lora_folder`."""
    planner = Planner(llm, chat_template, chat_template_kwargs or {}, limits.max_answer_entries)
    service = Service(llm.engine, planner, Models(llm, model_name), limits, clients)
    app = FastAPI(lifespan=service.lifespan, openapi_url=None)
    app.state.give_up = service.give_up
    app.add_middleware(BrowserGuard, sites, clients)
    app.add_middleware(Recorder)
    app.add_api_route("/health", service.health)
    app.add_api_route("/metrics", service.report_metrics)
    app.add_api_route("/version", service.version)
    app.add_api_route("/v1/models", service.list_models)
    app.add_api_route("/v1/models/{name:path}", service.describe_model)
    handlers = {path: functools.partial(service.complete, read) for path, read in _APIS.items()}
    for path, answer in _TOKEN_QUERIES.items():
        handlers[path] = functools.partial(service.query, functools.partial(answer, planner), "")
    if lora_folder is not None:
        loader = AdapterLoader(llm, model_name, lora_folder)
        handlers["/v1/load_lora_adapter"] = functools.partial(service.query, loader.load, "adapter")
        handlers["/v1/unload_lora_adapter"] = functools.partial(service.query, loader.unload, "adapter")
    for path, handle in handlers.items():
        app.add_route(path, Endpoint(service, handle), ["POST"])  # type: ignore[arg-type]
    for kind in (ApiError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path}"
        error = ApiError(error.status_code, message, headers=error.headers)
    return refuse(request.scope, error)
