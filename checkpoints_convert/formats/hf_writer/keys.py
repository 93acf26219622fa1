"""A model's specs in the keys of every family's `config.json` at once. A new kind of part adds its own here."""

import math
from collections.abc import Callable, Collection
from typing import Any

from checkpoints_convert import spec
from checkpoints_convert.families.common.rope import yarn_magnitude
from checkpoints_convert.formats.hf_writer.numbers import TOLERANCE, tidy
from checkpoints_convert.formats.hf_writer.rope import LENGTH, Keys, rope_parameters
from checkpoints_convert.spec import ModelConfig

_FULL, _SLIDING = "full_attention", "sliding_attention"


def every_key(config: ModelConfig, biased: Collection[str]) -> Keys:
    """`biased` has the roles with a bias."""
    norms, mlps = config.layers[0].norms, [layer.mlp for layer in config.layers]
    dense = [index for index, mlp in enumerate(mlps) if isinstance(mlp, spec.Dense)]
    keys = {
        **{key: getattr(config, key) for key in ("vocab_size", "hidden_size", "num_hidden_layers")},
        **{key: getattr(config, key) for key in ("max_position_embeddings", "tie_word_embeddings")},
        "word_embed_proj_dim": config.word_embed_proj_dim or config.hidden_size,
        "hidden_size_per_layer_input": config.layer_input_size or 0,
        "vocab_size_per_layer_input": config.vocab_size,
        "final_logit_softcapping": config.logit_soft_cap and tidy(config.logit_soft_cap),
        "rms_norm_eps": tidy(norms.eps),
        "do_layer_norm_before": norms.before,
        "_remove_final_layer_norm": norms.before and not config.final_norm,
        "layer_types": [_layer_type(layer.mixer) for layer in config.layers],
        "mlp_layer_types": ["dense" if index in dense else "sparse" for index in range(len(mlps))],
        "mlp_only_layers": dense,
        "first_k_dense_replace": len(dense),
        "use_double_wide_mlp": len({(getattr(mlp, "shared", None) or mlp).size for mlp in mlps}) > 1,
        **dict.fromkeys(("attention_bias", "qkv_bias"), any(role in biased for role in "qkvo")),
        "mlp_bias": any(role in biased for role in ("gate", "up", "down")),
        "enable_bias": "q" in biased or "up" in biased,
    }
    # Of several parts of a kind, the first speaks for all.
    parts = {type(part): part for layer in config.layers[::-1] for part in (layer.mixer, layer.mlp)}
    for kind, keys_of in _PARTS.items():
        keys |= keys_of(parts[kind], config) if kind in parts else {}
    return keys


def _layer_type(mixer: object) -> str:
    return "linear_attention" if isinstance(mixer, spec.Delta) else _SLIDING if getattr(mixer, "window", 0) else _FULL


def _attention(part: spec.Attention, config: ModelConfig) -> Keys:
    mixers = {index: each for index, each in config.attention.items() if isinstance(each, spec.Attention)}
    by_type = {_layer_type(each): each for each in reversed(mixers.values())}
    local, full, scalar = by_type.get(_SLIDING, part), by_type.get(_FULL, part), part.scale and tidy(part.scale**-2)
    keys: Keys = {
        "num_attention_heads": part.heads,
        "num_key_value_heads": local.kv_heads,
        "head_dim": local.head_size,
        "num_global_key_value_heads": full.kv_heads,
        "global_head_dim": full.head_size,
        "attention_k_eq_v": full.keys_are_values,
        "num_kv_shared_layers": sum(each.lender is not None for each in mixers.values()),
        "sliding_window": local.window,
        "use_sliding_window": local.window is not None,
        "max_window_layers": 0 if local.window else None,
        "query_pre_attn_scalar": int(scalar) if scalar and scalar % 1 == 0 else scalar,
        "attn_logit_softcapping": part.soft_cap and tidy(part.soft_cap),
    }
    if full.kv_heads != local.kv_heads and not full.keys_are_values:
        sizes = {"head_dim": full.head_size, "num_key_value_heads": full.kv_heads}
        keys["per_layer_config"] = {str(index): sizes for index, each in mixers.items() if each.window is None}
    period = part.sharpening.period if part.sharpening else None
    ropes = {kind: rope_parameters(each.rope, config, period) for kind, each in by_type.items() if each.rope}
    if part.rope is None or part.value_norm:  # Gemma 4 has only transformers 5's spelling
        return keys | {"rope_parameters": ropes or None}
    scaling = ropes[_layer_type(full)]
    if part.sharpening:
        scaling = _with_strengths(scaling, part.rope.magnitude, yarn_magnitude(scaling.get("factor", 1)))
        scaling |= {"llama_4_scaling_beta": tidy(part.sharpening.strength), LENGTH: period}
    return keys | {
        **_flat(scaling),
        "partial_rotary_factor": 2 * len(part.rope.frequencies) / part.head_size,
        "rope_local_base_freq": ropes.get(_SLIDING, {}).get("rope_theta"),
        "rope_parameters": ropes if local.rope != full.rope else None,
    }


