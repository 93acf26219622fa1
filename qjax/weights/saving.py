"""A loaded model as a saved folder."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from checkpoints_convert import (
    Checkpoint,
    GenerationDefaults,
    KVScales,
    SavedCheckpoint,
    check_destination,
    check_hf_destination,
    write_checkpoint,
    write_hf_folder,
)
from qjax import checks
from qjax.model import Decoder
from qjax.model.mesh import outside_any_mesh
from qjax.model.origins import Loaded
from qjax.weights.adapters import adapters_of
from qjax.weights.export import input_schemes, kv_scales, unfused_tensors
from qjax.weights.floats import as_floats
from qjax.weights.options import ModelOptions

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# A name that ends in one of these asks for a file in that format.
FILE_SUFFIXES = (".gguf", ".ggml", ".safetensors", ".bin", ".pt", ".pth", ".onnx", ".npz", ".h5", ".pkl", ".zip")

_is_finite = jax.jit(lambda array: jnp.isfinite(array).all())


def folder_path(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise checks.refusal("folder", "a path", folder)
    path = Path(os.path.expanduser(folder))
    if path.suffix.lower() in FILE_SUFFIXES and not path.is_dir():
        raise ValueError(f"{path} names a {path.suffix} file, but qjax saves to a folder. Give a folder's name.")
    return path


def destination(folder: str | os.PathLike[str], format: str = "qjax") -> Path:
    """The path of a folder that a model may be saved to."""
    if format not in ("qjax", "hf"):
        raise checks.refusal("format", "'qjax' or 'hf'", format)
    (check_hf_destination if format == "hf" else check_destination)(path := folder_path(folder))
    return path


@outside_any_mesh
def refuse_nan(tree: Any, what: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if jnp.issubdtype(leaf.dtype, jnp.floating) and not _is_finite(leaf):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise ValueError(f"This {what} holds NaN or infinity, in {name}. Nothing was saved or replaced.")


def save(
    folder: Path,
    model: Decoder,
    tokenizer: "PreTrainedTokenizerBase | None",
    defaults: GenerationDefaults,
    format: str = "qjax",
    dequantize: bool = False,
    head: Loaded | None = None,
) -> None:
    """`head` is the model's own, for drafting."""
    dequantize = checks.flag("dequantize", dequantize)
    if model.mesh is not None and model.mesh.is_multi_process:
        raise ValueError("A model that spans hosts cannot be saved. Convert it on one host: any mesh loads the result.")
    if adapters_of(model):
        raise ValueError(
            "This model has a LoRA adapter, which llm.save does not store. Write it alone with qjax.lora.save, or fold "
            "it into the weights: with llm.model = qjax.lora.merge(llm.model), or qjax convert --adapter."
        )
    refuse_nan(model, "model")
    refuse_nan(head, "model's head for drafting")
    checkpoint = dataclasses.replace(_checkpoint_of(model), generation=defaults)
    if dequantize:
        checkpoint = dataclasses.replace(as_floats(checkpoint, model, {}), kv_scales=None)
    if head is not None:
        checkpoint = dataclasses.replace(checkpoint, open_head=functools.partial(_checkpoint_of_head, head, dequantize))
    if format == "qjax":
        write_checkpoint(folder, checkpoint, tokenizer)
    else:
        own = model.config.dtype if checkpoint.options["dtype"] == "auto" else None
        config = dataclasses.replace(checkpoint.config, dtype=own or model.dtype.name)
        write_hf_folder(folder, dataclasses.replace(checkpoint, config=config), tokenizer)


def merged_checkpoint(model: Decoder) -> SavedCheckpoint:
    """Float weights with the model's adapter folded in, each worked out when it is read."""
    if not (adapters := adapters_of(model)):
        raise ValueError("This model has no adapter to merge. Make one with qjax.lora.add, or load one.")
    refuse_nan(adapters, "adapter")
    return as_floats(_checkpoint_of(model), model, adapters)


def with_saved_options(options: ModelOptions, checkpoint: Checkpoint) -> ModelOptions:
    """For a saved model, an option left at "auto" means what the model was saved with."""
    saved = checkpoint.options if isinstance(checkpoint, SavedCheckpoint) else {}
    chosen: dict[str, Any] = {name: saved[name] for name in saved if getattr(options, name) == "auto"}
    return dataclasses.replace(options, **chosen)


def _checkpoint_of(model: Decoder) -> SavedCheckpoint:
    tensors, inputs = unfused_tensors(model), input_schemes(model)
    return SavedCheckpoint(model.config, tensors, inputs, _kv_scales(model), options=_options(model))


def _checkpoint_of_head(head: Loaded, dequantize: bool) -> Checkpoint:
    checkpoint = Checkpoint(head.config, unfused_tensors(head), input_schemes(head))
    return as_floats(checkpoint, head, {}) if dequantize else checkpoint


def _kv_scales(model: Decoder) -> KVScales | None:
    """An e4m3 cache always gets scales, and a plain one none, so that "auto" chooses the same cache again."""
    caches = (mixer.kv_format for mixer in model.attention.values())
    return (
        kv_scales(model) if any(each.scales is not None or each.dtype == jnp.float8_e4m3fn for each in caches) else None
    )


def _options(model: Decoder) -> dict[str, str]:
    """Only a departure from "auto" is kept, so that a model converted on a CPU does not run in float32 on a GPU."""
    is_automatic = model.dtype == ModelOptions().activation_dtype(model.config.dtype)
    is_e5m2 = any(mixer.kv_format.dtype == jnp.float8_e5m2 for mixer in model.attention.values())
    return {
        "dtype": "auto" if is_automatic else model.dtype.name,
        "kv_cache_dtype": "fp8_e5m2" if is_e5m2 else "auto",
    }
