"""A decoder's parameters as a checkpoint has them: unfused, uncut, and in no kernel's layout."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from checkpoints_convert import StoredTensor, expected_modules
from pallas_kernels import Grid, InputQuantizer, Norm, QuantizedArray, concatenate_columns, concatenate_rows, take_rows
from qjax.model.decoder import Decoder
from qjax.model.linear import QuantizedLinear, Weight
from qjax.model.mesh import PerDevice, every_part, on_host
from qjax.model.mlps.experts import Mixture, StackedLinear
from qjax.model.projections import ColumnParallel, RowParallel

_canonical = jax.jit(QuantizedArray.canonical)


def unfused_tensors(model: Decoder) -> dict[str, StoredTensor]:
    """Every parameter by its full name. Each comes to the host only when it is read."""
    tensors, paths, layers = {}, model.paths, dict(model.origins)
    heights = {module.path(paths): module.shape[0] for module in expected_modules(model.config, paths)}

    def add(name: str, array: Any) -> None:
        if array is not None:
            tensors[name] = StoredTensor(array.dtype.name, functools.partial(on_host, array))

    for path, table in ((paths.embed_tokens, model.embed_tokens), (paths.embed_positions, model.embed_positions)):
        if table is not None:
            held = _described(table)
            source = f"{held.scheme.bits}-bit" if isinstance(held, QuantizedArray) else held.dtype.name
            tensors[f"{path}.weight"] = StoredTensor(source, functools.partial(_whole_table, table, heights[path]))
    for path, module, index in model.projections():
        layer, is_tied = layers[path], path == paths.lm_head and model.embed_tokens is None
        if isinstance(module, ColumnParallel):
            read = functools.partial(_from_rows, module, index, "weight", layer.blocks)
            has_bias = _described(_holder(module, index)[0]).bias is not None
            add(f"{path}.bias", _from_rows(module, index, "bias", ()) if has_bias else None)
        else:
            assert isinstance(module, RowParallel)
            read = functools.partial(_from_columns, module, layer.blocks)
            add(f"{path}.bias", module.bias)
        tensors[f"{paths.embed_tokens if is_tied else path}.weight"] = StoredTensor(layer.source, read, layer.sparsity)
    for path, stack, part in _stacks(model):
        layer = layers[path]
        read = functools.partial(_from_stack, stack, part, heights[path], layer.blocks)
        tensors[f"{path}.weight"] = StoredTensor(layer.source, read, layer.sparsity)
    for path, norm in _norms(model):
        if norm is not None:
            add(f"{path}.weight", norm.weight)
            add(f"{path}.bias", norm.bias)
    return tensors


def without_codes(model: Decoder) -> Decoder:
    """A copy on the host of the scales and other small arrays. Its matrices are zeros that take no memory."""

    def hollow(leaf: Any) -> np.ndarray:
        return np.broadcast_to(np.zeros((), leaf.dtype), leaf.shape)

    def copy(path: tuple[Any, ...], leaf: Any) -> np.ndarray:
        names = [getattr(key, "name", None) for key in path]
        is_floats = names[-1] in ("weight", "embed_tokens", "embed_positions") or names[-2:] == [
            "embed_tokens",
            "stacked",
        ]
        return hollow(leaf) if is_floats or "planes" in names else on_host(leaf)

    return jax.tree.map_with_path(copy, model)


def input_schemes(model: Decoder) -> dict[str, InputQuantizer]:
    schemes = {}
    for path, module, index in model.projections():
        if isinstance(module, ColumnParallel):
            inputs = _parts(_holder(module, index)[0], "inputs")[0]
        else:
            assert isinstance(module, RowParallel)
            inputs = module.inputs
        if inputs is not None:
            schemes[path] = inputs
    for path, stack, _ in _stacks(model):
        if _described(stack).inputs is not None:
            count = model.config.num_experts
            schemes[path] = jax.tree.map(
                lambda *runs, count=count: np.concatenate(runs)[:count], *_parts(stack, "inputs")
            )
    return schemes


def kv_scales(model: Decoder) -> list[np.ndarray | None]:
    """For each layer, [kv_heads, 2] or None."""

    def whole(parts: Sequence[Any]) -> np.ndarray:
        heads = np.concatenate(parts)
        return heads[:: len(heads) // model.config.num_key_value_heads]

    formats = [layer.mixer.kv_format for layer in model.layers]
    return [None if each.scales is None else whole(every_part(each.scales)) for each in formats]


def _norms(model: Decoder) -> Iterator[tuple[str, Norm | None]]:
    paths = model.paths
    for index, layer in enumerate(model.layers):
        prefix = f"{paths.layers}.{index}."
        yield prefix + paths.attention_norm, layer.mixer_norm
        yield from zip((prefix + paths.q_norm, prefix + paths.k_norm), layer.mixer.norms or (), strict=False)
        yield prefix + paths.mlp_norm, layer.mlp_norm
        yield prefix + paths.attention_out_norm, layer.mixer.contract.norm
        yield prefix + paths.mlp_out_norm, None if isinstance(layer.mlp, Mixture) else layer.mlp.contract.norm
    yield paths.final_norm, model.final_norm


def _stacks(model: Decoder) -> Iterator[tuple[str, StackedLinear, int]]:
    """Each stack of experts: its path, the module that holds it, and its place there."""
    for index, layer in enumerate(model.layers):
        for stack in (*layer.mlp.expand, layer.mlp.contract) if isinstance(layer.mlp, Mixture) else ():
            for part, name in enumerate(_described(stack).names):
                yield f"{model.paths.layers}.{index}.{name}", stack, part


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


def _holder(module: ColumnParallel, index: int) -> tuple[QuantizedLinear, slice]:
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
    linear, run = _holder(module, index)
    parts = [_take(part, np.arange(run.start, run.stop)) for part in _parts(linear, field)]
    if module.rows is None:
        return _coarsened(parts[0], blocks)
    rows = np.concatenate([each[index] for each in every_part(module.rows)])
    return _coarsened(_take(_stacked(parts), np.unique(rows, return_index=True)[1]), blocks)


def _from_columns(module: RowParallel, blocks: Sequence[tuple[int, int]]) -> Weight:
    parts = _parts(module.linear, "weight")
    if module.columns is None:
        return parts[0]
    if not isinstance(parts[0], QuantizedArray):
        return np.concatenate(parts, axis=1)
    order = np.concatenate(every_part(module.columns))
    is_plain = np.array_equal(order, np.arange(len(order)))
    return _coarsened(dataclasses.replace(concatenate_columns(parts), column_order=None if is_plain else order), blocks)


def _from_stack(stack: StackedLinear, part: int, height: int, blocks: Sequence[tuple[int, int]]) -> Any:
    stacking = _described(stack).stacking
    size = stacking.experts * stacking.rows
    runs = [_take(weight, np.arange(part * size, (part + 1) * size)) for weight in _parts(stack, "weight")]
    return _coarsened(_take(_stacked(runs), np.arange(height)), blocks)


def _whole_table(table: Weight, height: int) -> Any:
    return _take(_stacked(_on_host(table)), np.arange(height))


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
