"""The files of one GGUF model, read into a `Checkpoint`."""

import re
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from checkpoints_convert.checkpoint import Checkpoint, GenerationDefaults, ModulePaths, StoredTensor
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.gguf.block_types import BLOCK_TYPES
from checkpoints_convert.gguf.config import read_config
from checkpoints_convert.gguf.container import Header, map_tensors, read_header
from checkpoints_convert.gguf.tensors import stored_tensor
from checkpoints_convert.gguf.vocabulary import end_token_ids
from checkpoints_convert.model_config import ModelConfig
from checkpoints_convert.modules import Module, expected_modules
from checkpoints_convert.tensor_pool import FLOAT_TYPES, RawTensor, TensorPool
from checkpoints_convert.weight_file import WeightFile

PATHS = ModulePaths()
GGUF_NAMES = {
    PATHS.embed_tokens: "token_embd",
    PATHS.final_norm: "output_norm",
    PATHS.lm_head: "output",
    PATHS.attention_norm: "attn_norm",
    **dict(zip(PATHS.qkv, ("attn_q", "attn_k", "attn_v"), strict=True)),
    PATHS.q_norm: "attn_q_norm",
    PATHS.k_norm: "attn_k_norm",
    PATHS.attention_out: "attn_output",
    PATHS.mlp_norm: "ffn_norm",
    **dict(zip(PATHS.mlp_in, ("ffn_gate", "ffn_up"), strict=True)),
    PATHS.mlp_out: "ffn_down",
}


def read_checkpoint(parts: list[WeightFile]) -> Checkpoint:
    # The first part is parsed last, so that it is the header still at hand for the tokenizer.
    headers = [read_header(file) for file in reversed(parts)][::-1]
    for number, header in enumerate(headers):
        _check_part(header, number, len(parts))
    metadata = headers[0].metadata
    pool = TensorPool(str(parts[0].path), (tensor for part in map(map_tensors, parts, headers) for tensor in part))
    config = read_config(metadata, pool)
    tensors = dict(entry for module in expected_modules(config, PATHS) for entry in _take_module(pool, module, config))
    pool.check_all_used()
    return Checkpoint(config, tensors, PATHS, generation=GenerationDefaults(end_token_ids(metadata)))


def _check_part(header: Header, number: int, count: int) -> None:
    metadata = header.metadata
    found = metadata.get("split.no") or 0, metadata.get("split.count") or 1
    if found != (number, count):
        raise CheckpointError(
            f"{metadata.file} has split.no {found[0]} and split.count {found[1]}, but its name makes it part "
            f"{number + 1} of {count}; the parts of a split model must keep names like model-00001-of-00002.gguf"
        )


def gguf_stem(module: Module) -> str:
    return GGUF_NAMES[module.name] if module.layer is None else f"blk.{module.layer}.{GGUF_NAMES[module.name]}"


def _take_module(pool: TensorPool, module: Module, config: ModelConfig) -> Iterator[tuple[str, StoredTensor]]:
    stem = gguf_stem(module)
    weight_types = FLOAT_TYPES if module.kind == "norm" else (*FLOAT_TYPES, *BLOCK_TYPES)
    stored = {"weight": pool.take(f"{stem}.weight", module.shape, weight_types)}
    needs_bias = config.model_type == "qwen2" and module.name in PATHS.qkv
    if needs_bias or (module.kind == "linear" and module.layer is not None and f"{stem}.bias" in pool):
        stored["bias"] = pool.take(f"{stem}.bias", module.shape[:1])
    interleaved = config.model_type == "llama" and module.name in PATHS.qkv[:2]
    order = _halves_from_pairs(module.shape[0], config.head_dim) if interleaved else None
    for leaf, tensor in stored.items():
        multiplier = _take_multiplier(pool, stem) if tensor.dtype == "NVFP4" else None
        yield f"{module.path(PATHS)}.{leaf}", stored_tensor(tensor, order, multiplier)


def _take_multiplier(pool: TensorPool, stem: str) -> RawTensor | None:
    """NVFP4's scale for the whole matrix. Inputs are not rounded in GGUF models, so theirs is skipped."""
    pool.skip(re.escape(f"{stem}.input_scale"))
    return pool.take(f"{stem}.scale", (1, 1)) if f"{stem}.scale" in pool else None


def _halves_from_pairs(rows: int, head_dim: int) -> Int[np.ndarray, " rows"]:
    """llama.cpp rotates adjacent rows of a head together. Hugging Face pairs a head's first half with its second."""
    return np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
