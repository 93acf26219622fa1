"""The names that a request's `model` may have: the model's own, and its adapters'."""

import time
from typing import Any, NamedTuple

from qjax.llm import LLM
from qjax.server.errors import ApiError


class Model(NamedTuple):
    name: str
    adapter: str | None = None


class Models:
    def __init__(self, llm: LLM, name: str) -> None:
        self.base = Model(name)
        self._llm = llm
        self._created = int(time.time())

    def all(self) -> list[Model]:
        return [self.base, *(Model(name, adapter=name) for name in self._llm.adapters)]

    def resolve(self, name: Any) -> Model:
        """Every route asks here. None is the model itself."""
        models = self.all()
        if found := [model for model in models if name in (None, model.name)]:
            return found[0]
        message = (
            f"There is no model {name!r:.200} here. This server has {', '.join(repr(each.name) for each in models)}."
        )
        raise ApiError(404, message, param="model", code="model_not_found")

    def describe(self, model: Model) -> dict[str, Any]:
        return {
            "id": model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "qjax",
            "parent": model.adapter and self.base.name,
            "max_model_len": self._llm.engine.capacity.max_model_len,
        }
