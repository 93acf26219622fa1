"""Putting LoRA adapters on a decoder, and finding them there."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from checkpoints_convert import LowRank, StoredAdapter, UnsupportedError
from pallas_kernels import QuantizedArray
from qjax.model.decoder import Decoder
from qjax.model.projections import Adapter
from qjax.weights.export import unfused_tensors


def adapters_of(model: Decoder) -> dict[str, Adapter]:
    found = {path: module.adapters[index] for path, module, index in model.projections()}
    return {path: adapter for path, adapter in found.items() if adapter is not None}


def with_adapters(model: Decoder, adapters: Mapping[str, Adapter]) -> Decoder:
    """A model that shares this one's weights, and has these adapters and no others."""
    model, placed = jax.tree.map(lambda leaf: leaf, model), model.replicate(dict(adapters))
    for path, module, index in model.projections():
        module.adapters = (*module.adapters[:index], placed.get(path), *module.adapters[index + 1 :])
    return model


def with_stored_adapter(model: Decoder, stored: StoredAdapter) -> Decoder:
    changes = fitted_changes(model, stored)
    adapters = {path: Adapter(jnp.asarray(each.a), jnp.asarray(each.b), each.scale) for path, each in changes.items()}
    return with_adapters(model, adapters)


def fitted_changes(model: Decoder, stored: StoredAdapter) -> dict[str, LowRank]:
    """By the paths of `model.projections`, once the adapter is found to be made for this model."""
    changes = stored.fitted_to(model.config)
    for path, copy in stored.base_weights.items():
        if not _is_own_weight(model, path, copy.array()):
            raise UnsupportedError(
                f"{stored.label} holds its own {path}, which differs from this model's. It was made for another "
                "model, or that matrix was resized or trained; if so, merge the adapter with PEFT."
            )
    return changes


def _is_own_weight(model: Decoder, path: str, matrix: np.ndarray) -> bool:
    """Whether each row of the head or the embedding is that of `matrix`, but for its rounding."""
    tensors = unfused_tensors(model)
    own = tensors.get(f"{path}.weight", tensors[model.config.weight_name(model.config.head)]).read()
    if own.shape != matrix.shape:
        return False
    values, share = (own.dequantize(), 0.5) if isinstance(own, QuantizedArray) else (own, 2**-7)
    ours, theirs = np.asarray(values, np.float32), np.asarray(matrix, np.float32)
    sizes = np.linalg.norm(theirs, axis=1)
    # Rows of unused tokens may be so small that rounding loses them.
    return bool((np.linalg.norm(ours - theirs, axis=1) <= share * np.maximum(sizes, np.median(sizes))).all())
