"""Versions 1 and 2, whose config was flat, read into specs. The rest of their manifest is today's."""

import dataclasses
import typing

from checkpoints_convert.families.common.family import changed, repeated
from checkpoints_convert.files.settings import Settings, is_index, is_number, list_of
from checkpoints_convert.spec import Activation, Attention, Dense, Experts, LayerSpec, ModelConfig, Norms, Rope

# The keys of `modules` that are not spelled as their roles are.
_ROLES = {
    "attention_norm": "mixer_norm",
    "attention_out_norm": "mixer_out_norm",
    "attention_out": "o",
    "mlp_out": "down",
    "experts_out": "experts.down",
    "shared_out": "shared.down",
    "qkv": "q k v",
    "mlp_in": "gate up",
    "experts_in": "experts.gate experts.up",
    "shared_in": "shared.gate shared.up",
}


def read_flat_config(manifest: Settings) -> ModelConfig:
    entry, version = manifest.section("config"), manifest.count("version")
    names = _names(manifest.section("modules"), entry.flag("gated_mlp"))

    def has_bias(role: str) -> bool:
        return f"{names.get('layers')}.0.{names.get(role)}.bias" in manifest.section("tensors")

    def layers(key: str) -> set[int]:
        accepts = list_of(lambda n: is_index(n) and n < entry.count("num_hidden_layers"))
        return set(entry.checked(key, accepts, "a list of layer numbers"))

    def frequencies(key: str) -> tuple[float, ...]:
        pairs = entry.count("head_dim") // 2
        if version > 1 and isinstance(listed := entry.get("rope_frequencies"), list):  # it may rotate part of a head
            pairs = max(1, min(pairs, len(listed)))
        return tuple(entry.checked(key, list_of(is_number, [pairs]), f"{pairs} numbers"))

    rope = None
    if "rope_frequencies" in entry:
        rope = Rope(frequencies("rope_frequencies"), entry.positive("rope_magnitude", 1.0))
        if "short_rope_frequencies" in entry or "short_rope_context" in entry:
            short, context = frequencies("short_rope_frequencies"), entry.count("short_rope_context")
            rope = dataclasses.replace(rope, short_frequencies=short, short_context=context)
    mixer = Attention(
        entry.count("num_attention_heads"),
        entry.count("num_key_value_heads"),
        entry.count("head_dim"),
        rope,
        scale=entry.positive("attention_scale", None),
        soft_cap=entry.positive("attention_soft_cap", None),
        qk_norm=entry.flag("qk_norm"),
        qkv_bias=has_bias("q"),
        out_bias=has_bias("o"),
    )
    activation = entry.choice("hidden_act", typing.get_args(Activation))
    mlp = Dense(entry.count("intermediate_size"), activation, entry.flag("gated_mlp"), has_bias("down"))
    norms = Norms(
        entry.positive("norm_eps"),
        centred=entry.choice("norm", ("rms", "layer")) == "layer",
        adds_one=entry.flag("norm_adds_one", False),
        before=entry.flag("pre_norm"),
        outputs=entry.flag("output_norms", False),
    )
    config = ModelConfig(
        model_type=entry.text("model_type"),
        vocab_size=entry.count("vocab_size"),
        hidden_size=entry.count("hidden_size"),
        layers=repeated(LayerSpec(mixer, mlp, norms), entry, "num_hidden_layers"),
        max_position_embeddings=entry.count("max_position_embeddings"),
        tie_word_embeddings=entry.flag("tie_word_embeddings"),
        dtype=entry.text("dtype", None),
        final_norm=entry.flag("final_norm"),
        word_embed_proj_dim=entry.count("word_embed_proj_dim", None),
        position_offset=None if rope else entry.checked("position_offset", is_index, "an integer, 0 or more"),
        embedding_scale=entry.positive("embedding_scale", 1.0),
        logit_soft_cap=entry.positive("logit_soft_cap", None),
    )
    if "sliding_window" in entry or "windowed_layers" in entry:
        local = Rope(frequencies("window_rope_frequencies")) if "window_rope_frequencies" in entry else rope
        window = {"window": entry.count("sliding_window"), "rope": local}
        config = changed(config, layers("windowed_layers").__contains__, mixer=window)
    sizes = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
    if any(key in entry for key in sizes):
        (count, per_token, size), normalizes = map(entry.count, sizes), entry.flag("norm_topk_prob", False)
        shared = entry.count("shared_expert_intermediate_size", None)
        experts = Experts(count, per_token, size, activation, normalizes, Dense(shared, activation) if shared else None)
        dense = layers("dense_layers") if "dense_layers" in entry else ()
        config = changed(config, lambda layer: layer not in dense, mlp=experts)
    return config.named(names)


def _names(modules: Settings, gated: bool) -> dict[str, str]:
    names: dict[str, str] = {}
    for key in modules.values:
        roles = ["up"] if key == "mlp_in" and not gated else _ROLES.get(key, key).split()
        listed = modules.texts(key) if len(roles) > 1 or key == "mlp_in" else [modules.text(key)]
        if len(listed) != len(roles):
            raise modules.invalid(key, f"a list of {len(roles)} names")
        names.update(zip(roles, listed, strict=True))
    return names
