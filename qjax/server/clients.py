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
    """`key` is the right one among its `credentials`."""

    key: str | None
    address: str | None
    credentials: list[str]
    forwarded_for: list[str]

    @property
    def sender(self) -> tuple[str | None, str | None]:
        """What it cannot make up."""
        return self.key, self.address


@dataclasses.dataclass(frozen=True, kw_only=True)
class Clients:
    """`share_prefixes` is for clients that trust each other. Only a `cache_salt` then keeps prefixes apart."""

    api_keys: Sequence[str] = ()
    share_prefixes: bool = False

    def key_of(self, request: HTTPConnection) -> str | None:
        given = [each.encode("latin-1") for each in _credentials(request)]
        right = [key for key in self.api_keys for each in given if hmac.compare_digest(each, f"bearer {key}".encode())]
        return right[0] if right else None

    def is_welcome(self, request: HTTPConnection) -> bool:
        return not self.api_keys or self.key_of(request) is not None

    def admit(self, request: HTTPConnection) -> Client:
        if not self.is_welcome(request):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return Client(
            key=self.key_of(request),
            address=request.client.host if request.client else None,
            credentials=_credentials(request),
            forwarded_for=[", ".join(request.headers.getlist(name)) for name in FORWARDING_HEADERS],
        )

    def prefix_scope(self, client: Client, body: Mapping[str, Any]) -> bytes:
        """A digest, since the cache keeps it for as long as it keeps the prefix."""
        user_id = metadata.get("user_id") if isinstance(metadata := body.get("metadata"), Mapping) else None
        scope = body.get("cache_salt") if self.share_prefixes else [client, user_id, *map(body.get, SCOPE_FIELDS)]
        return hashlib.sha256(json.dumps(scope).encode()).digest()


def _credentials(request: HTTPConnection) -> list[str]:
    """In one form, whichever header brought them."""
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    given = {f"{scheme.lower()} {secret}", f"bearer {request.headers.get('x-api-key', '')}"}
    return sorted(given - {" ", "bearer "})
