"""Qwen3.5 and its successors, dense or with experts, alone or inside their multimodal models."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.families.common import gguf, hf
from checkpoints_convert.families.common.family import Architecture, Family, Order, changed
from checkpoints_convert.families.common.hf_rope import read_rope, without
from checkpoints_convert.files.settings import Settings, list_of
from checkpoints_convert.files.tensor_pool import RawTensor, TensorPool
from checkpoints_convert.spec import Delta, Dense, ModelConfig, MtpConfig, Tensor

_KINDS = ("linear_attention", "full_attention")
_RECURRENT, _INTERVAL = "attention.recurrent_layers", "full_attention_interval"
_HEAD_NAMES = {"layers": "mtp.layers", "final_norm": "mtp.norm", "draft.join": "mtp.fc"}
_HEAD_NAMES |= {"draft.token_norm": "mtp.pre_fc_norm_embedding", "draft.hidden_norm": "mtp.pre_fc_norm_hidden"}


def _hybrid(config: ModelConfig, delta: Delta, settings: Settings, recurrent: Sequence[bool] | None) -> ModelConfig:
    """Unless the `recurrent` layers are listed, all are but the last of each interval."""
    interval = settings.count(_INTERVAL, 4)
    config = changed(config, mixer={"qk_norm": True, "gated": True})
    return changed(config, lambda layer: recurrent[layer] if recurrent else (layer + 1) % interval != 0, mixer=delta)


def _dense(settings: Settings) -> ModelConfig:
    # transformers ignores the first two, where vLLM would compute something else.
    settings.refuse_changed({"attn_output_gate": True})
    for key in ("output_gate_type", "hidden_act"):
        settings.choice(key, ("silu", "swish"), "silu")
    # Sections of a head turn by an image's rows and columns, which for text are all the position.
    rope = read_rope(without(settings, "mrope_section"), hf.attention(settings).head_size, partial=True)
    config = changed(hf.llama(settings, rope), mixer=hf.biases(settings), norms={"adds_one": True})
    sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    delta = Delta(*(settings.count(f"linear_{size}") for size in sizes))
    kinds = hf.layer_types(settings, config, _KINDS)
    return _hybrid(config, delta, settings, [kind == _KINDS[0] for kind in kinds])


def _sparse(settings: Settings) -> ModelConfig:
    settings.refuse_changed({"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True})
    shared = Dense(settings.count("shared_expert_intermediate_size"))
    return changed(_dense(settings), mlp=hf.experts(settings, "moe_intermediate_size", normalizes=True, shared=shared))


def _dense_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    """Its norms are stored with the 1 already added."""
    config = gguf.without_drafting(settings, pool, gguf.llama(settings, pool, partial_rope=True))
    count, blocks = len(config.layers), settings.count("block_count")
    key_heads, heads, width = (settings.count(f"ssm.{key}") for key in ("group_count", "time_step_rank", "inner_size"))
    if width % heads:
        raise settings.invalid("ssm.inner_size", f"a multiple of ssm.time_step_rank, {heads}")
    delta = Delta(key_heads, heads, settings.count("ssm.state_size"), width // heads, settings.count("ssm.conv_kernel"))
    are_flags = list_of(lambda each: each in (0, 1), (count, blocks))
    recurrent = settings.checked(_RECURRENT, are_flags, "a list with true or false for each block", None)
    return _hybrid(config, delta, settings, recurrent)


def _sparse_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    size, shared = (settings.count(f"expert_{kind}feed_forward_length") for kind in ("", "shared_"))
    experts = gguf.experts(settings, size, normalizes=True, shared=Dense(shared))
    return changed(_dense_gguf(settings.over({"feed_forward_length": size}), pool), mlp=experts)


def by_key_head(tensor: Tensor, mixer: object) -> Order:
    """llama.cpp has every key head's first value head, then every second. transformers keeps each one's together."""
    if not isinstance(mixer, Delta) or mixer.key_heads == mixer.value_heads:
        return None
    if not tensor.role.startswith("delta.") or tensor.role == "delta.norm":
        return None
    *others, values = tensor.cut.sections or [tensor.shape[tensor.cut.axis == "columns"]]
    heads = np.arange(values).reshape(-1, mixer.key_heads, values // mixer.value_heads)
    return np.concatenate([np.arange(sum(others)), sum(others) + heads.swapaxes(0, 1).ravel()])


def _log_of_rate(stored: RawTensor) -> RawTensor:
    """llama.cpp stores `-exp(A_log)`."""

    def decode() -> np.ndarray:
        if not ((rates := -stored.array().astype(np.float32)) > 0).all():
            raise CheckpointError(f"{stored} must hold only negative numbers")
        return np.log(rates)

    return stored.derive("float32", stored.shape, decode)


def _families(model_type: str, name: str, read: Any, defaults: dict[str, Any]) -> tuple[Family, Family]:
    """A text model may keep the names that it had in the multimodal one."""
    prefixes, skipped = (("model.", "model.language_model."), ("mtp.", "model.mtp.")), r"(model\.)?visual\..*|mtp\..*"
    text = Family(f"{model_type}_text", f"{name}ForCausalLM", read, defaults, prefixes, skipped=skipped)
    text = text._replace(
        own_head=lambda config: MtpConfig.of(config, _HEAD_NAMES), head_count_key="mtp_num_hidden_layers"
    )
    return text, text._replace(
        model_type=model_type,
        torch_class=f"{name}ForConditionalGeneration",
        read=functools.partial(hf.read_inner, [text]),
        defaults={},
        adapter_prefix=lambda config: "model.language_model.",
    )


def _architecture(name: str, read: Any, *keys: str) -> Architecture:
    sizes = (f"ssm.{key}" for key in ("conv_kernel", "group_count", "inner_size", "state_size", "time_step_rank"))
    keys = (*keys, *sizes, _RECURRENT, _INTERVAL, gguf.DRAFTING, "rope.dimension_sections")
    names, decoders = {"mlp_norm": "post_attention_norm"}, {"delta.log_rate": _log_of_rate}
    return Architecture(name, read, keys, names, order=by_key_head, decoders=decoders)


_DEFAULTS = {
    **{"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "max_position_embeddings": 32768},
}
_SPARSE_DEFAULTS = _DEFAULTS | {
    **{"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_local_experts": None},
    **{"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
    "shared_expert_intermediate_size": 512,
}
_EXPERT_KEYS = (*gguf.EXPERT_KEYS, "expert_feed_forward_length", "expert_shared_feed_forward_length")
FAMILIES = (
    *_families("qwen3_5", "Qwen3_5", _dense, _DEFAULTS),
    *_families("qwen3_5_moe", "Qwen3_5Moe", _sparse, _SPARSE_DEFAULTS),
)
ARCHITECTURES = (_architecture("qwen35", _dense_gguf), _architecture("qwen35moe", _sparse_gguf, *_EXPERT_KEYS))
