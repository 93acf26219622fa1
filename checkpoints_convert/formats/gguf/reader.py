"""The files of one GGUF model, read into a `Checkpoint`."""

import dataclasses
import re
from collections.abc import Iterator

import numpy as np
from jaxtyping import Int

from checkpoints_convert.checkpoint import Checkpoint, ModulePaths, StoredTensor
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.families import ollama
from checkpoints_convert.families.gguf_config import read_config
from checkpoints_convert.families.paths import GEMMA_PATHS, MIXTRAL_PATHS, family_paths
from checkpoints_convert.files.gguf_container import Header, map_tensors, read_header
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES, RawTensor, TensorPool
from checkpoints_convert.files.weight_file import WeightFile
from checkpoints_convert.formats.common import row_ranges
from checkpoints_convert.formats.common.generation import read_gguf_generation
from checkpoints_convert.formats.gguf.block_types import BLOCK_TYPES
from checkpoints_convert.formats.gguf.tensors import RowOrder, stored_tensor
from checkpoints_convert.modules import Module, expected_modules, fused_rows
from checkpoints_convert.spec import ModelConfig
from checkpoints_convert.tokenizers.vocabulary import end_token_ids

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
    **dict(zip(PATHS.shared_in, ("ffn_gate_shexp", "ffn_up_shexp"), strict=True)),
    PATHS.shared_out: "ffn_down_shexp",
    PATHS.shared_gate: "ffn_gate_inp_shexp",
    **{
        name: gguf_name
        for paths in (PATHS, MIXTRAL_PATHS)
        for name, gguf_name in zip(
            (paths.router, *paths.experts_in, paths.experts_out),
            ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"),
            strict=True,
        )
    },
}
GEMMA_NAMES = GGUF_NAMES | {
    GEMMA_PATHS.attention_out_norm: "post_attention_norm",
    GEMMA_PATHS.mlp_norm: "ffn_norm",
    GEMMA_PATHS.mlp_out_norm: "post_ffw_norm",
}
MATRIX_TYPES = (*FLOAT_TYPES, *BLOCK_TYPES)


def read_checkpoint(parts: list[WeightFile]) -> Checkpoint:
    # The first part is parsed last, so that it is the header still at hand for the tokenizer.
    headers = [read_header(file) for file in reversed(parts)][::-1]
    for number, header in enumerate(headers):
        _check_part(header, number, len(parts))
    metadata = ollama.completed(headers[0].metadata)
    pool = TensorPool(str(parts[0].path), (tensor for part in map(map_tensors, parts, headers) for tensor in part))
    config = read_config(metadata, pool)
    paths = family_paths(config)
    tensors = dict(entry for module in expected_modules(config, paths) for entry in _take_module(pool, module, config))
    if config.model_type == "gemma3":
        pool.skip(ollama.VISION_TENSORS)
    pool.check_all_used()
    return Checkpoint(config, tensors, paths, generation=read_gguf_generation(metadata, end_token_ids(metadata)))


def _check_part(header: Header, number: int, count: int) -> None:
    metadata = header.metadata
    found = metadata.get("split.no") or 0, metadata.get("split.count") or 1
    if found != (number, count):
        raise CheckpointError(
            f"{metadata.file} has split.no {found[0]} and split.count {found[1]}, but its name makes it part "
            f"{number + 1} of {count}; the parts of a split model must keep names like model-00001-of-00002.gguf"
        )


def gguf_stem(module: Module, paths: ModulePaths = PATHS) -> str:
    name = (GEMMA_NAMES if paths == GEMMA_PATHS else GGUF_NAMES)[module.name]
    return name if module.layer is None else f"blk.{module.layer}.{name}"


def _take_module(pool: TensorPool, module: Module, config: ModelConfig) -> Iterator[tuple[str, StoredTensor]]:
    paths = family_paths(config)
    path, stem = module.path(paths), gguf_stem(module, paths)
    if module.kind == "norm":
        yield f"{path}.weight", stored_tensor(pool.take(f"{stem}.weight", module.shape), None, None)
        return
    count = config.num_experts if module.kind == "experts" else 1
    rows, columns = module.shape[0] // count, module.shape[1]
    if module.kind == "experts" and f"{stem.removesuffix('_exps')}.0.weight" in pool:  # the first Mixtral files
        names = [f"{stem.removesuffix('_exps')}.{index}.weight" for index in range(count)]
        experts = {name: stored_tensor(pool.take(name, (rows, columns), MATRIX_TYPES), None, None) for name in names}
        yield f"{path}.weight", row_ranges.stack(experts)
        return

    stem, stored_rows, order = _location(pool, module, config, count)
    stored = {"weight": pool.take(f"{stem}.weight", (count, stored_rows, columns), MATRIX_TYPES)}
    needs_bias = config.model_type in ("qwen2", "qwen2moe") and module.name in PATHS.qkv
    if needs_bias or (module.kind == "linear" and module.layer is not None and f"{stem}.bias" in pool):
        stored["bias"] = pool.take(f"{stem}.bias", (stored_rows,))
    for leaf, tensor in stored.items():
        multiplier = _take_multiplier(pool, stem, count) if tensor.dtype == "NVFP4" else None
        flat = dataclasses.replace(tensor, shape=(count * stored_rows, columns)[: len(tensor.shape)])
        yield f"{path}.{leaf}", stored_tensor(flat, order, multiplier)


def _location(pool: TensorPool, module: Module, config: ModelConfig, count: int) -> tuple[str, int, RowOrder]:
    """The tensor that holds a matrix or `count` experts, the rows that it has for each, and which of all to take."""
    paths, rows = family_paths(config), module.shape[0] // count
    order = None
    if config.model_type == "llama" and module.name in paths.qkv[:2]:
        order = _halves_from_pairs(rows, config.head_dim)
    if fused := fused_rows(module, config, paths):
        name = "attn_qkv" if fused.kind == "qkv" else "ffn_gate_up_exps" if module.kind == "experts" else "ffn_up"
        fused_stem = f"blk.{module.layer}.{name}"
        # Only Phi keeps its gate in the tensor named "up".
        if f"{fused_stem}.weight" in pool and (name != "ffn_up" or config.model_type == "phi3"):
            within = fused.start + (np.arange(rows) if order is None else order)
            return fused_stem, fused.total, (np.arange(count)[:, None] * fused.total + within).ravel()
    return gguf_stem(module, paths), rows, order


def _take_multiplier(pool: TensorPool, stem: str, count: int) -> RawTensor | None:
    """NVFP4's scale for a whole matrix or expert. Inputs are not rounded in GGUF models, so theirs is skipped."""
    pool.skip(re.escape(f"{stem}.input_scale"))
    return pool.take(f"{stem}.scale", (count, 1)) if f"{stem}.scale" in pool else None


def _halves_from_pairs(rows: int, head_dim: int) -> Int[np.ndarray, " rows"]:
    """llama.cpp rotates adjacent rows of a head together. Hugging Face pairs a head's first half with its second."""
    return np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()
