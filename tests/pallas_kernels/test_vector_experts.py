"""A few tokens' experts on the single-token kernel."""

import functools

import numpy as np
import pytest

from pallas_kernels import (
    Experts,
    Linear,
    Ranking,
    Stacking,
    Sum,
    prepare,
    prepare_experts,
    route_experts,
)
from tests.pallas_kernels.references import BF16, random_weight, relative_error, rounded
from tests.pallas_kernels.test_vector import GATES, INPUTS, normed_rows, on_hopper, random_row


def check_experts(
    check, name, width, inner, tokens, per_token, experts, rounds=False, count=4, shared=False, clipping=None
):
    """The gate and up, and then down, of `count` of the `experts`. Some keys are equal, and some infinite.

    With `clipping` they have biases too, as gpt-oss's do.
    """
    rng, first = np.random.default_rng(0), None if count == experts else np.int32([experts - count])
    keys = rng.choice(np.float32([-np.inf, -3, -1.5, -1]), (tokens, experts))
    for own in keys:
        own[rng.permutation(range(max(experts - count - 2, 0), experts))[:4]] = 0.5, 0.0, -0.0, -0.5
    chosen = np.argsort(-keys, axis=1, kind="stable")[:, :per_token]
    weights = np.exp(np.take_along_axis(keys, chosen, 1) - 0.5) * (1 + chosen % 2) / 2
    stackings, inputs = (Stacking(count, inner, 2), Stacking(count, width)), INPUTS[name] if rounds else None
    pairs = [random_weight(name, (each.total_rows, size)) for each, size in zip(stackings, (width, inner), strict=True)]
    (gates, ups), downs = pairs[0][1].reshape(2, count, inner, width), pairs[1][1].reshape(count, width, inner)
    rows, xs = normed_rows(tokens, width)
    biases = [rng.normal(size=each.total_rows).astype(BF16) if clipping else None for each in stackings]
    (shared_w, shared_matrix), (shared_row, shared_x) = (
        random_weight(name, (width, inner)),
        random_row("silu", inner, BF16),
    )

    def taken(x):
        return rounded(x[None], inputs.scheme, None)[0] if rounds else x

    def expert(index, x):
        if clipping:
            (limit, slope), (gate_bias, up_bias) = clipping, biases[0].reshape(2, count, inner)[:, index]
            gate, up = np.minimum(gates[index] @ x + gate_bias, limit), ups[index] @ x + up_bias
            between = (np.clip(up, -limit, limit) + 1) * GATES["silu"](slope * gate) / slope
            return downs[index] @ between.astype(BF16).astype(np.float64) + biases[1].reshape(count, width)[index]
        between = GATES["silu"](gates[index] @ taken(x)) * (ups[index] @ taken(x))
        return downs[index] @ taken(between.astype(BF16).astype(np.float64))

    def weigh(chosen, shares):
        return shares * (1 + chosen % 2), 2

    def mixture(rows, stacks, biases, ranking, beside, backend):
        first, second = (
            Experts(prepare_experts(w, own, BF16, inputs, backend), own, inputs, bias)
            for w, own, bias in zip(stacks, stackings, biases, strict=True)
        )
        gate = functools.partial(Sum.activated, activation="silu", gated=True, clipping=clipping)
        beside = beside and (beside[0], Linear(prepare(beside[1], BF16, inputs, backend), inputs))
        y, other = route_experts(rows, ranking, weigh, [first], second, gate, backend, beside)
        assert (other is not None) == (shared and backend.backend != "xla" and not (rounds and inner % 256))
        return y, other

    def verify(results):
        """XLA rounds each product to bfloat16, which sends some of the rounded inputs the other way."""
        y, other = results
        assert other is None or relative_error(other[0], shared_matrix @ taken(shared_x)) < 2**-7
        for own, x, *choices in zip(y, xs, chosen - (experts - count), weights, strict=True):
            want = sum(weight * expert(index, x) for index, weight in zip(*choices, strict=True) if index >= 0)
            assert relative_error(own, want) < (2**-5 if rounds else 2**-7)

    beside = (shared_row, shared_w) if shared else None
    check(mixture, (rows, [w for w, _ in pairs], biases, Ranking(keys, per_token, count, first), beside), verify)


@pytest.mark.simulated
def test_a_token_finds_its_experts_among_those_of_several_devices(check):
    """A shared expert's last product joins theirs, and takes slices even of the choices that are idle here."""
    check_experts(check, "nested4-offset", 512, 256, 1, 4, 64, shared=True)


def test_folded_experts_with_biases_and_a_clipped_gate(check):
    check_experts(check, "int5-group32", 64, 64, 1, 2, 32, clipping=(2.0, 1.702))


@pytest.mark.exhaustive
def test_the_experts_of_two_tokens(check):
    check_experts(check, "int4-group128", 256, 256, 2, 2, 9, count=8)


@pytest.mark.exhaustive
@pytest.mark.hopper_only
def test_a_tokens_experts_with_rounded_inputs(check):
    check_experts(check, "fp8-block", 512, 512, 1, 2, 4, rounds=True, shared=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "inner", "rounds"),
    [
        ("nested6-group16", 768, False),
        ("fp8-block", 1536, True),
        ("fp8-block", 768, True),
        ("fp8-block", 704, True),
        ("int8-channel", 512, True),
        ("nvfp4", 704, False),
    ],
)
def test_experts_at_real_shapes(name, inner, rounds):
    check_experts(on_hopper, name, 2048, inner, 1, 8, 256, rounds, count=6, shared=True)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4])
def test_experts_of_gpt_oss_shapes(tokens):
    check_experts(on_hopper, "nested-table", 2880, 2880, tokens, 4, 32, count=6, clipping=(7.0, 1.702))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "rounds"), [("nested4-offset", False), ("fp8-block", True)])
def test_the_experts_of_a_small_batch(name, rounds):
    check_experts(on_hopper, name, 512, 256, 8, 8, 128, rounds, count=128)
