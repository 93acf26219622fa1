"""Writing a checkpoint as a saved model."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from checkpoints_convert.checkpoint import Checkpoint
from checkpoints_convert.files.repository import open_folder
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.formats.common.generation import write_generation
from checkpoints_convert.formats.saved.arrays import ArrayWriter
from checkpoints_convert.formats.saved.config import write_config, write_kv_scales
from checkpoints_convert.formats.saved.folder import VERSION, replace_model
from checkpoints_convert.formats.saved.reader import HEAD_PREFIX, TOKENIZER_FOLDER, SavedCheckpoint, from_manifest
from checkpoints_convert.formats.saved.schemes import write_inputs
from checkpoints_convert.formats.saved.tensors import write_tensor
from checkpoints_convert.spec import ModelConfig, MtpConfig, tensors

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def write_checkpoint(folder: Path, checkpoint: SavedCheckpoint, tokenizer: "PreTrainedTokenizerBase | None") -> None:
    """Reads the checkpoint's tensors one at a time."""

    def write_data(data: Path) -> dict[str, Any]:
        if tokenizer is not None:
            tokenizer.save_pretrained(data / TOKENIZER_FOLDER)
        arrays = ArrayWriter(data)
        weights = _write_weights(checkpoint, arrays)
        if checkpoint.open_head is not None:
            head = _renamed(checkpoint.open_head(), MtpConfig.of(checkpoint.config))
            weights["head"] = _write_weights(head, arrays, HEAD_PREFIX)
        arrays.flush()
        description = {
            "version": VERSION,
            **write_config(checkpoint.config),
            "options": dict(checkpoint.options),
            "generation": write_generation(checkpoint.generation),
            "kv_scales": write_kv_scales(checkpoint.kv_scales),
            **weights,
            "arrays": arrays.index,
        }
        # What could not be loaded must not replace an earlier save.
        from_manifest(Settings(json.loads(json.dumps(description)), "the model to save"), open_folder(data))
        return description

    replace_model(folder, write_data)


def _write_weights(checkpoint: Checkpoint, arrays: ArrayWriter, prefix: str = "") -> dict[str, Any]:
    return {
        "inputs": {path: write_inputs(inputs) for path, inputs in checkpoint.input_schemes.items()},
        "tensors": {name: write_tensor(prefix + name, tensor, arrays) for name, tensor in checkpoint.tensors.items()},
    }


def _renamed(head: Checkpoint, config: ModelConfig) -> Checkpoint:
    """Each source names a head's tensors in its own way. A save has one way, so that it need not list them."""
    names: dict[str, str] = {}
    for old, new in zip(tensors(head.config), tensors(config), strict=True):
        names |= {old.path: new.path, old.name: new.name, f"{old.path}.bias": f"{new.path}.bias"}
    stored = {names[name]: tensor for name, tensor in head.tensors.items()}
    return Checkpoint(config, stored, {names[path]: inputs for path, inputs in head.input_schemes.items()})
