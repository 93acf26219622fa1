"""DeepSeek-V3, and its kin: Kimi K2, Moonlight and GLM-4.7-Flash."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from checkpoints_convert.families.common import gguf, hf, hf_rope, rope
from checkpoints_convert.families.common.family import VISION, Architecture, Family, changed, wrapped
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.spec import (
    LARGEST_HEAD,
    Dense,
    DrafterConfig,
    Experts,
    Groups,
    Latent,
    LayerSpec,
    ModelConfig,
    MtpConfig,
    Norms,
)

_NAMES = {f"shared.{role}": f"mlp.shared_experts.{role}_proj" for role in ("gate", "up", "down")}
_SIGMOID = 2


def _with_experts(config: ModelConfig, experts: Experts, shared: int, is_sparse: Callable[[int], bool]) -> ModelConfig:
    """The `shared` experts are one MLP."""
    dense = Dense(shared * experts.size, experts.activation) if shared else None
    return changed(config, is_sparse, mlp=dataclasses.replace(experts, shared=dense, weighs_shared=False)).named(_NAMES)


def _read(settings: Settings) -> ModelConfig:
    heads, rotated = settings.count("num_attention_heads"), settings.count("qk_rope_head_dim")
    if rotated > LARGEST_HEAD:
        raise settings.invalid("qk_rope_head_dim", f"at most {LARGEST_HEAD}")
    neutral = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "num_key_value_heads": heads}
    settings.refuse_changed(neutral | {"index_topk": None})  # which is V3.2's sparse attention
    scaled, scaling, sharper = hf_rope.read_rope(settings, rotated), hf_rope.scaling_of(settings), 1.0
    if scaling.get(hf_rope.kind_key(scaling)) not in (None, "default") and scaling.get("mscale_all_dim"):
        sharper = rope.yarn_magnitude(scaling.positive("factor"), scaling.positive("mscale_all_dim"))
    mixer = Latent(
        heads,
        settings.count("kv_lora_rank"),
        still := settings.count("qk_nope_head_dim"),
        settings.count("v_head_dim"),
        scaled.rope,
        sharper**2 / (still + rotated) ** 0.5,
        settings.count("q_lora_rank", None),
        interleaved=settings.flag("rope_interleave", False),
        bias=settings.flag("attention_bias", False),
    )
    dense = Dense(settings.count("intermediate_size"), hf.activation(settings))
    layer = LayerSpec(mixer, dense, Norms(settings.positive("rms_norm_eps")))
    config = hf.without_window(settings, hf.decoder(settings, layer, extended_context=scaled.extended_context))
    experts = hf.experts(
        settings.over({"num_experts": settings.get("n_routed_experts")}),
        "moe_intermediate_size",
        normalizes=settings.flag("norm_topk_prob", False),
        factor=settings.positive("routed_scaling_factor"),
        groups=Groups(settings.count("n_group", 1), settings.count("topk_group", 1)),
    )
    first, kinds = settings.count_or_0("first_k_dense_replace"), settings.texts("mlp_layer_types", [])
    if kinds and (len(kinds) != len(config.layers) or set(kinds) - {"dense", "sparse"}):
        raise settings.invalid("mlp_layer_types", "a list with 'dense' or 'sparse' for each layer")
    shared = settings.count_or_0("n_shared_experts")
    return _with_experts(config, experts, shared, lambda layer: kinds[layer] == "sparse" if kinds else layer >= first)


def _drafting_layers(config: ModelConfig) -> str:
    """They follow the others, and draft tokens."""
    return rf"model\.layers\.({'|'.join(str(len(config.layers) + index) for index in range(8))})\..*"


def _own_head(config: ModelConfig) -> DrafterConfig:
    """The first of those. Its embeddings and its head are copies of the model's."""
    names = {"final_norm": "shared_head.norm", "draft.join": "eh_proj"}
    names |= {"draft.token_norm": "enorm", "draft.hidden_norm": "hnorm"}
    count = len(config.layers)
    return MtpConfig.of(config, {role: f"model.layers.{count}.{name}" for role, name in names.items()}, count)


