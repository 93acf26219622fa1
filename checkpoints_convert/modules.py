"""The modules that a config calls for, and the shapes of their weights."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from checkpoints_convert.checkpoint import ModulePaths
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.model_config import ModelConfig


class Module(NamedTuple):
    """`name` is the module's entry in `ModulePaths`. `layer` is None outside the layers."""

    name: str
    kind: Literal["linear", "embedding", "positions", "norm"]
    shape: tuple[int, ...]
    layer: int | None = None

    def path(self, paths: ModulePaths) -> str:
        return self.name if self.layer is None else f"{paths.layers}.{self.layer}.{self.name}"


def expected_modules(config: ModelConfig, paths: ModulePaths) -> Iterator[Module]:
    width = config.hidden_size
    embedding_width = config.word_embed_proj_dim or width
    yield Module(paths.embed_tokens, "embedding", (config.vocab_size, embedding_width))
    if config.word_embed_proj_dim is not None:
        yield Module(paths.project_in, "linear", (width, embedding_width))
        yield Module(paths.project_out, "linear", (embedding_width, width))
    if config.rope_frequencies is None:
        rows = config.max_position_embeddings + config.position_offset
        yield Module(paths.embed_positions, "positions", (rows, width))
    for layer in range(config.num_hidden_layers):
        yield from (module._replace(layer=layer) for module in _layer_modules(config, paths))
    if config.final_norm:
        yield Module(paths.final_norm, "norm", (width,))
    if not config.tie_word_embeddings:
        yield Module(paths.lm_head, "linear", (config.vocab_size, embedding_width))


def _layer_modules(config: ModelConfig, paths: ModulePaths) -> Iterator[Module]:
    width, query_width = config.hidden_size, config.num_attention_heads * config.head_dim
    key_width = config.num_key_value_heads * config.head_dim
    yield Module(paths.attention_norm, "norm", (width,))
    for name, rows in zip(paths.qkv, (query_width, key_width, key_width), strict=True):
        yield Module(name, "linear", (rows, width))
    if config.qk_norm:
        yield from (Module(name, "norm", (config.head_dim,)) for name in (paths.q_norm, paths.k_norm))
    yield Module(paths.attention_out, "linear", (width, query_width))
    yield Module(paths.mlp_norm, "norm", (width,))
    yield from (Module(name, "linear", (config.intermediate_size, width)) for name in paths.mlp_in)
    yield Module(paths.mlp_out, "linear", (width, config.intermediate_size))


def check_heads(heads: int, kv_heads: int, head_dim: int, file: str) -> None:
    if heads % kv_heads:
        raise CheckpointError(f"{file}: {heads} attention heads cannot share {kv_heads} key/value heads evenly")
    # The upper limit keeps a damaged size from allocating a huge table of rotary frequencies.
    if head_dim % 2 or not 0 < head_dim <= 4096:
        raise CheckpointError(f"{file}: the head size is {head_dim}, but must be even and between 2 and 4096")
