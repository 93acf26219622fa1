"""Trying an operation's kernels on the device, against XLA, on small inputs.

Each gives the largest difference as a share of the largest result.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels.arrays.quantized_array import QuantizedArray
from pallas_kernels.arrays.quantizers import InputQuantizer
from pallas_kernels.arrays.rearrange import take_rows
from pallas_kernels.arrays.stacks import Stacking, TileExperts
from pallas_kernels.arrays.sums import Norm, Sum
from pallas_kernels.attention.api import attend
from pallas_kernels.attention.heads import Heads
from pallas_kernels.attention.pages import PAGE_SIZE, KVFormat, KVPages
from pallas_kernels.attention.places import STRIP, Places
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.experts.api import prepare_experts, through_stacks
from pallas_kernels.experts.dispatch import LARGEST_TILE, SMALLEST_TILE
from pallas_kernels.linear.api import prepare
from pallas_kernels.linear.projection import Linear, project_each
from pallas_kernels.linear.vector.api import Operand
from pallas_kernels.target import Target

_ROWS, _PAGES = 128, 6


def try_linear(w: QuantizedArray, dtype: np.dtype, target: Target, inputs: InputQuantizer | None = None) -> float:
    """With some of its rows, for one token, a few and many, after a norm and beside some floats."""

    def products(target: Target, w: QuantizedArray, xs: list[Array], floats: Array) -> list[Array]:
        groups, norm = [[Linear(prepare(w, dtype, inputs, target), inputs)], [Linear(floats)]], Norm(floats[0])
        return [y.total() for x in xs for y in project_each(Sum.of(x).normed(norm), groups, target, [dtype] * 2)[0]]

    xs = [_noise(dtype, count, w.shape[1]) for count in (1, 40, 300)]
    return _error(products, target, _some_rows(w, _ROWS), xs, _noise(dtype, 5, w.shape[1]))


def try_experts(w: QuantizedArray, dtype: np.dtype, target: Target, inputs: InputQuantizer | None = None) -> float:
    """For one token, and in small and large tiles."""
    stacking, experts = Stacking(2, _ROWS), jnp.array([1, 0], np.int32)

    def products(target: Target, w: QuantizedArray, xs: list[Array]) -> list[Array]:
        stack = [
            Operand(prepare_experts(w, stacking, dtype, inputs, target), inputs, None, TileExperts(experts, stacking))
        ]
        return [through_stacks(Sum.of(x), stack, target).total() for x in xs]

    xs = [_noise(dtype, 2 * size, w.shape[1]) for size in (1, SMALLEST_TILE, LARGEST_TILE)]
    return _error(products, target, _some_rows(w, stacking.total_rows), xs)


def try_attention(
    group: int, size: int, stored: KVFormat, scoring: Scoring, dtype: np.dtype, target: Target, *, sinks: bool
) -> float:
    """So many queries share the one head of the cache."""
    cached = _noise(np.dtype(np.float32), 2, 3 * _PAGES, PAGE_SIZE, 1, size)
    pages = KVPages(stored.encode(*cached).swapaxes(1, 2), stored)

    def outputs(target: Target, pages: KVPages, steps: list[tuple[Heads, Places]]) -> list[Array]:
        return [attend(heads, pages, places, scoring, target)[0] for heads, places in steps]

    def heads(places: Places) -> Heads:
        terms = _noise(dtype, 1, *places.positions.shape, group + (1 if stored.latent else 2), size)
        return Heads(terms, group, 1, dtype, sinks=_noise(dtype, group) if sinks else None)

    return _error(outputs, target, pages, [(heads(places), places) for places in _steps()])


def _steps() -> list[Places]:
    """Single tokens alone, with drafts, and beside a chunk, each after a few pages."""
    table: Any = np.arange(3 * _PAGES, dtype=np.int32)[::-1].reshape(3, _PAGES)
    singles: Any = np.array([[5], [PAGE_SIZE], [_PAGES * PAGE_SIZE - 9]], np.int32)
    mixed: Any = np.full((1, 3 * STRIP), -1, np.int32)
    mixed[0, :2], mixed[0, STRIP : STRIP + 100] = singles[:2, 0], 2 * PAGE_SIZE + np.arange(100)
    strips: Any = np.array([-1, 2, 2], np.int32)
    return [Places(singles, table), Places(singles + np.arange(2, dtype=np.int32), table), Places(mixed, table, strips)]


def _some_rows(w: QuantizedArray, count: int) -> QuantizedArray:
    return take_rows(w, np.arange(count, dtype=np.int32) % w.shape[0])


def _noise(dtype: np.dtype, *shape: int) -> Float[Any, "..."]:
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)


def _error(operation: Callable[..., Any], target: Target, *arguments: Any) -> float:
    def results(target: Target) -> list[np.ndarray]:
        run = jax.jit(functools.partial(operation, target), compiler_options=Target.of().compiler_options)
        return [np.asarray(each, np.float32) for each in jax.tree.leaves(run(*arguments))]

    plain = dataclasses.replace(Target.of("xla"), attention_backend="xla")
    pairs = zip(results(target), results(plain), strict=True)
    return float(np.max([np.abs(own - wanted).max() / (np.abs(wanted).max() or 1) for own, wanted in pairs]))
