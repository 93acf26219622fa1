"""Gemma 4, alone or inside its multimodal models."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checkpoints_convert.families.common import gguf, hf, hf_rope, rope
from checkpoints_convert.families.common.family import Architecture, Family, wrapped
from checkpoints_convert.files.settings import Settings, is_count, list_of
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.spec import Attention, Dense, Experts, LayerSpec, ModelConfig, Norms, Rope

_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPES = {
    _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_EXPERT_NAMES = {
    "router": "router.proj",
    **{f"experts.{role}": f"experts.{role}_proj" for role in ("gate", "up", "down")},
    **{f"shared.{role}": f"mlp.{role}_proj" for role in ("gate", "up", "down")},
}


def _assembled(
    config: ModelConfig, mixers: Sequence[Attention], mlps: Sequence[Dense], experts: Experts | None, owners: int
) -> ModelConfig:
    """Beyond the first `owners`, a layer sees the keys and values of the last of those that has its window."""
    lenders, layers = {mixer.window: index for index, mixer in enumerate(mixers[:owners])}, []
    norms = dataclasses.replace(config.layers[0].norms, outputs=True)
    for index, (mixer, dense) in enumerate(zip(mixers, mlps, strict=True)):
        mixer = dataclasses.replace(mixer, scale=1.0, qk_norm=True, value_norm=index < owners)
        if index >= owners:
            if mixer.window not in lenders:
                raise ValueError(f"layer {index} has no keys and values, and neither has any earlier one of its kind")
            mixer = dataclasses.replace(mixer, keys_are_values=False, lender=lenders[mixer.window])
        mlp = experts and dataclasses.replace(experts, shared=dense, weighs_shared=False, own_norms=True)
        layers.append(LayerSpec(mixer, mlp or dense, norms, scaled=True))
    config = dataclasses.replace(config, layers=tuple(layers), embedding_scale=config.hidden_size**0.5)
    return config.named({"mlp_norm": "pre_feedforward_layernorm", **(_EXPERT_NAMES if experts else {})})


def _read(settings: Settings) -> ModelConfig:
    settings.choice("use_bidirectional_attention", (None, "vision"), None)  # which text does not have
    settings.refuse_changed({"rope_scaling": None})
    activation = hf.activation(settings, "hidden_activation", "gelu_pytorch_tanh")
    dense = Dense(settings.count("intermediate_size"), activation)
    config = hf.decoder(
        settings,
        LayerSpec(hf.attention(settings), dense, Norms(settings.positive("rms_norm_eps", 1e-6))),
        logit_soft_cap=settings.positive("final_logit_softcapping", None),
        layer_input_size=settings.count_or_0("hidden_size_per_layer_input") or None,
    )
    if config.layer_input_size:
        settings.refuse_changed({"vocab_size_per_layer_input": config.vocab_size})
    count, experts = len(config.layers), None
    usual = [_SLIDING if (index + 1) % 6 else _FULL for index in range(count)]
    kinds = hf.layer_types(settings, config, (_SLIDING, _FULL)) or usual
    mixers = [_mixer(settings, index, kind) for index, kind in enumerate([*kinds[:-1], _FULL])]
    owners = max(count - settings.count_or_0("num_kv_shared_layers"), 0)
    wide = dataclasses.replace(dense, size=2 * dense.size)
    mlps = [dense] * owners + [wide if settings.flag("use_double_wide_mlp", False) else dense] * (count - owners)
    if settings.flag("enable_moe_block", False):
        total, chosen, size = (settings.count(key) for key in ("num_experts", "top_k_experts", "moe_intermediate_size"))
        experts = Experts(total, chosen, size, activation, normalizes=True)
    return _assembled(config, mixers, mlps, experts, owners)


def _mixer(settings: Settings, index: int, kind: str) -> Attention:
    """A config that transformers has saved again lists the global layers' sizes by layer."""
    keys_are_values, changes = kind == _FULL and settings.flag("attention_k_eq_v", False), {}
    if "per_layer_config" in settings:
        listed = settings.section("per_layer_config")
        own = listed.section(next((key for key in listed.values if key.lstrip("0") == str(index or "")), ""))
        own.refuse_unknown(("head_dim", "num_key_value_heads"))
        changes = dict(own.values)
    elif kind == _FULL:
        changes = {"head_dim": settings.count("global_head_dim", 512)}
        changes["num_key_value_heads"] = settings.count("num_global_key_value_heads", None) if keys_are_values else None
    mixer = hf.attention(dataclasses.replace(settings, values=changes).filled_from(settings))
    return dataclasses.replace(
        mixer,
        rope=_rope(settings, kind, mixer.head_size),
        window=settings.count("sliding_window") if kind == _SLIDING else None,
        keys_are_values=keys_are_values,
        **hf.biases(settings),  # type: ignore[arg-type]
    )


