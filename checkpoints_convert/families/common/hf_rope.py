"""The rotary settings of `config.json`, in the spellings of transformers 4 and 5."""

import math
from typing import Any

import numpy as np

from checkpoints_convert.families.common import rope
from checkpoints_convert.families.common.rope import Scaled
from checkpoints_convert.files.settings import Settings, is_positive, list_of
from checkpoints_convert.spec import Rope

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


def read_rope(
    settings: Settings, head_dim: int, *, partial: bool = False, renamed: dict[str, str] | None = None
) -> Scaled:
    """`partial` lets it rotate only part of a head. `renamed` has a family's own names for kinds of scaling."""
    parameters = settings.section("rope_parameters")
    scaling = scaling_of(settings)
    theta = holder("rope_theta", scaling, parameters, settings).positive("rope_theta", 10000.0)
    share = holder("partial_rotary_factor", scaling, parameters, settings)
    if not partial:
        share.refuse_changed({"partial_rotary_factor": 1})
    rotated = int(head_dim * share.positive("partial_rotary_factor", 1))
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise share.invalid("partial_rotary_factor", f"a share of the head size, {head_dim}, that is an even number")
    return scaled(settings, scaling, rotated, theta, renamed)


def scaling_of(settings: Settings) -> Settings:
    """transformers 5 keeps everything in rope_parameters. As there, a rope_scaling added by hand wins."""
    return settings.section("rope_scaling") or settings.section("rope_parameters")


def without(settings: Settings, key: str) -> Settings:
    """For a family that reads this key of the rotary settings itself."""
    names = [name for name in ("rope_parameters", "rope_scaling") if settings.get(name)]
    return settings.updated({name: {**settings.section(name).values, key: None} for name in names})


def with_default(settings: Settings, scaling: dict[str, Any]) -> Settings:
    """For a family whose positions are scaled unless its config says otherwise."""
    return settings if scaling_of(settings) else settings.updated({"rope_scaling": scaling})


def holder(key: str, *sections: Settings) -> Settings:
    return next((section for section in sections if key in section), sections[-1])


def kind_key(scaling: Settings) -> str:
    return "rope_type" if "rope_type" in scaling else "type"


def scaled(
    settings: Settings, scaling: Settings, size: int, theta: float, renamed: dict[str, str] | None = None
) -> Scaled:
    renamed = renamed or {}
    scaling.refuse_changed(NEUTRAL_VALUES)
    frequencies, key = rope.base_frequencies(size, theta), kind_key(scaling)
    kind = scaling.choice(key, (*KINDS, *renamed), "default")
    kind = renamed.get(kind, kind)
    if kind != "yarn":
        scaling.refuse_changed({"attn_factor": 1})
    if key not in scaling and "factor" in scaling:
        raise scaling.invalid("rope_type", "given when there is a factor")
    if kind == "default":
        return Scaled(rope.of(frequencies))

    context, length_key = settings.count("max_position_embeddings"), "original_max_position_embeddings"
    if kind == "linear":
        factor = scaling.positive("factor")
        return Scaled(rope.of(frequencies / factor), rope.extension(context * factor, context))
    length = holder(length_key, settings, scaling).count(length_key, context)
    if kind == "llama3":
        low, high = scaling.positive("low_freq_factor"), scaling.positive("high_freq_factor")
        if high < low:
            raise scaling.invalid("high_freq_factor", f"at least low_freq_factor, {low}")
        factor = scaling.positive("factor")
        slowed = rope.llama3_scaled(frequencies, factor=factor, low_turns=low, high_turns=high, original_length=length)
        return Scaled(rope.of(slowed))
    factor = scaling.positive("factor", context / length)
    if kind == "yarn":
        return Scaled(_yarn(scaling, size, theta, factor, length), rope.extension(length * factor, context))
    long, short = (frequencies / _divisors(scaling, name, size // 2) for name in ("long_factor", "short_factor"))
    usual = math.sqrt(1 + math.log(factor, length)) if min(factor, length) > 1 else 1.0
    return Scaled(rope.of(long, scaling.positive("attention_factor", usual), short, length))


def _yarn(scaling: Settings, size: int, theta: float, factor: float, length: int) -> Rope:
    if theta <= 1:
        raise scaling.invalid("rope_theta", "above 1 for YaRN")
    above, below = scaling.unless_zero("mscale"), scaling.unless_zero("mscale_all_dim")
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
        high_turns=scaling.unless_zero("beta_fast") or 32,
        low_turns=scaling.unless_zero("beta_slow") or 1,
        truncate=scaling.flag("truncate", True),
    )
    return rope.of(frequencies, scaling.positive("attention_factor", usual))


def _divisors(scaling: Settings, key: str, count: int) -> rope.Frequencies:
    return np.array(scaling.checked(key, list_of(is_positive, [count]), f"a list of {count} positive numbers"), float)
