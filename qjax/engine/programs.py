"""Runs a model's steps, and sees to it that each new shape's compile is shown and kept on disk."""

import concurrent.futures
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, PyTree

from qjax.engine import buckets, hosts
from qjax.engine.buckets import Shape
from qjax.engine.capacity import Capacity
from qjax.engine.compile_cache import persistent_compiles
from qjax.engine.sampler import blank_report, greedy_draws
from qjax.engine.steps import Steps, make_steps
from qjax.model import Decoder
from qjax.progress import notice, progress_bar

_MOST_COMPILES_AT_ONCE = 8


class Programs:
    """Owns the weights and the cache, which every step takes first, and of which it returns the cache first."""

    def __init__(
        self, model: Decoder, capacity: Capacity, num_tokens: int, *, eager: bool, progress: bool | None
    ) -> None:
        self._capacity = capacity
        self._num_tokens = num_tokens
        self._eager = eager
        self._progress = progress
        # Kept for each form of model, so that switching between a base and its adapter compiles each only once.
        self._forms: dict[object, tuple[Steps, set[object]]] = {}
        self._cache: PyTree = None
        self.use_model(model)

    def use_model(self, model: Decoder) -> None:
        weights, structure = jax.tree.flatten(model)
        # Every input is committed to the device: a mix would compile once more when outputs come back as inputs.
        self._weights = _committed(weights)
        form = structure, tuple((weight.shape, weight.dtype) for weight in weights)
        if form not in self._forms:
            steps = make_steps(structure, self._num_tokens, self._capacity.run_length, eager=self._eager)
            self._forms[form] = steps, set()
        self._steps, self._compiled = self._forms[form]
        self.model = model

    def forget_cache(self) -> None:
        """A step that was cut short may have consumed it. The next step makes another."""
        self._cache = None

    def run(self, shape: Shape, *inputs: PyTree) -> list[PyTree]:
        if shape.kind == "decode" and shape not in self._compiled:
            # Sampling settings decide between a step and a run, and must never wait for a compile.
            twins = buckets.decode_shapes(shape.rows, shape.width, self._capacity.run_length)
            self.warmup(twins if len(twins) > 1 else [])
        cache = self._current_cache()
        with self.compiling_once(shape):
            self._cache, *outputs = self._step(shape)(self._weights, cache, *inputs)
        return outputs

    def new_logits(self, rows: int) -> Float32[Array, "rows V"]:
        return jnp.full((rows, self.model.config.vocab_size), 0.0, jnp.float32, device=self.model.placement)

    def compiling_once(self, what: object) -> contextlib.AbstractContextManager[None]:
        """To wrap calls that compile only the first time that they are made for `what`."""
        return contextlib.nullcontext() if what in self._compiled else self._compiling(what)

    def warmup(self, shapes: Sequence[Shape]) -> None:
        """Compiles several at a time, and runs each on rows of padding, which write nothing."""
        shapes = [shape for shape in shapes if shape not in self._compiled]
        if self._eager or not shapes:
            return
        workers = min(_MOST_COMPILES_AT_ONCE, os.cpu_count() or 1)
        with persistent_compiles(), progress_bar("Compiling", len(shapes), self._progress) as advance:
            for first in range(0, len(shapes), workers):
                inputs = {shape: self._padding(shape) for shape in shapes[first : first + workers]}
                with concurrent.futures.ThreadPoolExecutor(workers) as pool:
                    for compiling in [pool.submit(self._lower(*each).compile) for each in inputs.items()]:
                        compiling.result()
                for shape in inputs:
                    self._compiled.add(shape)
                    self.run(shape, *inputs[shape])
                    advance()

    def _lower(self, shape: Shape, inputs: Sequence[Array]) -> jax.stages.Lowered:
        return self._step(shape).lower(self._weights, self._current_cache(), *inputs)

    def _step(self, shape: Shape) -> Any:
        if shape.kind == "decode" and shape.length > 1:
            return self._steps.run
        return getattr(self._steps, "prefill" if shape.kind == "continue" else shape.kind)

    def _padding(self, shape: Shape) -> list[PyTree]:
        column, tokens, table = (shape.rows,), (shape.rows, shape.length), (shape.rows, shape.width)
        shapes = {"decode": [column, column, column, table], "continue": [tokens, column, table, column]}
        inputs = [np.zeros(each, np.int32) for each in shapes.get(shape.kind, [tokens, column, table])]
        inputs = hosts.put(inputs, self.model.placement)
        if shape.kind != "decode":
            return inputs
        logits, device = self.new_logits(shape.rows), self.model.placement
        if shape.length == 1:
            return [logits, *inputs]
        return [greedy_draws(logits, device), blank_report(shape.length, logits.shape, device), *inputs]

    def _current_cache(self) -> PyTree:
        if self._cache is None:
            with jax.default_device(self.model.device):
                self._cache = _committed(self.model.init_cache(self._capacity.num_pages))
        return self._cache

    @contextlib.contextmanager
    def _compiling(self, what: object) -> Iterator[None]:
        with persistent_compiles(), notice(f"compiling {what}", self._progress):
            yield
        self._compiled.add(what)


def _committed(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda array: jax.device_put(array, array.sharding), arrays)