def _rope(settings: Settings, kind: str, size: int) -> Rope:
    """A proportional one pairs the halves of the whole head, and turns only the first of the pairs."""
    ropes = settings.filled_from(Settings({"rope_parameters": _ROPES}, settings.file)).section("rope_parameters")
    own = ropes.section(kind)
    theta = own.positive("rope_theta")
    if own.get("rope_type") != "proportional":
        own.refuse_changed({"partial_rotary_factor": 1})
        return hf_rope.scaled(settings, own, size, theta).rope
    if (share := own.positive("partial_rotary_factor", 1.0)) > 1:
        raise own.invalid("partial_rotary_factor", "at most 1")
    turns = np.arange(size // 2) < share * size // 2
    return rope.of(rope.base_frequencies(size, theta) * turns / own.positive("factor", 1.0))


def _read_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    """The keys for heads and rotation describe the global layers, and those that end in "_swa" the others."""
    config = gguf.llama(settings.updated({"attention.head_count_kv": 1, "feed_forward_length": 1}), pool)
    count = len(config.layers)

    def by_layer(key: str, accepts: Callable[[Any], bool] = is_count) -> list[Any]:
        are_all, expected = list_of(accepts, [count]), "one value, or a list with one for each layer"
        value = settings.checked(key, lambda value: accepts(value) or are_all(value), expected)
        return value if isinstance(value, list) else [value] * count

    slides, kv_heads = by_layer(gguf.PATTERN, lambda each: isinstance(each, bool)), by_layer("attention.head_count_kv")
    full, size = config.attention[0], settings.count("attention.key_length_swa")
    assert isinstance(full, Attention) and full.rope is not None
    settings.refuse_changed({"attention.value_length_swa": size, "rope.dimension_count_swa": size})
    # The file slows the pairs that stay still by 1e30.
    still = dataclasses.replace(full.rope, frequencies=tuple(each * (each > 1e-25) for each in full.rope.frequencies))
    local = rope.of(rope.base_frequencies(size, settings.positive("rope.freq_base_swa", 1e4)))
    kinds = [dataclasses.replace(full, rope=still), Attention(full.heads, 1, size, local, settings.count(gguf.WINDOW))]
    mixers = [
        dataclasses.replace(
            kinds[slides[index]],
            kv_heads=kv_heads[index],
            keys_are_values=f"blk.{index}.attn_k.weight" in pool and f"blk.{index}.attn_v.weight" not in pool,
        )
        for index in range(count)
    ]
    experts = None
    if settings.get("expert_count"):
        width = settings.count("expert_feed_forward_length")
        experts = gguf.experts(settings, width, activation="gelu_tanh", normalizes=True)
    config = dataclasses.replace(
        config,
        logit_soft_cap=settings.unless_zero("final_logit_softcapping"),
        layer_input_size=settings.count_or_0("embedding_length_per_layer_input") or None,
    )
    mlps = [Dense(each, "gelu_tanh") for each in by_layer("feed_forward_length")]
    owners = max(count - settings.count_or_0("attention.shared_kv_layers"), 0)
    pool.skip(rf"blk\.({'|'.join(map(str, range(owners, count)))})\.attn_(k|v|k_norm)\..*")
    return _assembled(config, mixers, mlps, experts, owners)


def _spare(config: ModelConfig) -> str:
    """Files hold keys and values for the layers that borrow theirs too."""
    layers = "|".join(str(index) for index, mixer in config.attention.items() if mixer.lender is not None)
    return rf"model\.layers\.({layers})\.self_attn\.[kv]_.*"


def _families(model_type: str, name: str, defaults: dict[str, Any]) -> tuple[Family, Family]:
    """A text model may keep the names that it had in the multimodal one."""
    skipped = r"(model\.)?((vision|audio)_(tower|embedder)|embed_(vision|audio))\..*"
    text = Family(f"{model_type}_text", f"{name}ForCausalLM", _read, defaults, skipped=skipped, spare=_spare)
    outer = wrapped(text, model_type, f"{name}ForConditionalGeneration", functools.partial(hf.read_inner, [text]))
    return text._replace(prefixes=outer.prefixes), outer


_DEFAULTS = {
    **{"vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30},
    **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True},
    **dict.fromkeys(("final_logit_softcapping", "use_bidirectional_attention", "num_experts")),
}
_UNIFIED = {"max_position_embeddings": 262144, "sliding_window": 1024}
_SMALL = {"max_position_embeddings": 131072, "sliding_window": 512, "hidden_size_per_layer_input": 256}
FAMILIES = (
    *_families("gemma4", "Gemma4", _DEFAULTS | _SMALL),
    *_families("gemma4_unified", "Gemma4Unified", _DEFAULTS | _UNIFIED),
)
_KEYS = (
    *(*gguf.EXPERT_KEYS, "expert_feed_forward_length", "embedding_length_per_layer_input", "final_logit_softcapping"),
    *(gguf.PATTERN, "attention.shared_kv_layers", "attention.key_length_swa", "attention.value_length_swa"),
    *("rope.freq_base_swa", "rope.dimension_count_swa"),
)
_GGUF_NAMES = {"expert_scales": "ffn_down_exps.scale", **{f"shared.{n}": f"ffn_{n}" for n in ("gate", "up", "down")}}
ARCHITECTURES = (Architecture("gemma4", _read_gguf, _KEYS, _GGUF_NAMES),)
