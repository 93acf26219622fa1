"""Running a part of a model as it is, with stand-ins that note what its projections and its cache are given."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from pallas_kernels import Experts, Sum
from qjax.calibration.statistics import Cached, Inputs
from qjax.model.batch import Batch
from qjax.model.origins import Place

Seen = dict[str, Any]  # `Inputs` or `Cached`, by the `str` of a place


@dataclasses.dataclass
class _StandIn:
    """For a projection, a stack of experts or a `KVFormat`. It passes everything on."""

    original: Any
    real: Bool[Array, "B T"]
    cache_bits: int
    note: Callable[[Inputs | Cached], None]

    apart = True  # so that a projection is called, and shares no launch with its neighbour

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __call__(self, x: Sum, **options: Any) -> Any:
        self._note_inputs(x.value())
        return self.original(x, **options)

    def plain_share(self, x: Sum) -> None:
        return None

    def own_share(self, x: Sum) -> Any:
        self._note_inputs(x.value())
        return self.original.own_share(x)

    def product(self, x: Float[Array, "*tokens K"], out_dtype: Any) -> Any:
        self._note_inputs(x)
        return self.original.product(x, out_dtype)

    def by_heads(self, x: Float[Array, "*tokens heads K"], *others: Any, transposed: bool = False) -> Any:
        if not transposed:
            self._note_inputs(x)
        return self.original.by_heads(x, *others, transposed=transposed)

    @property
    def experts(self) -> Experts:
        def watch(rows: Float[Array, "rows K"], dispatch: Any) -> None:
            real = jnp.zeros(len(rows), bool).at[dispatch.choice_rows].set(self.real.reshape(-1, 1))
            self.note(Inputs.of_tiles(rows, real, dispatch.tile_experts, self.original.stacking.experts))

        return self.original.experts._replace(watch=watch)

    def as_stored(self, keys: Array, values: Array, dtype: Any) -> Any:
        cached_values = keys if self.original.latent else values  # a latent's lie within its keys, under their scale
        self.note(Cached.of(keys, cached_values, self.real, self.cache_bits))
        return self.original.as_stored(keys, values, dtype)

    def _note_inputs(self, x: Float[Array, "*tokens K"]) -> None:
        rows = x.reshape(-1, x.shape[-1])  # a token may have one for each head
        self.note(Inputs.of(rows, self.real.ravel().repeat(len(rows) // self.real.size)))


@functools.partial(jax.jit, static_argnames=("run", "places", "cache_bits"))
def watch(
    run: Callable[..., object], places: tuple[Place, ...], cache_bits: int, module: nnx.Module, batch: Batch, *more: Any
) -> Seen:
    """What reaches each of these `places` of the module during `run(module, batch, *more)`."""
    assert batch.texts is not None and batch.texts.real is not None
    seen: Seen = {}
    for place in places:
        note = functools.partial(seen.__setitem__, str(place))
        stand_in = functools.partial(_StandIn, real=batch.texts.real, cache_bits=cache_bits, note=note)
        module = _replaced(module, place, stand_in)
    run(module, batch, *more)
    return seen


@functools.partial(jax.jit, donate_argnames="total")
def joined(total: Seen, more: Seen) -> Seen:
    return {place: each.joined(more[place]) for place, each in total.items()}


def _replaced(node: Any, place: Place, change: Callable[[Any], Any]) -> Any:
    if not place:
        return change(node)
    key = place[0]
    if isinstance(key, int):
        return [_replaced(child, place[1:], change) if index == key else child for index, child in enumerate(node)]
    node = copy.copy(node)
    vars(node)[key] = _replaced(getattr(node, key), place[1:], change)  # past the checks of `nnx.Module`
    return node
