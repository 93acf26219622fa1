"""Models of real sizes with no weights in them, for lowering and for counting bytes."""

from unittest import mock

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, SingleDeviceSharding

from checkpoints_convert import random_checkpoint
from qjax.model import mesh
from qjax.model.sharding import MODEL_AXIS
from qjax.summary import LayerSummary
from qjax.weights import ModelOptions, build
from qjax.weights import loader as weights


class TracedDevices(mesh.Devices):
    def whole(self, tree):
        return jax.tree.map(jnp.asarray, tree)

    def each(self, part):
        if self.mesh is None:
            return self.whole(part(self.first))
        return mesh.PerDevice(jax.tree.map(lambda leaf: jnp.stack([leaf] * self.first.count), part(self.first)))


def abstract_model(config, format, **options):
    """Its leaves are `jax.ShapeDtypeStruct`s, placed as a load would place them."""
    checkpoint, options = random_checkpoint(config, format), ModelOptions(**{"dtype": "bfloat16"} | options)
    undescribed = LayerSummary(format, "xla", None, None, None, (0, 0), 0)
    with (
        mock.patch.object(build, "Devices", TracedDevices),
        mock.patch.object(build.ReadAhead, "take", lambda _, name: checkpoint.tensors[name].read()),
        mock.patch.object(weights.LayerSummary, "of", lambda *_, **__: undescribed),
        mock.patch.object(mesh, "compiler_options", lambda: None),
    ):
        model = jax.eval_shape(lambda: build.build_model(checkpoint, options)[0])

    def place(node):
        if model.mesh is None:
            sharding = SingleDeviceSharding(jax.devices()[0])
        else:
            is_cut = isinstance(node, mesh.PerDevice)
            sharding = NamedSharding(model.mesh, mesh.cut_along(model.mesh, MODEL_AXIS) if is_cut else mesh.WHOLE)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), node)

    return jax.tree.map(place, model, is_leaf=lambda node: isinstance(node, mesh.PerDevice))
