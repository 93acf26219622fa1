"""Rotary settings that give a model's frequencies, which are all that its spec keeps of them."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.families.common import hf_rope
from checkpoints_convert.families.common.rope import Frequencies, base_frequencies, yarn_magnitude
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.formats.hf_writer.numbers import TOLERANCE, tidy
from checkpoints_convert.spec import Latent, ModelConfig, Rope

Keys = dict[str, Any]
LENGTH = "original_max_position_embeddings"


def rope_parameters(rope: Rope, config: ModelConfig, length: int | None = None) -> Keys:
    """The first guess that the reader turns into these frequencies. `length` is any known original context."""
    if not all(rope.frequencies):
        return _proportional(rope.frequencies)
    context = Settings({"max_position_embeddings": config.max_position_embeddings}, "config.json")
    for guess in _guesses(rope, config, length):
        with contextlib.suppress(CheckpointError):
            found = hf_rope.scaled(context, Settings(guess, ""), 2 * len(rope.frequencies), guess["rope_theta"]).rope
            if np.allclose(_numbers(found), _numbers(rope), rtol=TOLERANCE, atol=0):
                return guess
    raise ValueError("its rotary frequencies follow from none of the kinds of scaling that config.json has")


def _proportional(frequencies: tuple[float, ...]) -> Keys:
    """Only the first pairs turn."""
    (first, second, *_), pairs = frequencies, len(frequencies)
    theta, factor = tidy((first / second) ** pairs, 1e-9) if second else 1e4, tidy(1 / first) if first else 1
    keys = {
        "rope_type": "proportional",
        "rope_theta": theta,
        "partial_rotary_factor": sum(map(bool, frequencies)) / pairs,
    }
    return keys if factor == 1 else keys | {"factor": factor}


def _numbers(rope: Rope) -> tuple[float, ...]:
    return (*rope.frequencies, rope.magnitude)


def _guesses(rope: Rope, config: ModelConfig, length: int | None) -> Iterator[Keys]:
    given, pairs = np.array(rope.frequencies), len(rope.frequencies)
    if rope.short_frequencies:  # its factors are free, so any base will do
        sets = {"long_factor": given, "short_factor": np.array(rope.short_frequencies)}
        factors = {key: list(map(tidy, base_frequencies(2 * pairs, 1e4) / each)) for key, each in sets.items()}
        lengths = {LENGTH: rope.short_context, "attention_factor": rope.magnitude}
        yield {"rope_type": "longrope", "rope_theta": 1e4, **factors, **lengths}
        return
    # Scaling treats the fastest pairs alike, and the slowest, so their ratios show the base.
    ratios = (given[:-1] / given[1:])[[0, -1]] if pairs > 1 else [1e4]
    for theta in dict.fromkeys(tidy(ratio**pairs, tolerance) for tolerance in (1e-9, 1e-4) for ratio in ratios):
        base = base_frequencies(2 * pairs, theta)
        factor = tidy(base[-1] / given[-1], 2e-7)
        yield {"rope_type": "default", "rope_theta": theta}
        yield {"rope_type": "linear", "rope_theta": theta, "factor": factor}
        if factor > 1 and theta > 1 and (np.diff(given / base) < -1e-4 * (1 - 1 / factor)).any():
            yarn = _yarn(given / base, theta, factor, config.longest_context, length, rope.magnitude)
            llama3 = _llama3(given / base, base, factor, length)
            # A short blend fits both, but other programs know only YaRN in a model that adds to it.
            adds = length or any(isinstance(each, Latent) for each in config.attention.values())
            for kind in (yarn, llama3) if adds else (llama3, yarn):
                yield from ({"rope_theta": theta, **guess} for guess in kind)


def _ramp(places: Frequencies, shares: Frequencies, factor: float) -> tuple[float, float]:
    """Where slowing by `factor` starts and where it is complete, if the blend is linear in `places`."""
    slowed = (1 - shares) / (1 - 1 / factor)
    # Only steps within the blend are as steep as it is. The largest of those has least noise.
    rises, slopes = np.diff(slowed), np.diff(slowed) / np.diff(places)
    steepest = abs(slopes[rises > 1e-4]).max(initial=0)
    step = np.argmax(np.where(abs(slopes) > 0.999 * steepest, rises, 0))
    start = places[step] - slowed[step] / slopes[step]
    return float(start), float(start + 1 / slopes[step])


def _llama3(shares: Frequencies, base: Frequencies, factor: float, known: int | None) -> Iterator[Keys]:
    fast, slow = _ramp(base, shares, factor)
    if 0 < slow < fast:
        for tolerance in (1e-4, 1e-9):
            length = known or max(round(2 * math.pi / slow), 1)
            low, high = (tidy(length * end / (2 * math.pi), tolerance) for end in (slow, fast))
            blend = {"low_freq_factor": low, "high_freq_factor": high}
            yield {"rope_type": "llama3", "factor": factor, LENGTH: length, **blend}


def _yarn(
    shares: Frequencies, theta: float, factor: float, context: int, known: int | None, magnitude: float
) -> Iterator[Keys]:
    pairs = len(shares)
    # If the blend runs past the last pair, only the usual magnitude tells the factor.
    implied = tidy(math.exp(min(10 * (magnitude - 1), 20)), 1e-6)
    for each in dict.fromkeys((max(factor, implied), factor)):
        length = known or max(int(context / each), 1)
        usual: Keys = {"rope_type": "yarn", "factor": each, LENGTH: length}
        if not math.isclose(magnitude, yarn_magnitude(each), rel_tol=TOLERANCE):
            usual["attention_factor"] = magnitude
        yield usual
        yield usual | {"truncate": False}
    first, last = _ramp(np.arange(pairs, dtype=float), shares, factor)

    def turns(pair: float, tolerance: float) -> float:
        return tidy(length / (2 * math.pi) * theta ** -(min(max(pair, -1), 2 * pairs) / pairs), tolerance)

    yield usual | {"beta_fast": turns(first + 0.4, 1e-2), "beta_slow": turns(last - 0.4, 1e-2)}
    yield usual | {"beta_fast": turns(first, 1e-9), "beta_slow": turns(last, 1e-9), "truncate": False}
