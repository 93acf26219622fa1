"""Tensor parallelism: which part of each projection a device holds, and running the parts together.

Each device has a decoder of its own share of the heads and of the MLP's width. Those are joined leaf by
leaf along the first axis, which copies nothing, and `jax.shard_map` cuts them apart again. This way no
leaf's layout matters. Embeddings, norms and the head are whole on every device.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from checkpoints_convert.errors import UnsupportedError
from checkpoints_convert.model_config import ModelConfig
from pallas_kernels import QuantizedArray
from pallas_kernels.backends import default_device
from pallas_kernels.quantizers import InputQuantizer
from pallas_kernels.rearrange import slice_columns, take_rows
from qjax.model.linear import Weight

MODEL_AXIS = "model"
CUT, WHOLE = PartitionSpec(MODEL_AXIS), PartitionSpec()


@dataclasses.dataclass(frozen=True)
class Shard:
    """Device `index` of `count` along the mesh's model axis. One device is the trivial case."""

    index: int = 0
    count: int = 1

    @property
    def axis_name(self) -> str | None:
        return MODEL_AXIS if self.count > 1 else None

    def for_kv_heads(self, kv_heads: int) -> "Shard":
        """With more devices than KV heads, neighbours hold the same head."""
        copies = max(1, self.count // kv_heads)
        return Shard(self.index // copies, self.count // copies)

    def of_outputs(self, weight: Weight) -> Weight:
        """This device's rows of a column-parallel weight, or its entries of a bias."""
        if self.count == 1:
            return weight
        rows = np.arange(*self._bounds(weight.shape[0]))
        return take_rows(weight, rows) if isinstance(weight, QuantizedArray) else weight[rows]

    def of_inputs(self, weight: Weight, inputs: InputQuantizer | None, path: str) -> Weight:
        """This device's columns of a row-parallel weight."""
        if self.count == 1:
            return weight
        start, stop = self._bounds(weight.shape[1])
        if isinstance(weight, QuantizedArray) and weight.column_order is not None:
            raise UnsupportedError(f"{path} has act-order, which runs only with tensor_parallel_size=1.")
        if inputs is not None and (stop - start) % (inputs.scheme.group_size or 1):
            raise UnsupportedError(
                f"{path} rounds its input in groups of {inputs.scheme.group_size}, which tensor_parallel_size="
                f"{self.count} would cut: each device gets {stop - start} columns. Use fewer devices."
            )
        return slice_columns(weight, start, stop) if isinstance(weight, QuantizedArray) else weight[:, start:stop]

    def _bounds(self, size: int) -> tuple[int, int]:
        return size // self.count * self.index, size // self.count * (self.index + 1)


def make_mesh(config: ModelConfig, size: int) -> Mesh | None:
    """The first `size` local devices, or None for one."""
    if size == 1:
        return None
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    possible = [
        n
        for n in range(1, heads + 1)
        if heads % n == 0 and config.intermediate_size % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)
    ]
    if size not in possible:
        raise ValueError(
            f"tensor_parallel_size={size} does not divide this model's heads and MLP. Use one of {possible}."
        )
    devices = jax.local_devices(backend=default_device().platform)
    if size > len(devices):
        raise ValueError(f"tensor_parallel_size={size} needs that many devices, and JAX sees {len(devices)}.")
    return Mesh(np.array(devices[:size]), (MODEL_AXIS,))


def join(shards: Sequence[Any], mesh: Mesh) -> Any:
    """One pytree from each device's own."""

    def join_leaves(*leaves: jax.Array) -> jax.Array:
        shape = (len(leaves) * len(leaves[0]), *leaves[0].shape[1:]) if leaves[0].ndim else ()
        placed = jax.device_put(list(leaves), list(mesh.devices.flat))
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, _spec(leaves[0])), placed)

    return jax.tree.map(join_leaves, *shards)


def on_each_device(mesh: Mesh | None, function: Callable[..., Any], model: Any, cache: Any, *arguments: Any) -> Any:
    """`function(model, cache, *arguments) -> (result, cache)`, with each device's own model and cache."""
    return function(model, cache, *arguments) if mesh is None else _mapped(mesh, function, model, cache, *arguments)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _mapped(mesh: Mesh, function: Callable[..., Any], model: Any, cache: Any, *arguments: Any) -> Any:
    specs = (jax.tree.map(_spec, model), CUT, *(WHOLE for _ in arguments))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=(WHOLE, CUT), check_vma=False)
    return mapped(model, cache, *arguments)


def _spec(leaf: jax.Array) -> PartitionSpec:
    return CUT if leaf.ndim else WHOLE
