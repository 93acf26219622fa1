"""A decoder's parameters as a checkpoint has them: unfused, and in no kernel's layout. It undoes `build_model`."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from checkpoints_convert.checkpoint import ModulePaths, StoredTensor
from pallas_kernels import QuantizedArray
from pallas_kernels.grid import Grid
from pallas_kernels.quantizers import InputQuantizer
from pallas_kernels.rearrange import take_rows
from qjax.model.decoder import Decoder
from qjax.model.layers import Norm
from qjax.model.linear import QuantizedLinear, Weight
from qjax.summary import LayerSummary

_canonical = jax.jit(QuantizedArray.canonical)


def unfused_tensors(model: Decoder, paths: ModulePaths, layers: Mapping[str, LayerSummary]) -> dict[str, StoredTensor]:
    """Every parameter by its full name. Each comes to the host only when it is read."""
    tensors = {}

    def add(name: str, array: Weight | None) -> None:
        if array is not None:
            source = f"{array.scheme.bits}-bit" if isinstance(array, QuantizedArray) else array.dtype.name
            tensors[name] = StoredTensor(source, functools.partial(_on_host, array))

    add(f"{paths.embed_tokens}.weight", model.embed_tokens)
    add(f"{paths.embed_positions}.weight", model.embed_positions)
    for path, linear, rows in _projections(model, paths, layers):
        layer, is_tied = layers[path], path == paths.lm_head and model.embed_tokens is None
        read = functools.partial(_cut, linear.weight, rows, layer.blocks)
        tensors[f"{paths.embed_tokens if is_tied else path}.weight"] = StoredTensor(layer.source, read, layer.sparsity)
        add(f"{path}.bias", None if linear.bias is None else np.array(linear.bias)[rows])
    for path, norm in _norms(model, paths):
        if norm is not None:
            add(f"{path}.weight", norm.weight)
            add(f"{path}.bias", norm.bias)
    return tensors


def input_schemes(model: Decoder, paths: ModulePaths, layers: Mapping[str, LayerSummary]) -> dict[str, InputQuantizer]:
    return {path: linear.inputs for path, linear, _ in _projections(model, paths, layers) if linear.inputs is not None}


def _projections(
    model: Decoder, paths: ModulePaths, layers: Mapping[str, LayerSummary]
) -> Iterator[tuple[str, QuantizedLinear, slice]]:
    """Each of the checkpoint's linear layers, with the layer that holds it and its rows there."""

    def within(linears: Sequence[QuantizedLinear], *names: str) -> Iterator[tuple[str, QuantizedLinear, slice]]:
        remaining = iter(names)
        for linear in linears:
            stop = 0
            while stop < linear.weight.shape[0]:
                path = next(remaining)
                start, stop = stop, stop + layers[path].shape[0]
                yield path, linear, slice(start, stop)

    yield from within([model.lm_head], paths.lm_head)
    if model.project_in is not None and model.project_out is not None:
        yield from within([model.project_in, model.project_out], paths.project_in, paths.project_out)
    for index, layer in enumerate(model.layers):
        linears = [*layer.attention.qkv.parts, layer.attention.out, *layer.mlp.expand.parts, layer.mlp.contract]
        names = (*paths.qkv, paths.attention_out, *paths.mlp_in, paths.mlp_out)
        yield from within(linears, *(f"{paths.layers}.{index}.{name}" for name in names))


def _norms(model: Decoder, paths: ModulePaths) -> Iterator[tuple[str, Norm | None]]:
    for index, layer in enumerate(model.layers):
        prefix = f"{paths.layers}.{index}."
        yield prefix + paths.attention_norm, layer.attention_norm
        yield prefix + paths.q_norm, layer.attention.q_norm
        yield prefix + paths.k_norm, layer.attention.k_norm
        yield prefix + paths.mlp_norm, layer.mlp_norm
    yield paths.final_norm, model.final_norm


def _on_host(weight: Weight) -> QuantizedArray | np.ndarray:
    if isinstance(weight, QuantizedArray) and weight.layout is not None:
        weight = _canonical(weight)
    # An array keeps any host copy that is made of it. Fetching a copy's leaves no second model in host memory.
    return jax.device_get(jax.device_put(weight, may_alias=False))


def _cut(fused: Weight, rows: slice, blocks: Sequence[tuple[int, int]]) -> QuantizedArray | np.ndarray:
    whole = _on_host(fused)
    if rows == slice(0, whole.shape[0]):
        return whole
    if not isinstance(whole, QuantizedArray):
        return whole[rows]
    part = take_rows(whole, np.arange(rows.start, rows.stop))
    if len(blocks) != len(part.grids):  # `llm.model` was replaced by one with another scheme
        return part
    return part.with_grids([_coarsened(*each, part.shape) for each in zip(part.grids, blocks, strict=True)])


def _coarsened(grid: Grid, block: tuple[int, int], shape: tuple[int, int]) -> Grid:
    """Fusing repeats a shared scale for each row. It is shared again, unless the user has since made rows differ."""
    coarse = grid.coarsen((block[0], grid.block[1]))
    return coarse if coarse.refine(shape, grid.block).values.tobytes() == grid.values.tobytes() else grid
