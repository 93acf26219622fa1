"""A function of a model as a `jax.export` program, which runs without qjax."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from qjax.compiling.recipe import KERNEL_CALLS
from qjax.model import Decoder
from qjax.transforms.arguments import check_model
from qjax.transforms.generation import Generation


def export(
    function: Callable[..., Any], model: Decoder, *arguments: Any, platforms: Sequence[str] | None = None
) -> tuple[jax.export.Exported, list[jax.Array]]:
    """Exports `function(model, *arguments)`, and gives the program and the model's weights as a flat list.

    Run it as `exported.call(weights, *arguments)`. A `Generation` comes back as a dict of its fields.

    Args:
        arguments: Arrays, or `jax.ShapeDtypeStruct`s, of the shapes that the program will take.
        platforms: As in `jax.export.export`. By default the current one, for which the weights are laid out.
    """
    check_model(model)
    weights, structure = jax.tree.flatten(model)

    def is_generation(node: object) -> bool:
        return isinstance(node, Generation)

    def over_flat_weights(weights: list[jax.Array], *arguments: Any) -> Any:
        result = function(jax.tree.unflatten(structure, weights), *arguments)
        return jax.tree.map(lambda node: node._asdict() if is_generation(node) else node, result, is_leaf=is_generation)

    exporter = jax.export.export(jax.jit(over_flat_weights), platforms=platforms, disabled_checks=KERNEL_CALLS)
    return exporter(weights, *arguments), weights
