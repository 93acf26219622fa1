"""A decoder's parameters as a checkpoint has them: unfused, uncut, and in no kernel's layout."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from checkpoints_convert import KVScales, StoredTensor, spec
from pallas_kernels import Grid, InputQuantizer, QuantizedArray, concatenate_columns, concatenate_rows, take_rows
from qjax.model.decoder import Decoder
from qjax.model.linear import QuantizedLinear, Weight
from qjax.model.mesh import PerDevice, every_part, on_host
from qjax.model.mlps.experts import StackedLinear
from qjax.model.origins import Loaded, Origin
from qjax.model.projections import ColumnParallel, RowParallel
from qjax.model.sharding import Shard

_canonical = jax.jit(QuantizedArray.canonical)


def unfused_tensors(model: Loaded) -> dict[str, StoredTensor]:
    """Every parameter by its full name. Each comes to the host only when it is read."""
    tensors = {}
    for origin in model.origins:
        holder = origin.holder(model)
        read = functools.partial(_weight, holder, origin)
        tensors[model.config.weight_name(origin.tensor)] = StoredTensor(origin.source, read, origin.sparsity)
        if (bias := _bias(holder, origin)) is not None:
            tensors[f"{origin.tensor.path}.bias"] = StoredTensor(bias.dtype.name, functools.partial(on_host, bias))
    return tensors


def without_codes(model: Decoder) -> Decoder:
    """A copy on the host of the scales and other small arrays. Its matrices are zeros that take no memory."""
    tables = {each.place[0] for each in model.origins if each.tensor.kind in ("embedding", "positions")}

    def hollow(leaf: Any) -> np.ndarray:
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)

    def copy(path: tuple[Any, ...], leaf: Any) -> np.ndarray:
        names = [getattr(key, "name", None) for key in path]
        is_floats = names[-1] == "weight" or {*names} <= {*tables, "stacked"}
        return hollow(leaf) if is_floats or "planes" in names else on_host(leaf)

    return jax.tree.map_with_path(copy, model)


def input_schemes(model: Loaded) -> dict[str, InputQuantizer]:
    found = {each.tensor.path: _inputs(each.holder(model), each) for each in model.origins if each.tensor.multiplies}
    return {path: inputs for path, inputs in found.items() if inputs is not None}


def kv_scales(model: Decoder) -> KVScales:
    """Ones where the cache has none."""
    config, specs = model.config, model.config.attention
    scales = np.ones((config.num_hidden_layers, config.num_key_value_heads, 2), np.float32)
    for layer, mixer in model.attention.items():
        if mixer.kv_format.scales is not None:
            held, heads = np.concatenate(every_part(mixer.kv_format.scales)), specs[layer].kv_heads
            scales[layer, :heads] = held[:: len(held) // heads]
    return KVScales(scales[..., 0], scales[..., 1])


def _weight(holder: Any, origin: Origin) -> Any:
    if isinstance(holder, ColumnParallel):
        return _from_rows(holder, origin.index, "weight", origin.blocks)
    if isinstance(holder, RowParallel):
        return _from_columns(holder, origin.blocks)
    if origin.tensor.kind == "experts":
        return _from_stack(holder, origin, "weight")
    return on_host(holder.weight) if origin.tensor.kind == "norm" else _whole_table(holder, origin.tensor)


def _bias(holder: Any, origin: Origin) -> Any:
    if origin.tensor.kind == "experts":
        return _from_stack(holder, origin, "bias") if origin.tensor.biased else None
    if not isinstance(holder, ColumnParallel):
        return getattr(holder, "bias", None)
    index = origin.index
    return None if _described(_matmul_of(holder, index)[0]).bias is None else _from_rows(holder, index, "bias", ())


def _inputs(holder: Any, origin: Origin) -> InputQuantizer | None:
    if isinstance(holder, ColumnParallel):
        return _parts(_matmul_of(holder, origin.index)[0], "inputs")[0]
    if isinstance(holder, RowParallel):
        return holder.inputs
    return jax.tree.map(lambda *runs: np.concatenate(runs)[: origin.tensor.experts], *_parts(holder, "inputs"))


def _described(tree: Any) -> Any:
    """For its static fields, which all devices share."""
    return tree.stacked if isinstance(tree, PerDevice) else tree


def _parts(linear: QuantizedLinear | StackedLinear, field: str) -> list[Any]:
    """One field of each device's layer, on the host."""
    value = getattr(_described(linear), field)
    return _on_host(PerDevice(value) if isinstance(linear, PerDevice) and jax.tree.leaves(value) else value)


