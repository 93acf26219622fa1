"""The routes."""

import functools

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from qjax.llm import LLM
from qjax.server.answer import send_answer
from qjax.server.browsers import BrowserGuard, Sites
from qjax.server.clients import Clients
from qjax.server.errors import ApiError
from qjax.server.limits import Limits
from qjax.server.parameters import read_parameters
from qjax.server.service import Endpoint, Service

_ANY_CLIENT, _NO_SITE = Clients(), Sites()


def create_app(
    llm: LLM,
    model_name: str,
    limits: Limits,
    *,
    clients: Clients = _ANY_CLIENT,
    sites: Sites = _NO_SITE,
    chat_template: str | None = None,
) -> FastAPI:
    service = Service(llm, model_name, limits, clients, chat_template)
    app = FastAPI(lifespan=service.lifespan, openapi_url=None)
    app.add_middleware(BrowserGuard, sites, clients)
    app.add_api_route("/health", service.health)
    app.add_api_route("/metrics", service.report_metrics)
    app.add_api_route("/v1/models", service.list_models)
    app.add_api_route("/v1/models/{name:path}", service.describe_model)
    for path, is_chat in {"/v1/completions": False, "/v1/chat/completions": True}.items():
        endpoint = Endpoint(service, functools.partial(read_parameters, is_chat=is_chat), send_answer)
        app.add_route(path, endpoint, ["POST"])  # type: ignore[arg-type]
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.url.path}"
        return ApiError(error.status_code, message, headers=error.headers).response()
    return (error if isinstance(error, ApiError) else ApiError(500, "The server failed. Its log says why.")).response()
