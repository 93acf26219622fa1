"""Bringing a checkpoint's tensors to the devices, one at a time, as layers."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from checkpoints_convert import Checkpoint, UnsupportedError, some_of, spec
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
)
from qjax.model.head_parallel import HeadParallel
from qjax.model.linear import QuantizedLinear, Weight
from qjax.model.mesh import Devices
from qjax.model.mlps.experts import StackedLinear
from qjax.model.origins import Origin, Place, places_in
from qjax.model.projections import ColumnParallel, RowParallel
from qjax.model.sharding import Order, Shard
from qjax.model.state import declaration, pools_of
from qjax.weights.options import ModelOptions
from qjax.weights.read_ahead import Outlines, ReadAhead
from qjax.weights.recipes import floats

Holder = TypeVar("Holder")

# Each mix of types in one launch takes seconds to compile, and in some files hardly any two layers have the same.
_LEAST_SHARE_FOR_A_KERNEL = 1 / 8


class Projection(NamedTuple):
    """One tensor as the checkpoint has it, or a device's part of one."""

    weight: Any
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
    weight, bias = _joined(parts)
    return QuantizedLinear(weight, bias=bias, inputs=parts[0].inputs, backend=target, dtype=dtype)


def _fuse_stacks(
    parts: Sequence[Projection], target: Target, names: tuple[str, ...], stacking: Stacking, dtype: np.dtype
) -> StackedLinear:
    return StackedLinear(names, *_joined(parts), stacking, parts[0].inputs, target, dtype)


def _joined(parts: Sequence[Projection]) -> tuple[Weight, Any]:
    """The weight and the bias."""
    weights: Sequence[Any] = [part.weight for part in parts]
    bias = None if parts[0].bias is None else jnp.concatenate([part.bias for part in parts])
    return concatenate_rows(weights) if isinstance(weights[0], QuantizedArray) else jnp.concatenate(weights), bias


def _fusable_runs(wholes: Mapping[str, Projection]) -> list[list[str]]:
    runs: list[list[str]] = []
    for name, whole in wholes.items():
        if not runs or not wholes[runs[-1][0]].fuses_with(whole):
            runs.append([])
        runs[-1].append(name)
    return runs


