"""The adapters that requests may name. They stay on the host, and the runner gives a slot to each that is in use."""

import difflib
import os
import threading
from collections.abc import Callable

from checkpoints_convert import read_adapter
from qjax import checks
from qjax.model import Decoder
from qjax.model.banks import Room
from qjax.model.mesh import outside_any_mesh
from qjax.weights.banks import HostAdapter, held_on_host

# Where no limit is stated, the room starts at this, and doubles as it must.
_FIRST_ROOM = Room(slots=4, rank=16)


def stated_room(max_loras: int | None, max_lora_rank: int | None) -> Room | None:
    """The room to make before there is any adapter."""
    if max_loras is None and max_lora_rank is None:
        return None
    return Room(max_loras or _FIRST_ROOM.slots, max_lora_rank or _FIRST_ROOM.rank)


class Adapters:
    """Any thread may use it. A request keeps the adapter that it found, whatever becomes of the name."""

    def __init__(self, max_loras: int | None = None, max_lora_rank: int | None = None) -> None:
        self.room = stated_room(max_loras, max_lora_rank)
        self._max_loras, self._max_rank = max_loras, max_lora_rank
        self._named: dict[str, HostAdapter] = {}
        self._lock = threading.Lock()

    @property
    def names(self) -> list[str]:
        return list(self._named)

    def find(self, name: object) -> HostAdapter | None:
        if name is None:
            return None
        if not isinstance(name, str):
            raise checks.refusal("adapter", "the name of an adapter, or None", name)
        if (adapter := self._named.get(name)) is None:
            raise self._unknown(name)
        return adapter

    @outside_any_mesh
    def add(
        self,
        name: str,
        source: str | os.PathLike[str],
        revision: str | None,
        model: Decoder,
        make_room: Callable[[Room], None],
    ) -> None:
        if not isinstance(name, str) or not name:
            raise checks.refusal("name", "a non-empty string", name)
        if not isinstance(source, str | os.PathLike):
            raise checks.refusal("source", "a folder or a Hub id", source)
        self._count_with(name)  # before anything is downloaded
        adapter = held_on_host(model, read_adapter(source, revision))
        if self._max_rank is not None and adapter.rank > self._max_rank:
            raise ValueError(
                f"The adapter {name!r} has rank {adapter.rank}, more than max_lora_rank={self._max_rank}. "
                "Load the model with a larger one."
            )
        with self._lock:
            needed = zip(self.room or _FIRST_ROOM, (self._count_with(name), adapter.rank), strict=True)
            room = Room(*(size if need <= size else 1 << (need - 1).bit_length() for size, need in needed))
            if room != self.room:
                make_room(room)
            self.room, self._named[name] = room, adapter

    def remove(self, name: str) -> None:
        with self._lock:
            if not isinstance(name, str) or self._named.pop(name, None) is None:
                raise self._unknown(name)

    def clear(self) -> None:
        self._named.clear()

    def _count_with(self, name: str) -> int:
        count = len({*self.names, name})
        if self._max_loras is not None and count > self._max_loras:
            raise ValueError(
                f"There is no room for the adapter {name!r}, since max_loras={self._max_loras}. "
                "Remove one, or load the model with a larger max_loras."
            )
        return count

    def _unknown(self, name: object) -> ValueError:
        similar = difflib.get_close_matches(str(name)[:200], self.names, 1)
        hint = f"Did you mean {similar[0]!r}?" if similar else "llm.add_adapter(name, source) adds one."
        return ValueError(f"There is no adapter named {name!r:.200}. {hint}")
