"""A model with new float weights, each stored as the one that it replaces."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from checkpoints_convert import Checkpoint, CheckpointError, StoredTensor, read_arrays, some_of
from pallas_kernels import Grid, InputQuantizer, QuantizedArray, Scheme, quantize, restacked, stackable
from qjax import checks
from qjax.model.decoder import Decoder
from qjax.model.mesh import Devices, on_host, outside_any_mesh
from qjax.model.origins import Origin
from qjax.weights.adapters import adapters_of, with_adapters
from qjax.weights.build import build_block, build_ends
from qjax.weights.export import input_schemes, kv_scales, unfused_tensors
from qjax.weights.loader import WeightLoader
from qjax.weights.options import FP8_CACHES, ModelOptions
from qjax.weights.read_ahead import ReadAhead

_MX_GROUP = 32


class _InTurn(ReadAhead):
    """Reads in this thread, and only what is taken. The hosts of a mesh must exchange arrays in one order."""

    def take(self, name: str) -> Any:
        return self._read(name)


@outside_any_mesh
def with_weights(model: Decoder, tree: Any) -> Decoder:
    """Loads again each layer of which `tree` has a tensor, and shares the others. `model` stays as it is."""
    if model.config.dtype is None:
        raise ValueError(
            "A model from a GGUF file cannot take new weights: its tensors differ from Hugging Face's, and qjax does "
            "not make its block types. Load the float checkpoint with quantization=."
        )
    with jax.default_device(model.device):
        tensors, given = unfused_tensors(model), _given(model, tree)
        if unknown := given.keys() - tensors.keys():
            raise ValueError(f"The tree has {some_of(unknown)}, for which this model has no place.")
        layers = set()
        for origin in model.origins:
            for name, own in ((model.config.weight_name(origin.tensor), origin), (f"{origin.tensor.path}.bias", None)):
                if name in given:
                    tensors[name] = _stored_as(name, given[name], tensors[name].source, own)
                    layers.add(origin.tensor.layer)
        return jax.block_until_ready(_reloaded(model, tensors, layers))


def _given(model: Decoder, tree: Any) -> dict[str, StoredTensor]:
    """By the names of `unfused_tensors`."""
    leaves = [
        (jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"), leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]
    if not leaves or not leaves[0][0]:
        raise checks.refusal("The tree", "a dict of arrays by their Hugging Face names, flat or nested", tree)
    for name, leaf in leaves:
        if not isinstance(leaf, jax.Array | np.ndarray) or isinstance(leaf, jax.core.Tracer):
            raise ValueError(f"{name} must be a JAX or NumPy array, and not a traced one; got {type(leaf).__name__}.")
    if twice := [name for name, count in collections.Counter(name for name, _ in leaves).items() if count > 1]:
        raise ValueError(f"The tree has {some_of(twice)} twice.")
    arrays, config = dict(leaves), model.config
    # Given a device and not its sharding, JAX would leave a mesh's explicit axes in an array's type.
    alone = jax.device_put(np.int32(0), model.device).sharding

    @functools.lru_cache(maxsize=2)  # for the parts of a fused matrix, and the experts of a stack
    def fetch(name: str) -> Any:
        """A copy, since the trainer may donate or overwrite its own. Experts are taken apart on the host."""
        array = arrays[name]
        if isinstance(array, jax.Array) and array.is_fully_addressable and array.ndim < 3:
            return jax.device_put(array, alone, may_alias=False)
        return np.array(on_host(array))

    try:
        given = read_arrays("The tree", arrays, config, fetch)
    except CheckpointError as error:
        raise ValueError(f"{error}.") from None
    if (own := config.weight_name(config.head)) != config.head.name and config.head.name in given:
        head: Any = given.pop(config.head.name)
        table: Any = given.setdefault(own, head)
        if table is not head and not jnp.array_equal(table.read(), head.read(), equal_nan=True):
            raise ValueError(f"This model's {config.head.name} and {own} are one matrix, but the tree's differ.")
    return given


def _stored_as(name: str, new: StoredTensor, source: str, origin: Origin | None) -> StoredTensor:
    """A bias has no `origin`, and its `source` is its type."""
    dtypes, scheme = ((np.dtype(source),), None) if origin is None else (origin.dtypes, origin.scheme)
    if scheme is not None and len(dtypes) > 1 and (scheme.type, scheme.bits) != ("float", 4):
        raise ValueError(f"{name} is stored as {source}, with nested scales that qjax does not make.")
    # Integers' scales are searched for in the type of their weights.
    dtype = dtypes[0] if scheme is None or scheme.type == "int" else np.dtype(np.float32)

    def read() -> Any:
        values, is_finite = _cast(new.read(), dtype)
        if not is_finite:
            raise ValueError(f"{name} has NaN, infinity, or values that overflow {dtype.name}. Nothing was changed.")
        if origin is None or scheme is None:
            return values
        experts = origin.tensor.experts if origin.tensor.kind == "experts" else None
        return _quantized(values, scheme, dtypes, experts, "minmax" not in source)

    return StoredTensor(source.removesuffix(" gptq"), read)


@functools.partial(jax.jit, static_argnums=1)
def _cast(array: Float[Array, "..."], dtype: np.dtype) -> tuple[Float[Array, "..."], Bool[Array, ""]]:
    # Without the barrier, XLA may test the values before they are narrowed.
    cast = jax.lax.optimization_barrier(array.astype(dtype))
    return cast, jnp.isfinite(cast).all()


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _quantized(
    w: Float[Array, "N K"], scheme: Scheme, dtypes: tuple[np.dtype, ...], experts: int | None, search: bool
) -> QuantizedArray:
    """With scales of these `dtypes`. NVFP4 and the MX formats round weights by the rules that they have for inputs."""
    if experts is not None:
        each = w.reshape(experts, -1, w.shape[1])
        return restacked(jax.lax.map(lambda own: stackable(_quantized(own, scheme, dtypes, None, search)), each))
    dynamic = dataclasses.replace(scheme, dynamic=True)
    if len(dtypes) == 2:
        peak = jnp.abs(w).max()
        outer = jnp.where(peak > 0, 448 * scheme.code_range[1] / peak, 1)
        rounded = InputQuantizer(dynamic, outer).round(w)
        packed = QuantizedArray.from_codes(rounded.codes, (rounded.scale * outer).astype(dtypes[1]), scheme)
        return dataclasses.replace(
            packed, scale=(Grid(outer.reshape(1, 1), packed.shape), *packed.scale), scale_divides=True
        )
    if (scheme.type, scheme.group_size, dtypes[0]) == ("float", _MX_GROUP, jnp.bfloat16):
        packed = InputQuantizer(dynamic, power_of_two="mx").round(w).packed(scheme)
    else:
        packed = quantize(w, scheme, search=search)
    return dataclasses.replace(packed, scale=tuple(Grid(g.values.astype(dtypes[0]), g.block) for g in packed.scale))


def _reloaded(model: Decoder, tensors: Mapping[str, StoredTensor], layers: set[int | None]) -> Decoder:
    """None among the `layers` is all that lies outside them."""
    caches = [mixer.kv_format for mixer in model.attention.values()]
    scales = kv_scales(model) if any(cache.scales is not None for cache in caches) else None
    cache = next((name for name, dtype in FP8_CACHES.items() if caches and caches[0].dtype == dtype), "model")
    options = ModelOptions(dtype=model.dtype, kv_cache_dtype=cache, backend=model.target)
    checkpoint = Checkpoint(model.config, tensors, input_schemes(model), scales)
    with _InTurn(checkpoint.tensors, None, on_host=model.mesh is not None) as reader:
        load = WeightLoader(checkpoint, options, Devices(model.mesh, model.axes), reader)
        new = jax.tree.map(lambda leaf: leaf, model)
        for index in sorted(index for index in layers if index is not None):
            new.layers[index] = build_block(load, index)
        if None in layers:
            new = build_ends(load, new.layers)
    new.origins, new.num_tokens = load.origins(new, kept=model.origins), model.num_tokens
    return with_adapters(new, adapters_of(model))