@dataclasses.dataclass
class WeightLoader:
    """Makes modules from the tensors of one `layer`, or from those outside the layers, by their roles.

    Each tensor is read once, and cut as its spec says: for a mesh, on the host. Whatever module is made from what this
    class gives can be saved, summarized and adapted with no more code.
    """

    checkpoint: Checkpoint
    options: ModelOptions
    devices: Devices
    reader: ReadAhead | Outlines

    def __post_init__(self) -> None:
        self.config, self.target = self.checkpoint.config, self.options.target
        self.dtype = self.options.activation_dtype(self.config.dtype)
        self.cache_dtype = self.options.cache_dtype(self.dtype, self.checkpoint.kv_scales is not None)
        self.layer: int | None = None
        count = self.devices.first.count
        self._declared = [declaration(layer.mixer, count, self.cache_dtype) for layer in self.config.layers]
        self._pools = [pool.kind for pool in pools_of(self._declared)]
        self._tensors = {(each.layer, each.role): each for each in (*spec.tensors(self.config), self.config.head)}
        if self.config.tie_word_embeddings:
            del self._tensors[None, "embed_tokens"]
        self._roundings = self.options.roundings(self.config)
        self._origins: dict[spec.Tensor, Origin] = {}
        self._holders: dict[spec.Tensor, object] = {}

    def __contains__(self, role: str) -> bool:
        return (self.layer, role) in self._tensors

    def __getitem__(self, role: str) -> spec.Tensor:
        return self._tensors[self.layer, role]

    def within(self, layer: int) -> "WeightLoader":
        inner = copy.copy(self)
        inner.layer = layer
        return inner

    def state(self) -> dict[str, Any]:
        """What this layer's mixer has `declared`, and the number of its `pool`."""
        assert self.layer is not None
        return {"declared": (declared := self._declared[self.layer]), "pool": self._pools.index(declared.pool.kind)}

    def places(self, module: object) -> dict[spec.Tensor, Place]:
        """Where in it each tensor that has been loaded lies."""
        places = dict(places_in(module))
        return {tensor: places[id(holder)] for tensor, holder in self._holders.items() if id(holder) in places}

    def origins(self, model: object, kept: Iterable[Origin] = ()) -> tuple[Origin, ...]:
        """`kept` are those of an earlier model, with which this one shares all that has not been loaded again."""
        held = {each.tensor: each for each in kept if each.tensor not in self._origins}
        held |= {each: dataclasses.replace(self._origins[each], place=at) for each, at in self.places(model).items()}
        stored = [each for each in self._tensors.values() if self.config.weight_name(each) in self.checkpoint.tensors]
        if lost := [tensor.path for tensor in stored if tensor not in held]:
            raise UnsupportedError(f"qjax has no place for {some_of(lost)} in a model of this kind")
        return tuple(held[each] for each in self._tensors.values() if each in held)

    def norm(self, role: str, eps: float | None = None) -> Norm:
        norms = self.config.norms_of(self[role])
        norms = dataclasses.replace(norms, eps=eps or norms.eps)
        weight, bias = self.devices.whole(self._take(role)[:2])
        return self._holds([role], Norm(weight, bias, eps=norms.eps, centred=norms.centred, adds_one=norms.adds_one))

    def table(self, role: str) -> Any:
        """Embeddings, or a parameter."""
        table = self._take(role).weight
        return self._holds([role], self.devices.each(lambda shard: self._shard(role, shard).rows(table)))

    def column_parallel(self, *roles: str) -> ColumnParallel:
        return self._by_rows({role: self._take(role) for role in roles})

    def head_parallel(self, role: str) -> HeadParallel:
        """Its input is never the one that the checkpoint's producer rounded, so it is not rounded."""
        weight, bias, _ = self._take(role)
        if bias is not None and not isinstance(bias, jax.core.Tracer) and bias.any():  # some writers store zeros
            raise UnsupportedError(f"{self[role].path} has a bias, which latent attention has no place for")
        return self._by_rows({role: Projection(weight, None, None)}, kind=HeadParallel)

    def row_parallel(self, role: str, norm: Norm | None) -> RowParallel:
        whole = self._take(role)
        return self._by_columns(role, whole, norm, gathers=self._act_order(whole) is not None)

    def in_series(self, expand: Sequence[str], contract: str, norm: Norm | None) -> tuple[ColumnParallel, RowParallel]:
        """On several devices, the second's act-order becomes the order of the first's rows, and needs no gather."""
        firsts, second = {role: self._take(role) for role in expand}, self._take(contract)
        order = self._act_order(second)
        # Groups of inputs would be scattered by that order.
        gathers = order is not None and second.inputs is not None and second.inputs.scheme.group_size is not None
        return self._by_rows(firsts, None if gathers else order), self._by_columns(contract, second, norm, gathers)

    def stacks(self, *roles: str) -> list[StackedLinear]:
        """Stacks of experts that share an input, in as few matmuls as their schemes allow."""
        wholes = {role: self._take(role) for role in roles}
        return [self._stacked({role: wholes[role] for role in run}) for run in _fusable_runs(wholes)]

    def _shard(self, role: str, shard: Shard) -> Shard:
        return shard.under(self[role].cut)

    def _act_order(self, whole: Projection) -> Order | None:
        order = whole.weight.column_order if isinstance(whole.weight, QuantizedArray) else None
        return None if order is None or self.devices.first.count == 1 else np.asarray(order)

    def _by_rows(
        self, wholes: Mapping[str, Projection], order: Order | None = None, kind: type = ColumnParallel
    ) -> Any:
        def part(role: str, shard: Shard) -> Projection:
            return wholes[role].rows(self._shard(role, shard), order)

        def rows(shard: Shard) -> tuple[Any, ...]:
            return tuple(self._shard(n, shard).indices(w.weight.shape[0], order) for n, w in wholes.items())

        shapes = {role: (whole.weight.shape[0], whole.weight.shape[1]) for role, whole in wholes.items()}
        apart = self._is_rare(list(wholes))
        runs = [[role] for role in wholes] if apart else _fusable_runs(wholes)
        parts = [self._linear({role: functools.partial(part, role) for role in run}) for run in runs]
        own_rows = self.devices.each(rows) if self.devices.first.count > 1 else None
        return self._holds(wholes, kind(shapes, parts, own_rows, apart=apart))

    def _is_rare(self, roles: Sequence[str]) -> bool:
        """Whether few other layers store these tensors in the same types."""

        def types(layer: int | None) -> tuple[str, ...]:
            tensors = (self._tensors.get((layer, role)) for role in roles)
            stored = (self.checkpoint.tensors.get(self.config.weight_name(each)) for each in tensors if each)
            return tuple(each.source for each in stored if each)

        own, others = types(self.layer), [each for each in map(types, range(len(self.config.layers))) if each]
        return len(set(own)) > 1 and others.count(own) < _LEAST_SHARE_FOR_A_KERNEL * len(others)

    def _by_columns(self, role: str, whole: Projection, norm: Norm | None, gathers: bool) -> RowParallel:
        (height, width), order, count = whole.weight.shape, self._act_order(whole), self.devices.first.count
        inputs = None if gathers else whole.inputs
        if inputs is not None and (axis_name := self.devices.first.axis_name):
            inputs, _ = inputs.across(axis_name, width // count)
        module = RowParallel(
            {role: (height, width)},
            self._linear({role: lambda shard: Projection(shard.columns(whole.weight), None, inputs)}),
            bias=self.devices.whole(whole.bias),
            inputs=self.devices.whole(whole.inputs),
            columns=self.devices.each(lambda shard: shard.indices(width, order)) if count > 1 else None,
            gathers=gathers,
            axis_name=self.devices.first.axis_name,
            norm=norm,
        )
        return self._holds([role], module)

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
        for role, reason in reasons.items():
            self._note(role, no_kernel=reason)
        if self.devices.mesh is None and len(parts) == 1 and all(reasons.values()):  # nothing to rearrange
            weight, bias, inputs = parts[0]
            return QuantizedLinear(weight, bias=bias, inputs=inputs, backend=self.target, dtype=self.dtype)
        return self.devices.apply(_fuse, parts, self.target, self.dtype)

    def _stacked(self, wholes: Mapping[str, Projection]) -> StackedLinear:
        count, first = self[next(iter(wholes))].experts, next(iter(wholes.values())).weight
        stacking = Stacking(ceil_div(count, self.devices.first.count), first.shape[0] // count, len(wholes))
        for role in wholes:
            self._note(role, no_kernel=explain_experts(first, stacking.rows, self.dtype, self.target))

        def cut(shard: Shard) -> list[Projection]:
            return [
                Projection(
                    shard.experts(weight, count),
                    None if bias is None else shard.experts(bias, count),
                    jax.tree.map(shard.rows, inputs),
                )
                for weight, bias, inputs in wholes.values()
            ]

        settings = self.target, tuple(wholes), stacking, self.dtype
        return self._holds(wholes, self.devices.apply(_fuse_stacks, self.devices.each(cut), *settings))

    def _note(self, role: str, **facts: Any) -> None:
        self._origins[self[role]] = dataclasses.replace(self._origins[self[role]], **facts)

    def _holds(self, roles: Iterable[str], holder: Holder) -> Holder:
        for index, role in enumerate(roles):
            self._holders[self[role]] = holder
            self._note(role, index=index)
        return holder

    def _take(self, role: str) -> Projection:
        tensor = self[role]
        key, bias = self.config.weight_name(tensor), f"{tensor.path}.bias"
        weight, stored = self.reader.take(key), self.checkpoint.tensors[key]
        inputs, source = self.checkpoint.input_schemes.get(tensor.path), stored.source
        if (rounding := self._roundings.get(key)) is None:
            weight = weight if tensor.kind in ("norm", "parameter") else self._narrowed(weight, key)
        else:
            with self._off_the_mesh():
                weight = self.reader.place(rounding.nearest(floats(weight, key, source), tensor))
            inputs, source = InputQuantizer.of(rounding.inputs), rounding.name
        self._origins[tensor] = Origin.of(tensor, weight, stored, source)
        return Projection(weight, self.reader.take(bias) if bias in self.checkpoint.tensors else None, inputs)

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
