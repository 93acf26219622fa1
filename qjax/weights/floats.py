"""A checkpoint's matrices as floats, with any adapters folded in."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from checkpoints_convert import Checkpoint, StoredTensor
from pallas_kernels import QuantizedArray
from qjax.model.mesh import on_host, outside_any_mesh
from qjax.model.origins import Loaded
from qjax.model.projections import Adapter

Stored = TypeVar("Stored", bound=Checkpoint)


def as_floats(checkpoint: Stored, model: Loaded, adapters: Mapping[str, Adapter]) -> Stored:
    """`checkpoint` is the model's own. What changes takes the model's dtype, when it is read. No input is rounded."""
    config, tensors = checkpoint.config, dict(checkpoint.tensors)
    if config.tie_word_embeddings and config.head.path in adapters:  # the embeddings stay as they are
        config = dataclasses.replace(config, tie_word_embeddings=False)
        tensors[config.head.name] = tensors[model.config.weight_name(config.head)]
    packed = {model.config.weight_name(each.tensor) for each in model.origins if each.scheme is not None}
    changes = dict.fromkeys(packed) | {f"{path}.weight": adapter for path, adapter in adapters.items()}
    for name, adapter in changes.items():
        tensors[name] = StoredTensor(
            model.dtype.name, functools.partial(_read, name, tensors[name], adapter, model.dtype)
        )
    return dataclasses.replace(checkpoint, config=config, tensors=tensors, input_schemes={})


@outside_any_mesh
def _read(name: str, stored: StoredTensor, adapter: Adapter | None, dtype: np.dtype) -> np.ndarray:
    factors = adapter and (adapter.scale * on_host(adapter.lora_b.get_value()), on_host(adapter.lora_a.get_value()))
    weight, is_finite = _summed(stored.read(), factors, dtype)
    if not is_finite:
        raise ValueError(f"{name} has values that are not finite in {dtype.name}. Use dtype='bfloat16' or 'float32'.")
    return np.asarray(weight)


@functools.partial(jax.jit, static_argnames="dtype")
def _summed(weight: Any, factors: tuple[Any, Any] | None, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    values = weight.dequantize() if isinstance(weight, QuantizedArray) else weight.astype(jnp.float32)
    if factors is not None:
        values += jnp.matmul(*factors, precision="highest", preferred_element_type=jnp.float32)
    return values.astype(dtype), jnp.isfinite(values.astype(dtype)).all()
