"""Who a request is from: whether its key is right, and whose cached prefixes it may reuse."""

import dataclasses
import hashlib
import hmac
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from starlette.requests import HTTPConnection

from qjax.server.errors import ApiError

# What proxies say of their clients. Anyone can write these, so they may tell clients apart, but never make two one.
FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
SCOPE_FIELDS = ("cache_salt", "user", "safety_identifier", "prompt_cache_key")


class Client(NamedTuple):
    credential: str
    address: str | None
    forwarded_for: tuple[str, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clients:
    """`share_prefixes` is for clients that trust each other. Only a `cache_salt` then keeps prefixes apart."""

    api_keys: Sequence[str] = ()
    share_prefixes: bool = False

    def has_key(self, request: HTTPConnection) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = [hmac.compare_digest(given.encode("latin-1"), key.encode()) for key in self.api_keys]
        return scheme.lower() == "bearer" and any(matches)

    def is_welcome(self, request: HTTPConnection) -> bool:
        return not self.api_keys or self.has_key(request)

    def admit(self, request: HTTPConnection) -> Client:
        if not self.is_welcome(request):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return Client(
            credential=request.headers.get("authorization", ""),
            address=request.client.host if request.client else None,
            forwarded_for=tuple(", ".join(request.headers.getlist(name)) for name in FORWARDING_HEADERS),
        )

    def prefix_scope(self, client: Client, body: Mapping[str, Any]) -> bytes:
        """A digest, since the cache keeps it for as long as it keeps the prefix."""
        scope = body.get("cache_salt") if self.share_prefixes else [client, *map(body.get, SCOPE_FIELDS)]
        return hashlib.sha256(json.dumps(scope).encode()).digest()