def _flat(parameters: Keys) -> Keys:
    """In the spelling of transformers 4, which 5 reads too."""
    scaling = {key: value for key, value in parameters.items() if key != "rope_theta"}
    length = scaling[LENGTH] if "long_factor" in scaling else None
    return {"rope_theta": parameters["rope_theta"], "rope_scaling": scaling, LENGTH: length}


def _with_strengths(scaling: Keys, magnitude: float, below: float) -> Keys:
    """With the magnitude as the ratio of two of YaRN's own, of which the lower is `below`."""
    if scaling.get("factor", 1) <= 1 or math.isclose(below, 1, rel_tol=TOLERANCE):
        return scaling
    unit = yarn_magnitude(scaling["factor"]) - 1
    strengths = {"mscale": tidy((magnitude * below - 1) / unit, 1e-6), "mscale_all_dim": tidy((below - 1) / unit, 1e-6)}
    if scaling["rope_type"] != "yarn" or strengths["mscale"] <= 0:
        return scaling | {"mscale_all_dim": strengths["mscale_all_dim"]}
    return {key: value for key, value in scaling.items() if key != "attention_factor"} | strengths


def _latent(part: spec.Latent, config: ModelConfig) -> Keys:
    rotated = 2 * len(part.rope.frequencies)
    sharper = (part.scale * (part.still_size + rotated) ** 0.5) ** 0.5
    return {
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), part.heads),
        "q_lora_rank": part.query_latent,
        "kv_lora_rank": part.latent,
        "qk_nope_head_dim": part.still_size,
        "qk_rope_head_dim": rotated,
        "v_head_dim": part.value_size,
        "rope_interleave": part.interleaved,
        **_flat(_with_strengths(rope_parameters(part.rope, config), part.rope.magnitude, sharper)),
    }


def _delta(part: spec.Delta, config: ModelConfig) -> Keys:
    sizes = {"num_key_heads": part.key_heads, "num_value_heads": part.value_heads, "conv_kernel_dim": part.taps}
    sizes |= {"key_head_dim": part.key_size, "value_head_dim": part.value_size}
    return {f"linear_{name}": size for name, size in sizes.items()}


def _dense(part: spec.Dense | spec.Experts, config: ModelConfig) -> Keys:
    activation = "gelu_pytorch_tanh" if part.activation == "gelu_tanh" else part.activation
    sizes = dict.fromkeys(("intermediate_size", "ffn_dim"), part.size)
    return sizes | dict.fromkeys(("hidden_act", "hidden_activation", "activation_function"), activation)


def _experts(part: spec.Experts, config: ModelConfig) -> Keys:
    keys = _dense(part.shared if part.shared and part.own_norms else part, config) | {
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), part.count),
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), part.per_token),
        "enable_moe_block": True,
        "moe_intermediate_size": part.size,
        "norm_topk_prob": part.normalizes,
        "routed_scaling_factor": tidy(part.factor),
        "shared_expert_intermediate_size": part.shared and part.shared.size,
        "n_shared_experts": part.shared.size // part.size if part.shared else 0,
    }
    if groups := part.groups:
        keys |= {"n_group": groups.count, "topk_group": groups.per_token}
        keys |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    if clipping := part.clipping:
        keys |= {"swiglu_limit": clipping.limit, "swiglu_alpha": clipping.slope}
    return keys


# Where two give a key, the later one's holds.
_PARTS: dict[type, Callable[[Any, ModelConfig], Keys]] = {
    spec.Attention: _attention,
    spec.Latent: _latent,
    spec.Delta: _delta,
    spec.Experts: _experts,
    spec.Dense: _dense,
}
