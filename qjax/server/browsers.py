"""Keeps web pages from using the server through a visitor's browser.

A browser sends `Origin` with every POST, and with every GET whose answer another site could read. That leaves DNS
rebinding, in which a page points its own name at this machine, and is then no other site. Its `Host` gives it away.
"""

import dataclasses
import ipaddress
import re
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from qjax.server.clients import FORWARDING_HEADERS, Clients
from qjax.server.errors import ApiError
from qjax.server.records import refuse

# Nobody can register a name that has no dot, or one of these endings.
_PRIVATE_NAME = re.compile(r"[^.]*|.*\.(local|localdomain|internal|lan|home\.arpa)")
_PROXY_HEADERS = (*FORWARDING_HEADERS, "x-forwarded-host", "x-forwarded-proto", "via")
_EXPOSED_HEADERS = ("Retry-After", "X-Request-Id", "Request-Id")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sites:
    """`origins` may use the server from a page, and `hosts` are names of the server itself. "*" is all of either.

    Attributes:
        is_exposed: Whether other machines can connect, who may know this one by any name.
    """

    origins: Sequence[str] = ()
    hosts: Sequence[str] = ()
    is_exposed: bool = False


def read_origin(text: str) -> str:
    """As a browser writes it: in lower case, with neither a slash at the end nor its scheme's usual port."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().removesuffix("/"))
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
        raise ValueError(f"--allowed-origins takes * or origins such as https://example.com:3000, not {text!r}.")
    return origin


def read_host(text: str) -> str:
    if not re.fullmatch(r"\*|[\w.:\[\]-]+", text, re.ASCII):
        raise ValueError(f"--allowed-hosts takes * or names such as llm.example.com, not {text!r}.")
    return _name(text)


class BrowserGuard:
    def __init__(self, app: ASGIApp, sites: Sites, clients: Clients) -> None:
        self._app = app
        if sites.origins:
            self._app = CORSMiddleware(
                app, sites.origins, allow_methods=["GET", "POST"], allow_headers=["*"], expose_headers=_EXPOSED_HEADERS
            )
        self._sites = sites
        self._clients = clients
        self._own_names = {"localhost", socket.gethostname().lower(), *sites.hosts}
        self._origin_names = {_name(origin.partition("://")[2]) for origin in sites.origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(HTTPConnection(scope)) if scope["type"] == "http" else None
        await (self._app if refusal is None else refuse(scope, refusal))(scope, receive, send)

    def _refusal(self, request: HTTPConnection) -> ApiError | None:
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        name = _name(host)
        is_own = name in self._own_names or name.endswith(".localhost") or _is_address(name)
        if origin is not None:
            if {origin, "*"} & {*self._sites.origins} or (is_own and origin.partition("://")[2] == host):
                return None
            message = f"Pages from {origin!r:.200} may not use this server. Its --allowed-origins would let them."
            return ApiError(403, message, code="origin_not_allowed")
        is_known = is_own or name in self._origin_names or _PRIVATE_NAME.fullmatch(name)
        if is_known or "*" in self._own_names or self._may_use_any_name(request):
            return None
        message = f"This server is not known as {name!r:.200}. Its --allowed-hosts would add the name."
        return ApiError(403, message, code="host_not_allowed")

    def _may_use_any_name(self, request: HTTPConnection) -> bool:
        """For a request with no `Origin`, which is from no page unless it is a GET."""
        is_browser = request.headers.get("user-agent", "").startswith("Mozilla/")
        may_be_page = is_browser and request.scope["method"] != "POST" and request.scope["path"] != "/health"
        is_remote = self._sites.is_exposed or any(name in request.headers for name in _PROXY_HEADERS)
        return self._clients.key_of(request) is not None or (is_remote and not may_be_page)


def _name(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or host).removesuffix(".")
    except ValueError:
        return host


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
