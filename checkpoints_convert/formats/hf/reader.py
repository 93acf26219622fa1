"""A Hugging Face repository, read into a `Checkpoint`."""

import dataclasses

import numpy as np

from checkpoints_convert.checkpoint import Checkpoint
from checkpoints_convert.families import FAMILIES, read_hf_config
from checkpoints_convert.files.local import read_json
from checkpoints_convert.files.repository import Repository
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.shards import read_tensors
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES, RawTensor, TensorPool
from checkpoints_convert.formats.common.generation import read_generation_defaults
from checkpoints_convert.formats.hf.drafters import own_head
from checkpoints_convert.formats.hf.kv_scales import take_kv_scales
from checkpoints_convert.formats.hf.matrices import take_tensors
from checkpoints_convert.formats.hf.methods import choose_format
from checkpoints_convert.formats.hf.tensor_names import renamed
from checkpoints_convert.spec import ModelConfig, tensors

# Old releases of transformers saved these buffers, which follow from the config.
ROTARY_BUFFERS = r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)"
# Matrices are compared piece by piece, which takes little memory and stops at the first difference.
COMPARED_PIECES = 256


def read_checkpoint(repository: Repository) -> Checkpoint:
    settings = read_json(*repository.fetch("config.json"))
    config = read_hf_config(settings)
    weight_format = choose_format(settings, repository)
    generation = read_generation_defaults(settings, _generation_settings(repository), config.vocab_size)

    # Only now that the config has been accepted are the weights downloaded.
    raw_tensors = renamed(read_tensors(repository), config)
    if config.tie_word_embeddings:
        raw_tensors, config = _settle_tied_head(raw_tensors, config)
    pool = TensorPool(repository.label, raw_tensors)
    stored, input_schemes = take_tensors(pool, config, weight_format)
    kv_scales = take_kv_scales(pool, config, weight_format.fp8_cache)
    pool.skip(ROTARY_BUFFERS)
    family = FAMILIES[config.model_type]
    pool.skip(f"{family.skipped}|{family.spare(config)}")
    pool.check_all_used()
    if config.dtype is None:
        norm = next(each for each in tensors(config) if each.kind == "norm")
        config = dataclasses.replace(config, dtype=stored[norm.name].source)
    return Checkpoint(config, stored, input_schemes, kv_scales, generation, own_head(pool, config, weight_format))


def _generation_settings(repository: Repository) -> Settings:
    name = "generation_config.json"
    return read_json(*repository.fetch(name)) if name in repository else Settings({}, name)


def _settle_tied_head(raw: list[RawTensor], config: ModelConfig) -> tuple[list[RawTensor], ModelConfig]:
    """A tied matrix may be stored under either name or both. A head that differs, as a quantized one does, is kept."""
    names = config.names
    head = [tensor for tensor in raw if tensor.name.startswith(f"{names['lm_head']}.")]
    embedding = [tensor for tensor in raw if tensor.name.startswith(f"{names['embed_tokens']}.")]
    others = [tensor for tensor in raw if tensor not in head]
    if not head or (len(head) == len(embedding) == 1 and _are_equal(*head, *embedding)):
        return others, config
    if not embedding and len(head) == 1:
        return [*others, dataclasses.replace(head[0], name=f"{names['embed_tokens']}.weight")], config
    return raw, dataclasses.replace(config, tie_word_embeddings=False)


def _are_equal(a: RawTensor, b: RawTensor) -> bool:
    """Every row counts: a head may have been trained for a few added tokens alone."""
    if a.shape != b.shape or len(a.shape) != 2 or a.dtype != b.dtype or a.dtype not in FLOAT_TYPES:
        return False
    if a.data is None:  # only headers were read
        return True
    bits = f"u{np.dtype(a.dtype).itemsize}"
    pieces = (np.array_split(each.array().view(bits), COMPARED_PIECES) for each in (a, b))
    return all(map(np.array_equal, *pieces))