def _on_host(tree: Any) -> list[Any]:
    parts = every_part(tree)
    is_arranged = isinstance(parts[0], QuantizedArray) and parts[0].layout is not None
    return [jax.tree.map(on_host, _canonical(part) if is_arranged else part) for part in parts]


def _matmul_of(module: ColumnParallel, index: int) -> tuple[QuantizedLinear, slice]:
    """The matmul that computes a projection, and its rows there on each device."""
    whole = [shape[0] for _, shape in module.shapes]
    sizes = whole if module.rows is None else [rows.shape[-1] for rows in _described(module.rows)]
    start = sum(sizes[:index])
    for linear in module.parts:
        weight = _described(linear).weight
        if start < (height := weight.shape[-2]):
            return linear, slice(start, start + sizes[index])
        start -= height
    raise AssertionError("the parts hold every row")


def _from_rows(module: ColumnParallel, index: int, field: str, blocks: Sequence[tuple[int, int]]) -> Any:
    linear, run = _matmul_of(module, index)
    parts = [_take(part, np.arange(run.start, run.stop)) for part in _parts(linear, field)]
    if module.rows is None:
        return _coarsened(parts[0], blocks)
    return _coarsened(_in_order(parts, [each[index] for each in every_part(module.rows)]), blocks)


def _from_columns(module: RowParallel, blocks: Sequence[tuple[int, int]]) -> Weight:
    parts = _parts(module.linear, "weight")
    if module.columns is None:
        return parts[0]
    if not isinstance(parts[0], QuantizedArray):
        return np.concatenate(parts, axis=1)
    order = np.concatenate(every_part(module.columns))
    is_plain = np.array_equal(order, np.arange(len(order)))
    return _coarsened(dataclasses.replace(concatenate_columns(parts), column_order=None if is_plain else order), blocks)


def _from_stack(stack: StackedLinear, origin: Origin, field: str) -> Any:
    stacking, part = _described(stack).stacking, origin.index
    size = stacking.experts * stacking.rows
    runs = [_take(weight, np.arange(part * size, (part + 1) * size)) for weight in _parts(stack, field)]
    return _coarsened(_take(_stacked(runs), np.arange(origin.tensor.shape[0])), origin.blocks)


def _whole_table(table: Weight, tensor: spec.Tensor) -> Any:
    parts = _on_host(table)
    rows = [Shard(index, len(parts)).under(tensor.cut).indices(tensor.shape[0]) for index in range(len(parts))]
    return _in_order(parts, rows)


def _in_order(parts: Sequence[Any], rows: Sequence[Any]) -> Any:
    """A matrix from each device's part, and the list of the rows that it holds."""
    return _take(_stacked(parts), np.unique(np.concatenate(rows), return_index=True)[1])


def _stacked(parts: Sequence[Any]) -> Weight:
    return concatenate_rows(parts) if isinstance(parts[0], QuantizedArray) else np.concatenate(parts)


def _take(whole: Any, rows: np.ndarray) -> Any:
    if np.array_equal(rows, np.arange(whole.shape[0])):
        return whole
    return take_rows(whole, rows) if isinstance(whole, QuantizedArray) else whole[rows]


def _coarsened(weight: Any, blocks: Sequence[tuple[int, int]]) -> Any:
    """Fusing and cutting repeat a shared scale. It is shared again, unless the user has made the copies differ."""
    if not isinstance(weight, QuantizedArray):
        return weight

    def coarsen(grid: Grid, block: tuple[int, int]) -> Grid:
        coarse = grid.coarsen(block)
        again = coarse.refine(weight.shape, grid.block).values
        return coarse if (again.shape, again.tobytes()) == (grid.values.shape, grid.values.tobytes()) else grid

    return weight.with_grids([coarsen(*each) for each in zip(weight.grids, blocks, strict=True)])
