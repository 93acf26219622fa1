"""A drafter's tensors: in a repository of its own, or beside its model's."""

import dataclasses
import re
from collections.abc import Callable

import numpy as np

from checkpoints_convert.checkpoint import Checkpoint
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.families import FAMILIES
from checkpoints_convert.families.drafters import read_drafter_config
from checkpoints_convert.files.local import read_json
from checkpoints_convert.files.repository import Repository
from checkpoints_convert.files.shards import read_tensors
from checkpoints_convert.files.tensor_pool import RawTensor, TensorPool
from checkpoints_convert.formats.common.weight_format import WeightFormat
from checkpoints_convert.formats.hf.matrices import take_tensors
from checkpoints_convert.formats.hf.methods import choose_format
from checkpoints_convert.spec import AssistantConfig, DrafterConfig, ModelConfig

# These serve training, or shorten drafts under load, which the engine decides by itself.
_UNUSED = r"t2d|d2t|verifier_.*|confidence_head\..*|.*\.rotary_emb\..*"


def own_head(pool: TensorPool, model: ModelConfig, weight_format: WeightFormat) -> Callable[[], Checkpoint] | None:
    config = FAMILIES[model.model_type].own_head(model)
    if config is None or not any(name.startswith(f"{config.names['draft.join']}.") for name in pool.names):
        return None
    return lambda: Checkpoint(config, *take_tensors(pool, config, weight_format))


def read_drafter(repository: Repository, target: ModelConfig) -> Checkpoint | None:
    """None for an ordinary model."""
    settings = read_json(*repository.fetch("config.json"))
    if (config := read_drafter_config(settings, target)) is None:
        return None
    weight_format, raw = choose_format(settings, repository), list(map(_in_floats, read_tensors(repository)))
    is_assistant = isinstance(config, AssistantConfig)
    pool = TensorPool(repository.label, raw if is_assistant else map(_renamed, raw))
    if not is_assistant:
        config = _with_what_it_has(config, pool)
    checkpoint = Checkpoint(config, *take_tensors(pool, config, weight_format))
    pool.skip(rf"{_UNUSED}|lm_head\.weight|model\.embed_tokens\.weight")  # a tied matrix may be there twice
    pool.check_all_used()
    return checkpoint


def _renamed(tensor: RawTensor) -> RawTensor:
    return dataclasses.replace(tensor, name=re.sub(r"^midlayer\.", "layers.0.", tensor.name.removeprefix("model.")))


def _in_floats(tensor: RawTensor) -> RawTensor:
    """Tables of token ids become parameters like any other. float32 holds them exactly."""
    if not tensor.name.endswith(("d2t", "token_ordering")):
        return tensor
    return tensor.derive("float32", tensor.shape, lambda: tensor.array().astype(np.float32))


def _with_what_it_has(config: DrafterConfig, pool: TensorPool) -> DrafterConfig:
    has_embeddings, has_head = (any(n.startswith(m) for n in pool.names) for m in ("embed_tokens.", "lm_head."))
    is_narrowed = config.head_rows != config.vocab_size
    if config.hidden_size != config.target_width and not (has_embeddings and has_head):
        raise CheckpointError(f"{pool.label} differs in width from this model, so it needs embed_tokens and lm_head")
    head_rows = config.head_rows if has_head or is_narrowed else None
    return dataclasses.replace(config, has_embeddings=has_embeddings, head_rows=head_rows, maps_tokens=is_narrowed)
