"""The rotary settings of `config.json`, in the spellings of transformers 4 and 5."""

import math
from typing import Any

import numpy as np

from checkpoints_convert.families import rope
from checkpoints_convert.files.settings import Settings, is_number

KINDS = ("default", "linear", "llama3", "yarn", "longrope")
# Keys that transformers does not know, by which other programs scale differently.
NEUTRAL_VALUES: dict[str, Any] = {
    "extrapolation_factor": 1,
    "full_attention": None,
    "llama_4_scaling_beta": 0,
    "long_mscale": None,
    "mrope_section": None,
    "short_mscale": None,
    "sliding_attention": None,
}


def read_rope(settings: Settings, head_dim: int, *, is_phi: bool = False) -> dict[str, Any]:
    """The rotary fields of a `ModelConfig`. Only Phi rotates part of a head."""
    # transformers 5 keeps everything in rope_parameters. As there, a rope_scaling added by hand wins.
    parameters = settings.section("rope_parameters")
    scaling = settings.section("rope_scaling") or parameters
    theta = _holder("rope_theta", scaling, parameters, settings).positive("rope_theta", 10000.0)
    holder = _holder("partial_rotary_factor", scaling, parameters, settings)
    if not is_phi:
        holder.refuse_changed({"partial_rotary_factor": 1})
    rotated = int(head_dim * holder.positive("partial_rotary_factor", 1))
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise holder.invalid("partial_rotary_factor", f"a share of the head size, {head_dim}, that is an even number")
    # Phi-3's first releases had other names for longrope.
    return _scaled(settings, scaling, rotated, theta, dict.fromkeys(("su", "yarn"), "longrope") if is_phi else {})


def read_two_ropes(settings: Settings, head_dim: int) -> dict[str, Any]:
    """Gemma 3's: one for the layers that see everything, and one for those with a window."""
    parameters = settings.section("rope_parameters")
    if parameters.values.keys() - {"full_attention", "sliding_attention"}:
        raise settings.unsupported("rope_parameters", "Gemma 3 needs them under full_attention and sliding_attention")
    full, local = parameters.section("full_attention"), parameters.section("sliding_attention")
    scaling = settings.section("rope_scaling") or full
    for section in (scaling, local):
        section.refuse_changed({"partial_rotary_factor": 1})
    theta = _holder("rope_theta", scaling, full, settings).positive("rope_theta", 1e6)
    local_theta = local.positive("rope_theta", settings.positive("rope_local_base_freq", 10000.0))
    local.choice(_kind_key(local), ("default", "linear", "llama3"), "default")
    local_frequencies = _scaled(settings, local, head_dim, local_theta, {})["rope_frequencies"]
    # Gemma 3's stated context has the scaling in it already.
    own = {"window_rope_frequencies": local_frequencies, "extended_context": None}
    return _scaled(settings, scaling, head_dim, theta, {}) | own


def _holder(key: str, *sections: Settings) -> Settings:
    return next((section for section in sections if key in section), sections[-1])


def _kind_key(scaling: Settings) -> str:
    return "rope_type" if "rope_type" in scaling else "type"


def _scaled(settings: Settings, scaling: Settings, size: int, theta: float, renamed: dict[str, str]) -> dict[str, Any]:
    scaling.refuse_changed(NEUTRAL_VALUES)
    frequencies, key = rope.base_frequencies(size, theta), _kind_key(scaling)
    kind = scaling.choice(key, (*KINDS, *renamed), "default")
    kind = renamed.get(kind, kind)
    if kind != "yarn":
        scaling.refuse_changed({"attn_factor": 1})
    if key not in scaling and "factor" in scaling:
        raise scaling.invalid("rope_type", "given when there is a factor")
    if kind == "default":
        return rope.fields(frequencies)

    context, length_key = settings.count("max_position_embeddings"), "original_max_position_embeddings"
    if kind == "linear":
        factor = scaling.positive("factor")
        return rope.fields(frequencies / factor) | rope.extension(context * factor, context)
    length = _holder(length_key, settings, scaling).count(length_key, context)
    if kind == "llama3":
        low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
        if high < low:
            raise scaling.invalid("high_freq_factor", f"at least low_freq_factor, {low}")
        factor = scaling.positive("factor")
        return rope.fields(
            rope.llama3_scaled(frequencies, factor=factor, low_turns=low, high_turns=high, original_length=length)
        )
    factor = scaling.positive("factor", context / length)
    if kind == "yarn":
        return _yarn(scaling, size, theta, factor, length) | rope.extension(length * factor, context)
    long, short = (frequencies / _divisors(scaling, name, size // 2) for name in ("long_factor", "short_factor"))
    usual = math.sqrt(1 + math.log(factor, length)) if min(factor, length) > 1 else 1.0
    return rope.fields(long, scaling.positive("attention_factor", usual), short=short, short_context=length)


def _yarn(scaling: Settings, size: int, theta: float, factor: float, length: int) -> dict[str, Any]:
    def number(key: str) -> float | None:  # zero means unset
        return scaling.positive(key) if scaling.get(key) else None

    if theta <= 1:
        raise scaling.invalid("rope_theta", "above 1 for YaRN")
    above, below = number("mscale"), number("mscale_all_dim")
    usual = rope.yarn_magnitude(factor)
    if above and below:
        usual = rope.yarn_magnitude(factor, above) / rope.yarn_magnitude(factor, below)
    # transformers ignores this key of YaRN's own code. DeepSeek-R1-0528-Qwen3-8B cancels the usual magnitude by it.
    usual *= scaling.positive("attn_factor", 1)
    frequencies = rope.yarn_scaled(
        size,
        theta,
        factor=factor,
        original_length=length,
        high_turns=number("beta_fast") or 32,
        low_turns=number("beta_slow") or 1,
        truncate=scaling.flag("truncate", True),
    )
    return rope.fields(frequencies, scaling.positive("attention_factor", usual))


def _divisors(scaling: Settings, key: str, count: int) -> rope.Frequencies:
    def accepts(value: Any) -> bool:
        return isinstance(value, list) and len(value) == count and all(is_number(n) and n > 0 for n in value)

    return np.array(scaling.checked(key, accepts, f"a list of {count} positive numbers"), np.float64)
