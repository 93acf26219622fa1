"""Float arrays in memory, under any of the names and in any of the shapes that a Hugging Face file may have."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from checkpoints_convert.checkpoint import StoredTensor
from checkpoints_convert.errors import CheckpointError, some_of
from checkpoints_convert.families import FAMILIES
from checkpoints_convert.files.tensor_pool import RawTensor, TensorPool
from checkpoints_convert.formats.common.weight_format import Plain, take_float
from checkpoints_convert.formats.hf.matrices import MatrixReader
from checkpoints_convert.formats.hf.reader import ROTARY_BUFFERS
from checkpoints_convert.formats.hf.tensor_names import renamed
from checkpoints_convert.spec import ModelConfig, tensors


def read_arrays(
    label: str, arrays: Mapping[str, Any], config: ModelConfig, fetch: Callable[[str], Any]
) -> dict[str, StoredTensor]:
    """Those of a `Checkpoint`'s tensors that `arrays` hold, and any head, tied or not. `fetch` reads an array."""
    no_bytes = np.empty(0, np.uint8)
    raw = (
        RawTensor(name, label, np.dtype(array.dtype).name, tuple(array.shape), no_bytes, functools.partial(fetch, name))
        for name, array in arrays.items()
    )
    pool, family = TensorPool(label, renamed(raw, config)), FAMILIES[config.model_type]
    matrices = MatrixReader(pool, config, Plain())
    stored: dict[str, StoredTensor] = {}
    for tensor in dict.fromkeys((*tensors(config), config.head)):
        bias = f"{tensor.path}.bias"
        if not tensor.multiplies:
            stored |= {name: take_float(pool, name, tensor.shape) for name in (tensor.name, bias) if name in pool}
            continue
        if matrices.has(tensor, "weight"):
            stored[tensor.name] = matrices.weight(tensor).weight
        if matrices.has(tensor, "bias") and (found := matrices.bias(tensor._replace(biased=True))):
            stored[bias] = found
    pool.skip(f"{ROTARY_BUFFERS}|{family.skipped}|{family.spare(config)}")
    if pool.unused:
        raise CheckpointError(f"{label} has {some_of(pool.unused)}, for which this model has no place")
    return stored
