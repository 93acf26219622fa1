"""Bringing a checkpoint's tensors to the devices, one at a time, as layers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from checkpoints_convert import Checkpoint
from pallas_kernels import (
    InputQuantizer,
    Norm,
    QuantizedArray,
    Stacking,
    Target,
    can_concatenate,
    ceil_div,
    concatenate_rows,
    explain_experts,
    explain_linear,
    namespace,
    quantize,
    quantize_each,
)
from qjax.model.linear import QuantizedLinear, Weight
from qjax.model.mesh import Devices
from qjax.model.mlps.dense import Dense
from qjax.model.mlps.experts import StackedLinear
from qjax.model.origins import Origin
from qjax.model.projections import ColumnParallel, RowParallel
from qjax.model.sharding import MODEL_AXIS, Order, Shard
from qjax.weights.options import QUANTIZATIONS, ModelOptions
from qjax.weights.read_ahead import Outlines, ReadAhead


class Projection(NamedTuple):
    """One linear layer as the checkpoint has it, or a device's part of one."""

    weight: Weight
    bias: Any
    inputs: InputQuantizer | None

    def fuses_with(self, other: "Projection") -> bool:
        """Whether one matmul gives exactly what the two would."""
        if _by_value(self.inputs) != _by_value(other.inputs) or (self.bias is None) != (other.bias is None):
            return False
        a, b = self.weight, other.weight
        if isinstance(a, QuantizedArray) or isinstance(b, QuantizedArray):
            return isinstance(a, QuantizedArray) and isinstance(b, QuantizedArray) and can_concatenate(a, b)
        return a.dtype == b.dtype

    def rows(self, shard: Shard, order: Order | None) -> "Projection":
        bias = None if self.bias is None else shard.rows(self.bias, order)
        return Projection(shard.rows(self.weight, order), bias, self.inputs)


def _by_value(inputs: InputQuantizer | None) -> tuple | None:
    return (
        None
        if inputs is None
        else (jax.tree.structure(inputs), *(np.asarray(leaf).tolist() for leaf in jax.tree.leaves(inputs)))
    )


def _fuse(parts: Sequence[Projection], target: Target, dtype: np.dtype) -> QuantizedLinear:
    """Joined and laid out in one program, since compiling these is much of the time that a load takes."""
    bias = None if parts[0].bias is None else jnp.concatenate([part.bias for part in parts])
    return QuantizedLinear(_joined(parts), bias=bias, inputs=parts[0].inputs, backend=target, dtype=dtype)


def _fuse_stacks(
    parts: Sequence[Projection], target: Target, names: tuple[str, ...], stacking: Stacking, dtype: np.dtype
) -> StackedLinear:
    return StackedLinear(names, _joined(parts), stacking, parts[0].inputs, target, dtype)


def _joined(parts: Sequence[Projection]) -> Weight:
    weights: Sequence[Any] = [part.weight for part in parts]
    return concatenate_rows(weights) if isinstance(weights[0], QuantizedArray) else jnp.concatenate(weights)


def _fusable_runs(wholes: Mapping[str, Projection]) -> list[list[str]]:
    runs: list[list[str]] = []
    for name, whole in wholes.items():
        if not runs or not wholes[runs[-1][0]].fuses_with(whole):
            runs.append([])
        runs[-1].append(name)
    return runs