def _read_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    # Like llama.cpp, know the first files of GLM-4.7-Flash by their sizes.
    vocabulary, blocks = pool.peek("token_embd.weight").shape[0], settings.count("block_count")
    is_glm = vocabulary == 154880 and blocks in (47, 48)
    if (settings.get("expert_gating_func") or (_SIGMOID if is_glm else None)) != _SIGMOID:
        raise settings.unsupported("expert_gating_func", "qjax does not run DeepSeek-V2, whose routers use a softmax")
    # To Llama's reader, a head is only what is rotated.
    heads = {f"attention.{key}_length": settings.count("rope.dimension_count") for key in ("key", "value")}
    config = gguf.llama(settings.updated(heads), pool)
    config = gguf.without_drafting(settings, pool, changed(config, mixer=_gguf_mixer(settings, pool, config)))
    experts = gguf.experts(
        settings,
        settings.count("expert_feed_forward_length"),
        normalizes=settings.flag("expert_weights_norm", False),
        factor=settings.unless_zero("expert_weights_scale") or 1.0,
        groups=Groups(*(settings.count_or_0(f"expert_group_{key}") or 1 for key in ("count", "used_count"))),
    )
    first, shared = map(settings.count_or_0, ("leading_dense_block_count", "expert_shared_count"))
    return _with_experts(config, experts, shared, lambda layer: layer >= first)


def _gguf_mixer(settings: Settings, pool: TensorPool, config: ModelConfig) -> Latent:
    """The file has only one of YaRN's two strengths. They are equal in every release, which cancels its magnitude."""
    plain, suffix = config.attention[0], "_mla" if "attention.key_length_mla" in settings else ""
    key_size, value_size = (settings.count(f"attention.{key}_length{suffix}") for key in ("key", "value"))
    if key_size <= plain.head_size:
        raise settings.invalid(f"attention.key_length{suffix}", f"more than rope.dimension_count, {plain.head_size}")
    turns, strength = plain.rope, 10 * (settings.unless_zero(gguf.LOG_MULTIPLIER) or 0)
    assert turns is not None
    if strength:
        turns = dataclasses.replace(turns, magnitude=turns.magnitude / gguf.yarn_magnitude(settings, 1))
    return Latent(
        plain.heads,
        settings.count("attention.kv_lora_rank"),
        key_size - plain.head_size,
        value_size,
        turns,
        gguf.yarn_magnitude(settings, strength) ** 2 / key_size**0.5,
        settings.count_or_0("attention.q_lora_rank") or None,
        split="blk.0.attn_k_b.weight" in pool,
    )


def _family(model_type: str, name: str, defaults: dict[str, Any]) -> Family:
    common = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "n_shared_experts": 1, "num_local_experts": None}
    common |= {"norm_topk_prob": True, "rope_interleave": True}
    family = Family(model_type, f"{name}ForCausalLM", _read, common | defaults, spare=_drafting_layers)
    return family._replace(own_head=_own_head, head_count_key="num_nextn_predict_layers")


_DEEPSEEK = _family(
    "deepseek_v3",
    "DeepseekV3",
    {"q_lora_rank": 1536, "qk_nope_head_dim": 128, "v_head_dim": 128, "max_position_embeddings": 4096}
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4}
    | {"routed_scaling_factor": 2.5, "first_k_dense_replace": 3, "rms_norm_eps": 1e-6},
)
_KIMI = _DEEPSEEK._replace(model_type="kimi_k2")
_GLM = _family(
    "glm4_moe_lite",
    "Glm4MoeLite",
    {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "max_position_embeddings": 202752}
    | {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
    | {"routed_scaling_factor": 1.8, "first_k_dense_replace": 1, "rms_norm_eps": 1e-5},
)
_KIMI_WRAPPED = wrapped(
    _KIMI, "kimi_k25", "KimiK25ForConditionalGeneration", functools.partial(hf.read_inner, [_DEEPSEEK, _KIMI])
)
# transformers saves its layers under the name that the vision tower's have.
_PREFIXES = (("model.layers.", "language_model.model.blocks."), *_KIMI_WRAPPED.prefixes)
FAMILIES = (_DEEPSEEK, _KIMI, _GLM, _KIMI_WRAPPED._replace(skipped=VISION, prefixes=_PREFIXES))
_KEYS = (
    *gguf.EXPERT_KEYS,
    *(gguf.DRAFTING, gguf.LOG_MULTIPLIER, "leading_dense_block_count"),
    *(f"attention.{key}" for key in ("q_lora_rank", "kv_lora_rank", "key_length_mla", "value_length_mla")),
    *(f"expert_{key}" for key in ("feed_forward_length", "shared_count", "gating_func", "group_count")),
    *(f"expert_{key}" for key in ("group_used_count", "weights_norm", "weights_scale")),
)
ARCHITECTURES = (Architecture("deepseek2", _read_gguf, _KEYS),)
