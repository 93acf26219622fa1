"""The modules that a config calls for, and the shapes of their weights."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from checkpoints_convert.checkpoint import ModulePaths
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.spec import ModelConfig

# These limits keep a damaged count from allocating a huge table.
MOST_LAYERS = MOST_EXPERTS = 4096


class Module(NamedTuple):
    """`name` is the module's entry in `ModulePaths`. `layer` is None outside the layers.

    A "router" is a small linear layer that weighs experts. The shape of "experts" is that of their stack.
    """

    name: str
    kind: Literal["linear", "embedding", "positions", "norm", "router", "experts"]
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
        yield from (module._replace(layer=layer) for module in _layer_modules(config, paths, layer))
    if config.final_norm:
        yield Module(paths.final_norm, "norm", (width,))
    if not config.tie_word_embeddings:
        yield Module(paths.lm_head, "linear", (config.vocab_size, embedding_width))


def _layer_modules(config: ModelConfig, paths: ModulePaths, layer: int) -> Iterator[Module]:
    width, query_width = config.hidden_size, config.num_attention_heads * config.head_dim
    key_width = config.num_key_value_heads * config.head_dim
    yield Module(paths.attention_norm, "norm", (width,))
    for name, rows in zip(paths.qkv, (query_width, key_width, key_width), strict=True):
        yield Module(name, "linear", (rows, width))
    if config.qk_norm:
        yield from (Module(name, "norm", (config.head_dim,)) for name in (paths.q_norm, paths.k_norm))
    yield Module(paths.attention_out, "linear", (width, query_width))
    if config.output_norms:
        yield from (Module(name, "norm", (width,)) for name in (paths.attention_out_norm, paths.mlp_out_norm))
    yield Module(paths.mlp_norm, "norm", (width,))
    if not config.has_experts(layer):
        yield from _mlp(paths.mlp_in, paths.mlp_out, width, config.intermediate_size)
        return
    yield Module(paths.router, "router", (config.num_experts, width))
    for module in _mlp(paths.experts_in, paths.experts_out, width, config.moe_intermediate_size):
        yield Module(module.name, "experts", (config.num_experts * module.shape[0], module.shape[1]))
    if config.shared_expert_intermediate_size:
        yield Module(paths.shared_gate, "router", (1, width))
        yield from _mlp(paths.shared_in, paths.shared_out, width, config.shared_expert_intermediate_size)


def _mlp(names_in: tuple[str, ...], name_out: str, width: int, inner_width: int) -> Iterator[Module]:
    yield from (Module(name, "linear", (inner_width, width)) for name in names_in)
    yield Module(name_out, "linear", (width, inner_width))


class FusedRows(NamedTuple):
    """Where a module's rows start among the `total` of a fused matrix. For experts, those of each expert."""

    kind: Literal["qkv", "gate_up"]
    start: int
    total: int


def fused_rows(module: Module, config: ModelConfig, paths: ModulePaths) -> FusedRows | None:
    """Its place in a file that fuses q, k and v, or gate and up. None if it is none of those."""
    if module.name in paths.qkv:
        heads = (config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads)
        before = heads[: paths.qkv.index(module.name)]
        return FusedRows("qkv", sum(before) * config.head_dim, sum(heads) * config.head_dim)
    for names, rows in ((paths.mlp_in, config.intermediate_size), (paths.experts_in, config.moe_intermediate_size)):
        if config.gated_mlp and module.name in names:
            return FusedRows("gate_up", names.index(module.name) * rows, 2 * rows)
    return None


def layers_where(settings: Settings, count_key: str, holds: Callable[[int], bool]) -> tuple[int, ...]:
    if settings.count(count_key) > MOST_LAYERS:
        raise settings.invalid(count_key, f"at most {MOST_LAYERS}")
    return tuple(filter(holds, range(settings.count(count_key))))


def window_fields(size: int | None, layers: tuple[int, ...]) -> dict[str, Any]:
    return {"sliding_window": size, "windowed_layers": layers} if size and layers else {}


def check_experts(count: int, chosen: int, file: str) -> None:
    if not 0 < chosen <= count <= MOST_EXPERTS:
        raise CheckpointError(
            f"{file}: cannot choose {chosen} of {count} experts, of which there may be {MOST_EXPERTS}"
        )


def check_heads(heads: int, kv_heads: int, head_dim: int, file: str) -> None:
    if heads % kv_heads:
        raise CheckpointError(f"{file}: {heads} attention heads cannot share {kv_heads} key/value heads evenly")
    # The upper limit keeps a damaged size from allocating a huge table of rotary frequencies.
    if head_dim % 2 or not 0 < head_dim <= 4096:
        raise CheckpointError(f"{file}: the head size is {head_dim}, but must be even and between 2 and 4096")
