"""Qwen2-MoE and Qwen3-MoE."""

from typing import Any

from checkpoints_convert.families.common import gguf, hf
from checkpoints_convert.families.common.family import Architecture, Family, changed
from checkpoints_convert.families.qwen import DEFAULTS, qwen
from checkpoints_convert.files.settings import Settings, is_integer, list_of
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.spec import Dense, Experts, ModelConfig


def _qwen2(settings: Settings) -> ModelConfig:
    config = qwen(
        settings, lambda layer, limit: layer < limit and layer % 2 == 0, qkv_bias=settings.flag("qkv_bias", True)
    )
    shared = Dense(settings.count("shared_expert_intermediate_size"), hf.activation(settings))
    return _with_experts(settings, config, shared)


def _qwen3(settings: Settings) -> ModelConfig:
    return _with_experts(settings, qwen(settings, lambda layer, limit: True, qk_norm=True, **hf.biases(settings)), None)


def _with_experts(settings: Settings, config: ModelConfig, shared: Dense | None) -> ModelConfig:
    dense = set(settings.checked("mlp_only_layers", list_of(is_integer), "a list of layer numbers", []))
    step, normalizes = settings.count("decoder_sparse_step", 1), settings.flag("norm_topk_prob", False)
    experts = hf.experts(settings, "moe_intermediate_size", normalizes=normalizes, shared=shared)
    return changed(config, lambda layer: layer not in dense and (layer + 1) % step == 0, mlp=experts)


def _qwen2_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    shared = Dense(settings.count("expert_shared_feed_forward_length", settings.count("feed_forward_length")))
    return changed(gguf.llama(settings, pool), mixer={"qkv_bias": True}, mlp=_gguf_experts(settings, shared=shared))


def _qwen3_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    experts = _gguf_experts(settings, normalizes=settings.flag("norm_top_k_prob", True))
    return changed(gguf.llama(settings, pool), mixer={"qk_norm": True}, mlp=experts)


def _gguf_experts(settings: Settings, **fields: Any) -> Experts:
    usual = settings.count("feed_forward_length") // settings.count("expert_used_count")
    return gguf.experts(settings, settings.count("expert_feed_forward_length", usual), **fields)


_DEFAULTS = {**DEFAULTS, "num_local_experts": None}
_KEYS = (*gguf.EXPERT_KEYS, "expert_feed_forward_length")
FAMILIES = (
    Family(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        _qwen2,
        {**_DEFAULTS, "num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4}
        | {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        _qwen3,
        {**_DEFAULTS, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 768},
    ),
)
ARCHITECTURES = (
    Architecture("qwen2moe", _qwen2_gguf, (*_KEYS, "expert_shared_feed_forward_length")),
    Architecture("qwen3moe", _qwen3_gguf, (*_KEYS, "norm_top_k_prob")),
)