@dataclasses.dataclass
class WeightLoader:
    """Makes layers from the tensors under `prefix`, and notes how each linear layer is stored and run.

    Each tensor is read once. For a mesh it is cut on the host.
    """

    checkpoint: Checkpoint
    options: ModelOptions
    devices: Devices
    reader: ReadAhead | Outlines
    origins: dict[str, Origin] = dataclasses.field(default_factory=dict)
    prefix: str = ""

    def __post_init__(self) -> None:
        self.target = self.options.target
        self.dtype = self.options.activation_dtype(self.checkpoint.config.dtype)
        self.cache_dtype = self.options.cache_dtype(self.dtype, self.checkpoint.kv_scales is not None)

    def within(self, prefix: str) -> "WeightLoader":
        return dataclasses.replace(self, prefix=f"{self.prefix}{prefix}.")

    def norm(self, name: str) -> Norm:
        config = self.checkpoint.config
        weight, bias = self.devices.whole((self._vector(f"{name}.weight"), self._vector(f"{name}.bias")))
        assert weight is not None
        return Norm(weight, bias, eps=config.norm_eps, centred=config.norm == "layer", adds_one=config.norm_adds_one)

    def table(self, name: str) -> Weight:
        table = self._narrowed(self._read(f"{name}.weight"), name)
        return self.devices.each(lambda shard: shard.rows(table))

    def head(self, weight_name: str) -> ColumnParallel:
        """The output head, whose weight may be the embeddings'. It is never quantized on load."""
        name = self.checkpoint.paths.lm_head
        return self._by_rows({name: self._projection(name, weight_name, quantization=None)})

    def column_parallel(self, names: Sequence[str], most_parts: Sequence[int | None]) -> ColumnParallel:
        """Each projection's rows are cut into at most so many parts, or one for each device."""
        return self._by_rows({name: self.projection(name) for name in names}, most_parts)

    def row_parallel(self, name: str, norm: Norm | None) -> RowParallel:
        whole = self.projection(name)
        return self._by_columns(name, whole, norm, gathers=self._act_order(whole) is not None)

    def mlp(self, expand: Sequence[str], contract: str, norm: Norm | None) -> Dense:
        """On several devices, the second's act-order becomes the order of the first's rows, and needs no gather."""
        firsts, second = {name: self.projection(name) for name in expand}, self.projection(contract)
        order = self._act_order(second)
        # Groups of inputs would be scattered by that order.
        gathers = order is not None and second.inputs is not None and second.inputs.scheme.group_size is not None
        parts = (
            self._by_rows(firsts, order=None if gathers else order),
            self._by_columns(contract, second, norm, gathers),
        )
        return Dense(*parts, activation=self.checkpoint.config.hidden_act, gated=self.checkpoint.config.gated_mlp)

    def router(self, name: str) -> ColumnParallel:
        """Whole on every device. It is never quantized on load, since a small error there changes the experts."""
        return self._by_rows({name: self._projection(name, name, quantization=None)}, [1])

    def stacks(self, names: Sequence[str]) -> list[StackedLinear]:
        """Stacks of experts that share an input, in as few matmuls as their schemes allow."""
        wholes = {name: self.projection(name) for name in names}
        return [self._stacked({name: wholes[name] for name in run}) for run in _fusable_runs(wholes)]

    def projection(self, name: str) -> Projection:
        return self._projection(name, name, self.options.quantization)

    def _act_order(self, whole: Projection) -> Order | None:
        order = whole.weight.column_order if isinstance(whole.weight, QuantizedArray) else None
        return None if order is None or self.devices.first.count == 1 else np.asarray(order)

    def _by_rows(
        self, wholes: Mapping[str, Projection], most_parts: Sequence[int | None] = (), order: Order | None = None
    ) -> ColumnParallel:
        limits = dict(zip(wholes, most_parts, strict=False))

        def part(name: str, shard: Shard) -> Projection:
            return wholes[name].rows(shard.of_at_most(limits.get(name)), order)

        def rows(shard: Shard) -> tuple[Any, ...]:
            return tuple(shard.of_at_most(limits.get(n)).indices(w.weight.shape[0], order) for n, w in wholes.items())

        shapes = {name: (whole.weight.shape[0], whole.weight.shape[1]) for name, whole in wholes.items()}
        parts = [self._linear({name: functools.partial(part, name) for name in run}) for run in _fusable_runs(wholes)]
        return ColumnParallel(shapes, parts, self.devices.each(rows) if self.devices.first.count > 1 else None)

    def _by_columns(self, name: str, whole: Projection, norm: Norm | None, gathers: bool) -> RowParallel:
        (height, width), order, count = whole.weight.shape, self._act_order(whole), self.devices.first.count
        inputs = None if gathers else whole.inputs
        if inputs is not None and count > 1:
            inputs, _ = inputs.across(MODEL_AXIS, width // count)
        return RowParallel(
            {name: (height, width)},
            self._linear({name: lambda shard: Projection(shard.columns(whole.weight), None, inputs)}),
            bias=self.devices.whole(whole.bias),
            inputs=self.devices.whole(whole.inputs),
            columns=self.devices.each(lambda shard: shard.indices(width, order)) if count > 1 else None,
            gathers=gathers,
            axis_name=self.devices.first.axis_name,
            norm=norm,
        )

    def _linear(self, cutters: Mapping[str, Callable[[Shard], Projection]]) -> QuantizedLinear:
        """One matmul for these projections, of which each device gets what the functions cut for it."""
        reasons: dict[str, str | None] = {}

        def cut(shard: Shard) -> list[Projection]:
            parts = [cutter(shard) for cutter in cutters.values()]
            reasons.update(
                zip(cutters, (explain_linear(part.weight, self.dtype, self.target) for part in parts), strict=True)
            )
            return parts

        parts: Any = self.devices.each(cut)
        for name, reason in reasons.items():
            self._note_kernel(name, reason)
        if self.devices.mesh is None and len(parts) == 1 and all(reasons.values()):  # nothing to rearrange
            weight, bias, inputs = parts[0]
            return QuantizedLinear(weight, bias=bias, inputs=inputs, backend=self.target, dtype=self.dtype)
        return self.devices.apply(_fuse, parts, self.target, self.dtype)

    def _stacked(self, wholes: Mapping[str, Projection]) -> StackedLinear:
        count, first = self.checkpoint.config.num_experts, next(iter(wholes.values())).weight
        stacking = Stacking(ceil_div(count, self.devices.first.count), first.shape[0] // count, len(wholes))
        for name in wholes:
            self._note_kernel(name, explain_experts(first, stacking.rows, self.dtype, self.target))

        def cut(shard: Shard) -> list[Projection]:
            return [
                Projection(shard.experts(weight, count), None, jax.tree.map(shard.rows, inputs))
                for weight, _, inputs in wholes.values()
            ]

        settings = self.target, tuple(wholes), stacking, self.dtype
        return self.devices.apply(_fuse_stacks, self.devices.each(cut), *settings)

    def _note_kernel(self, name: str, reason: str | None) -> None:
        self.origins[self.prefix + name] = dataclasses.replace(self.origins[self.prefix + name], no_kernel=reason)

    def _projection(self, name: str, weight_name: str, quantization: str | None) -> Projection:
        path, key = self.prefix + name, f"{self.prefix}{weight_name}.weight"
        weight, stored = self._read(f"{weight_name}.weight"), self.checkpoint.tensors[key]
        inputs, source = self.checkpoint.input_schemes.get(path), stored.source
        if quantization is None:
            weight = self._narrowed(weight, key)
        elif isinstance(weight, QuantizedArray):
            raise ValueError(
                f"quantization={quantization!r} needs a float checkpoint, but {key} is already {source}. "
                "Leave the option out to run the checkpoint as it is."
            )
        else:
            weight_scheme, input_scheme = QUANTIZATIONS[quantization]
            with self._off_the_mesh():
                if self.checkpoint.paths.is_stack(path):
                    weight = self.reader.place(quantize_each(weight, self.checkpoint.config.num_experts, weight_scheme))
                else:
                    weight = self.reader.place(quantize(weight, weight_scheme))
            inputs, source = InputQuantizer.of(input_scheme), quantization
        self.origins[path] = Origin.of(weight, stored, source)
        return Projection(weight, self._vector(f"{name}.bias"), inputs)

    def _off_the_mesh(self) -> contextlib.AbstractContextManager[Any]:
        """A scale may cover several devices' parts, so a matrix is quantized whole: by the host, if JAX may use it."""
        if self.devices.mesh is not None:
            with contextlib.suppress(RuntimeError):
                return jax.default_device(jax.local_devices(backend="cpu")[0])
        return contextlib.nullcontext()

    def _narrowed(self, weight: Weight, name: str) -> Weight:
        """Float weights take the model's dtype, unless that would widen them."""
        if isinstance(weight, QuantizedArray) or weight.dtype.itemsize < self.dtype.itemsize:
            return weight
        with np.errstate(over="ignore"):
            cast = weight.astype(self.dtype)
        may_overflow = weight.dtype != self.dtype == jnp.float16 and not isinstance(cast, jax.core.Tracer)
        if may_overflow and namespace(cast).isinf(cast).any():
            raise ValueError(f"{name} has values that overflow float16. Use dtype='bfloat16' or 'float32'.")
        return cast

    def _vector(self, name: str) -> Float[Array, " N"] | None:
        return self._read(name) if self.prefix + name in self.checkpoint.tensors else None

    def _read(self, name: str) -> Any:
        return self.reader.take(self.prefix + name)
