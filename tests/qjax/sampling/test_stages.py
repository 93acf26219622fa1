"""The sampling arithmetic against NumPy references that sort."""

import jax
import numpy as np
import pytest

from pallas_kernels import Target
from qjax.sampling import stages as sampling

TARGETS = [Target.of("xla"), Target.H100]


def softmax(logits):
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def kept_by_sorting(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits)[: top_k or None]
    probabilities = softmax(logits[order].astype(np.float64) / temperature)
    before = np.cumsum(probabilities) - probabilities
    keep = ((before < top_p) | (top_p == 1)) & (probabilities >= min_p * probabilities[0])
    return set(order[keep].tolist())


def truncate(logits, settings, num_tokens, target=TARGETS[0]):
    temperature, top_k, top_p, min_p = np.array(settings, np.float32).T
    filters = sampling.Filters(top_k.astype(np.int32), top_p, min_p)
    truncated = jax.jit(sampling.truncate, static_argnums=3)(
        sampling.known_tokens(logits, num_tokens), temperature, filters, target
    )
    return [set(np.flatnonzero(np.isfinite(row)).tolist()) for row in np.asarray(truncated)]


@pytest.mark.parametrize("target", TARGETS)
def test_filters_keep_what_sorting_keeps(target):
    settings = [
        (temperature, top_k, top_p, min_p)
        for temperature in (1e-30, 0.6, 1.7)
        for top_k in (0, 1, 40, 1000)
        for top_p in (1e-40, 0.5, 0.9, 1)
        for min_p in (0, 0.05, 1)
    ]
    rng = np.random.default_rng(0)
    logits = rng.normal(rng.choice([-30, 0, 30], (len(settings), 1)), 3, (len(settings), 1000)).astype(np.float32)

    expected = [kept_by_sorting(row[:990], *setting) for row, setting in zip(logits, settings, strict=True)]
    assert truncate(logits, settings, 990, target) == expected


def test_filters_tell_neighbouring_floats_apart_and_keep_ties_together():
    above = np.nextafter(np.float32(5), np.float32(6))
    logits = np.array([[5, above, 5, -1]] * 2, np.float32)
    assert truncate(logits, [(1e9, 1, 1, 0), (1, 2, 1, 0)], 4) == [{1}, {0, 1, 2}]


@pytest.mark.parametrize("varying", ["keys", "steps"])
def test_draws_follow_the_tempered_distribution(varying):
    draws, logits = 20_000, np.array([2, 1, 0.5, 0, -1, -np.inf, -2, 9], np.float32)
    keys, steps = np.zeros((draws, 2), np.uint32), np.zeros(draws, np.int32)
    (keys[:, 1] if varying == "keys" else steps)[:] = np.arange(draws)

    known = sampling.known_tokens(np.tile(logits, (draws, 1)), 7)
    tokens = jax.jit(sampling.draw)(known, np.full(draws, 1.5, np.float32), keys, steps)

    expected = np.append(softmax(logits[:7] / 1.5), 0) * draws
    assert np.all(np.abs(np.bincount(tokens, minlength=8) - expected) <= 4 * np.sqrt(expected))


def test_greedy_skips_unknown_ids_and_flags_logits_that_are_not_finite():
    logits = np.array([[0, 2, 1, 9], [0, np.nan, 1, 0], [np.inf, 0, 1, 0], [0, 1, -np.inf, 0]], np.float32)
    assert sampling.greedy(logits, 3).tolist() == [1, *[sampling.NOT_FINITE] * 3]
    assert sampling.greedy(np.float32([[0, 2, 2, np.nan], [-0.0, 0, -1, np.inf]]), 3).tolist() == [1, 0]


@pytest.mark.parametrize(("size", "k"), [(7, 7), (50, 20), (5003, 20)])
def test_top_k_is_that_of_a_stable_sort(size, k):
    rng = np.random.default_rng(0)
    distinct, rising, lone = rng.normal(size=size), np.arange(size), np.where(np.arange(size) == 5, 0, -np.inf)
    values = np.array([distinct, distinct.round(), rising, -rising, lone], np.float32)
    top, ids = jax.jit(sampling.top_k, static_argnums=(1, 2))(values, k, Target.H100)
    np.testing.assert_array_equal(ids, np.argsort(-values, kind="stable")[:, :k])
    np.testing.assert_array_equal(top, np.take_along_axis(values, np.asarray(ids), axis=1))
