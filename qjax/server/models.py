"""The names that a request's `model` may have."""

import time
from typing import Any

from qjax.server.errors import ApiError


class Models:
    def __init__(self, name: str, max_model_len: int) -> None:
        self.names = [name]
        self._facts = {
            "object": "model",
            "created": int(time.time()),
            "owned_by": "qjax",
            "max_model_len": max_model_len,
        }

    def resolve(self, name: Any) -> str:
        """Every route asks here. None is the model itself."""
        if name is not None and name not in self.names:
            message = f"There is no model {name!r:.200} here. This server has {', '.join(map(repr, self.names))}."
            raise ApiError(404, message, param="model", code="model_not_found")
        return name or self.names[0]

    def describe(self, name: str) -> dict[str, Any]:
        return {"id": self.resolve(name), **self._facts}
