"""Whether a model and its cache fit: from headers before the weights are read, and exactly afterwards."""

import dataclasses
import gc
import math
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh
from rich.filesize import decimal

from checkpoints_convert import Checkpoint
from pallas_kernels import PAGE_SIZE, default_device
from qjax.engine import hosts, memory
from qjax.engine.adapters import stated_room
from qjax.engine.capacity import Capacity, bytes_to_hold, plan_capacity
from qjax.engine.memory import MAX_SHARE_OF_FREE, Memory
from qjax.model import Decoder
from qjax.model.banks import Room
from qjax.model.sharding import possible_counts
from qjax.model.state import Pool
from qjax.weights import ModelOptions
from qjax.weights.banks import bank_types
from qjax.weights.estimates import FLOAT_SOURCES, pools_for, weight_bytes

_SUGGESTED_QUANTIZATIONS = ("w8a16", "w4a16")
_ABOUT_AS_MUCH = 1.03


@dataclasses.dataclass(frozen=True, kw_only=True)
class CacheOptions:
    """The options of `load` that size the cache. With `take_free_memory`, its default size is all that is free."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    kv_cache_bytes: int | None = None
    take_free_memory: bool = False
    enable_prefix_caching: bool = True
    max_loras: int | None = None
    max_lora_rank: int | None = None


def refuse_what_cannot_fit(checkpoint: Checkpoint, options: ModelOptions, wanted: CacheOptions) -> None:
    """Reads no weights. Its sizes err on the small side, so that it never refuses what would fit."""
    try:
        _plan_from_headers(checkpoint, options, wanted)
    except ValueError:
        gc.collect()  # An earlier model may be waiting in a reference cycle.
    else:
        return
    _plan_from_headers(checkpoint, options, wanted)


def plan_cache(
    model: Decoder,
    wanted: CacheOptions,
    checkpoint: Checkpoint,
    options: ModelOptions,
    foreseen: Capacity | None = None,
) -> Capacity:
    """The capacity for a model that is on its devices, or for an outline. Every process of a mesh gets the same.

    What was `foreseen` for its outline stands if about as much is free. Steps are compiled for a capacity, and what a
    load leaves in use varies by run.
    """
    free = free_beside(model, stated_room(wanted.max_loras, wanted.max_lora_rank))

    def plan(free: int) -> Capacity:
        return _plan(free, model.device, model.pools, checkpoint, options, wanted)

    if foreseen and foreseen.pools == model.pools and foreseen.nbytes <= plan(int(free * _ABOUT_AS_MUCH)).nbytes:
        return foreseen
    return plan(free)


def free_beside(model: Decoder, room: Room | None) -> int:
    """The bytes that a model or an outline leaves on each device, with banks for adapters. Those must fit."""

    def to_come(tree: object) -> int:
        outlined = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.ShapeDtypeStruct))
        return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in outlined)

    devices = [model.device] if model.mesh is None else model.mesh.local_devices
    free = _agreed_free_bytes(devices, model.mesh) - to_come(model)
    if room is None:
        return free
    # An adapter that is on its way to a slot takes as much as one more.
    if (banks := to_come(bank_types(model, room._replace(slots=room.slots + 1)))) > free:
        raise ValueError(
            f"Room for {room.slots} adapters of rank {room.rank} takes {decimal(banks)}, and {decimal(free)} is free. "
            "Use fewer or smaller ones, and give max_loras and max_lora_rank, so that the KV cache leaves them room."
        )
    return free - banks


def _plan_from_headers(checkpoint: Checkpoint, options: ModelOptions, wanted: CacheOptions) -> None:
    devices = _local_devices(options)
    free, weights = _agreed_free_bytes(devices, options.mesh), weight_bytes(checkpoint, options)
    if _least_bytes(checkpoint, options) <= free:
        _plan(free - weights, devices[0], pools_for(checkpoint, options), checkpoint, options, wanted)
        return
    where = devices[0].device_kind if options.model_devices == 1 else f"each {devices[0].device_kind} device"
    page_bytes = bytes_to_hold(pools_for(checkpoint, options), 1)
    fitting = ", or ".join(_options_that_fit(checkpoint, options, wanted, free))
    raise ValueError(
        f"This model does not fit: its weights take at least {decimal(weights)} on {where}, its KV cache takes "
        f"{decimal(page_bytes)} for every {PAGE_SIZE} tokens, and {decimal(free)} is free. "
        + (f"It would fit with {fitting}. " if fitting else "Use a checkpoint with fewer bits, or more devices. ")
        + "If another model is still loaded, close() it first."
        + (" XLA_PYTHON_CLIENT_MEM_FRACTION sets JAX's share of a GPU." if devices[0].platform == "gpu" else "")
    )


def _plan(
    free: int,
    device: jax.Device,
    pools: tuple[Pool, ...],
    checkpoint: Checkpoint,
    options: ModelOptions,
    wanted: CacheOptions,
) -> Capacity:
    capacity = plan_capacity(
        Memory.of(free, checkpoint.config, on_host=device.platform == "cpu", take_free=wanted.take_free_memory),
        pools,
        model_context=checkpoint.config.max_position_embeddings,
        max_model_len=wanted.max_model_len,
        max_num_seqs=wanted.max_num_seqs,
        kv_cache_bytes=wanted.kv_cache_bytes,
        fp8_pools=pools_for(checkpoint, dataclasses.replace(options, kv_cache_dtype="fp8")),
    )
    return dataclasses.replace(capacity, reuses_prefixes=wanted.enable_prefix_caching)


def _options_that_fit(checkpoint: Checkpoint, options: ModelOptions, wanted: CacheOptions, free: int) -> Iterator[str]:
    def fits(changed: ModelOptions) -> bool:
        return _least_bytes(checkpoint, changed, wanted.max_model_len or PAGE_SIZE) <= free

    if all(tensor.source in FLOAT_SOURCES for tensor in checkpoint.tensors.values()):
        for name in _SUGGESTED_QUANTIZATIONS:
            if fits(dataclasses.replace(options, quantization=name)):
                yield f"quantization={name!r}"
    if fits(dataclasses.replace(options, dtype="bfloat16")):
        yield "dtype='bfloat16'"
    if options.mesh is None and (platform := default_device().platform) != "cpu":
        sizes = [size for size in possible_counts(checkpoint.config) if size <= jax.local_device_count(platform)]
        if sizes := [size for size in sizes if fits(dataclasses.replace(options, tensor_parallel_size=size))]:
            yield f"tensor_parallel_size={sizes[0]}"


def _least_bytes(checkpoint: Checkpoint, options: ModelOptions, context: int = PAGE_SIZE) -> float:
    cache = bytes_to_hold(pools_for(checkpoint, options), context)
    return weight_bytes(checkpoint, options) + cache / MAX_SHARE_OF_FREE


def _local_devices(options: ModelOptions) -> list[jax.Device]:
    if options.mesh is not None:
        return list(options.mesh.local_devices)
    if options.tensor_parallel_size == 1:
        return [default_device()]
    return list(jax.local_devices(backend=default_device().platform)[: options.tensor_parallel_size])


def _agreed_free_bytes(devices: list[jax.Device], mesh: Mesh | None) -> int:
    return int(hosts.gather(mesh, np.array([memory.free_bytes(devices)], np.int64)).min())
