"""LoRA adapters over packed weights, in PEFT's files."""

import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from checkpoints_convert import LowRank, read_adapter, some_of, write_adapter
from qjax import checks
from qjax.model import Decoder
from qjax.model.mesh import on_host, outside_any_mesh
from qjax.model.projections import Adapter
from qjax.transforms.arguments import check_key, check_model
from qjax.weights import ModelOptions, build_model
from qjax.weights.adapters import adapters_of, with_adapters, with_stored_adapter
from qjax.weights.saving import folder_path, merged_checkpoint, refuse_nan, with_saved_options

__all__ = ["add", "load", "merge", "save"]


def add(
    model: Decoder,
    rank: int = 16,
    alpha: float = 32,
    targets: str | Sequence[str] | None = None,
    *,
    key: PRNGKeyArray,
) -> Decoder:
    """A model that shares this one's weights, and whose only `nnx.Param`s are new adapters. They start as no change.

    Args:
        rank: The adapters' inner size.
        alpha: A weight changes by `alpha / rank` times the product of its adapter's two factors.
        targets: The linear layers to adapt, by the last parts of their paths: "q_proj", "0.mlp.up_proj" or "lm_head".
            By default all but the head and routers.
        key: Draws the first factor.
    """
    check_model(model)
    rank, key = checks.integer("rank", rank, minimum=1), check_key(key)
    alpha = checks.number("alpha", alpha, above=0)
    if adapters_of(model):
        raise ValueError("This model already has an adapter. Add one to the model that it was made from.")
    shapes = {path: module.shapes[index][1] for path, module, index in model.projections()}
    adapters = {}
    for index, path in enumerate(_targeted(model, targets)):
        rows, columns = shapes[path]
        bound = columns**-0.5  # as PEFT starts them
        first = jax.random.uniform(jax.random.fold_in(key, index), (rank, columns), jnp.float32, -bound, bound)
        adapters[path] = Adapter(first, jnp.zeros((rows, rank), jnp.float32), alpha / rank)
    return with_adapters(model, adapters)


def save(model: Decoder, folder: str | os.PathLike[str]) -> None:
    """Writes the model's adapter for `load` and PEFT, replacing any in the folder. Other files there are kept.

    If it is killed at any point, the folder holds the earlier adapter or this one.
    """
    check_model(model)
    path = folder_path(folder)
    if not (adapters := adapters_of(model)):
        raise ValueError("This model has no adapter to save. Make one with qjax.lora.add.")
    if path.exists() and not path.is_dir():
        raise ValueError(f"{path} exists and is not a folder.")
    refuse_nan(adapters, "adapter")
    changes = {
        name: LowRank(on_host(each.lora_a.get_value()), on_host(each.lora_b.get_value()), each.scale)
        for name, each in adapters.items()
    }
    write_adapter(path, changes, model.config)


def load(model: Decoder, source: str | os.PathLike[str], *, revision: str | None = None) -> Decoder:
    """A model that shares this one's weights, with the adapter from a folder or a Hub id in place of any it has."""
    check_model(model)
    return with_stored_adapter(model, read_adapter(source, revision))


@outside_any_mesh
def merge(model: Decoder) -> Decoder:
    """A model with float weights of its own, in this one's dtype and on its devices, and the adapter folded into them.

    It rounds no inputs. Its cache is this model's, so it can be assigned to `llm.model`.
    """
    check_model(model)
    checkpoint = merged_checkpoint(model)
    options = ModelOptions(
        dtype=model.dtype,
        backend=model.target,
        mesh=model.mesh,
        tensor_axis=model.axes.tensor,
        data_axis=model.axes.data,
    )
    with jax.default_device(model.device):
        merged = build_model(checkpoint, with_saved_options(options, checkpoint))
    merged.num_tokens = model.num_tokens
    return merged


def _targeted(model: Decoder, targets: str | Sequence[str] | None) -> list[str]:
    if targets is None:  # PEFT refuses some families' routers, and has no place for a GGUF file's halves of kv_b_proj
        linears = (origin.tensor for origin in model.origins if origin.tensor.kind == "linear")
        return [each.path for each in linears if each.role not in ("latent.k_up", "latent.v_up")]
    paths = [path for path, _, _ in model.projections()]
    names = [targets] if isinstance(targets, str) else targets
    if not isinstance(names, list | tuple | set | frozenset) or not names or not all(isinstance(n, str) for n in names):
        raise checks.refusal("targets", "a list of layer names", targets)
    matches = {name: {path for path in paths if f".{path}".endswith(f".{name}")} for name in names}
    if unknown := [name for name, found in matches.items() if not found]:
        known = some_of({path.rpartition(".")[2] for path in paths}, limit=16)
        raise ValueError(f"targets names {some_of(unknown)}, but this model's linear layers are {known}.")
    return [path for path in paths if any(path in found for found in matches.values())]
