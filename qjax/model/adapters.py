"""Putting LoRA adapters on a decoder, and finding them there."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from checkpoints_convert.peft import StoredAdapter
from qjax.model.decoder import Decoder
from qjax.model.mesh import Devices
from qjax.model.projections import Adapter


def weight_shapes(model: Decoder) -> dict[str, tuple[int, int]]:
    """The linear layers that can take an adapter, by their paths."""
    return {path: module.shapes[index][1] for path, module, index in model.projections()}


def adapters_of(model: Decoder) -> dict[str, Adapter]:
    found = {path: module.adapters[index] for path, module, index in model.projections()}
    return {path: adapter for path, adapter in found.items() if adapter is not None}


def with_adapters(model: Decoder, adapters: Mapping[str, Adapter]) -> Decoder:
    """A model that shares this one's weights, and has these adapters and no others."""
    model, placed = jax.tree.map(lambda leaf: leaf, model), Devices(model.mesh).whole(dict(adapters))
    for path, module, index in model.projections():
        module.adapters = (*module.adapters[:index], placed.get(path), *module.adapters[index + 1 :])
    return model


def with_stored_adapter(model: Decoder, stored: StoredAdapter) -> Decoder:
    changes = stored.fitted_to(model.config.model_type, weight_shapes(model))
    adapters = {path: Adapter(jnp.asarray(each.a), jnp.asarray(each.b), each.scale) for path, each in changes.items()}
    return with_adapters(model, adapters)
