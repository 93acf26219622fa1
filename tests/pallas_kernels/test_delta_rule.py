"""The delta rule's forms, against its definition a token at a time in float64."""

import dataclasses
import os
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import (
    DeltaState,
    DeltaTokens,
    Places,
    Target,
    Texts,
    delta_rule,
    delta_rule_texts,
    explain_delta,
)
from tests.pallas_kernels.conftest import HOPPER, execute, interpret, interprets
from tests.pallas_kernels.references import BF16

pytestmark = pytest.mark.hopper_only

TAPS = 4


class Layer(NamedTuple):
    """A text has a row for each token: its channels, its outputs' gates, and each head's strength and step."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    dtype: type = np.float32

    @property
    def channels(self):
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def taps(self):
        return np.random.default_rng(0).normal(size=(self.channels, TAPS)).astype(np.float32)

    @property
    def weights(self):
        """Each head's log of rate and its step's bias, and the norm's gain and eps."""
        gain = np.linspace(0.5, 1.5, self.value_size, dtype="f4")
        return *np.random.default_rng(1).uniform(-1, 1, (2, self.heads)).astype("f4"), gain, 0.5

    def text(self, seed, length, *, repeats=False):
        """Heads range from a long memory to sudden forgetting. One key, over and over, is the hardest to solve."""
        rng, shape = np.random.default_rng(seed), (length, self.heads)
        spread, mean = (np.resize(each, self.heads) for each in ([1, 8, 1, 1], [-6, 0, -2, 2]))
        qkv, strength = rng.normal(size=(length, self.channels)), 2 * rng.normal(size=shape)
        if repeats:
            qkv[:], strength[:] = qkv[0], 7
            # A query at right angles to the one key would give nothing, beside which any rounding is large.
            q, k, _ = np.split(qkv, [keys := self.key_heads * self.key_size, 2 * keys], axis=1)
            q[:] = k * np.sign(self.taps[: 2 * keys].sum(1).reshape(2, -1).prod(0))
        wide = np.hstack([qkv, rng.normal(size=(length, self.heads * self.value_size))]).astype(self.dtype)
        return np.hstack([wide.astype("f4"), strength, rng.normal(size=shape) * spread + mean]).astype("f4")

    def tokens(self, rows):
        """In terms that sum exactly."""
        wide, narrow = np.split(np.stack([2 * rows, -rows]), [-2 * self.heads], axis=-1)
        return DeltaTokens(wide, narrow, self.taps, *self.weights, self.key_heads, self.key_size, np.dtype(self.dtype))

    def defined(self, rows):
        qkv, gates, strength, step = np.split(rows.astype("f8"), [self.channels, -2 * self.heads, -self.heads], axis=-1)
        (log_rate, step_bias, gain, eps), strength = self.weights, 1 / (1 + np.exp(-strength))
        log_decay = -np.exp(log_rate) * np.log1p(np.exp(step + step_bias))
        padded, taps, size = np.pad(qkv, ((TAPS - 1, 0), (0, 0))), self.taps, self.key_size
        matrices, outputs = np.zeros((self.heads, size, self.value_size)), []
        for t in range(len(rows)):
            mixed = (padded[t : t + TAPS].T * taps).sum(1)
            *both, v = np.split(mixed / (1 + np.exp(-mixed)), [self.key_heads * size, 2 * self.key_heads * size])
            both = np.reshape(both, (2, -1, size)).repeat(self.heads // self.key_heads, axis=1)
            heads = zip(matrices, *both / np.sqrt((both**2).sum(2, keepdims=True) + 1e-6), strict=True)
            for head, (matrix, q, k) in enumerate(heads):
                matrix *= np.exp(log_decay[t, head])
                matrix += np.outer(k, strength[t, head] * (v.reshape(self.heads, -1)[head] - k @ matrix))
                outputs.append(q @ matrix / size**0.5)
        raw = np.reshape(outputs, (len(rows), self.heads, self.value_size))
        normed = raw * gain / np.sqrt((raw**2).mean(-1, keepdims=True) + eps)
        return normed * (gates / (1 + np.exp(-gates))).reshape(raw.shape)

    def used_slots(self, count):
        shapes = (count, TAPS - 1, self.channels), (count, self.heads, self.value_size, self.key_size)
        return DeltaState(*(np.full(shape, np.nan, "f4") for shape in shapes))


SMALL, NARROWEST = Layer(2, 4, 8, 6), Layer(1, 2, 64, 64, BF16)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5, equal_nan=False)


def assert_rounded(found, expected):
    """Each head's error in 16 tokens, against its own size. The kernels round operands to 11 bits."""
    starts, expected = np.arange(0, expected[..., 0, 0].size, 16), expected.reshape(-1, *expected.shape[-2:])
    errors = np.reshape(found, expected.shape) - expected
    error, size = (np.sqrt(np.add.reduceat((each**2).sum(-1), starts)) for each in (errors, expected))
    assert (error <= 2**-8 * size).all()


def in_turn(layer, slots, steps, compare):
    """An operation, its arguments and its check, for `steps` of (rows, places, expected). The last slot is nobody's."""

    def operation(state, inputs, backend):
        outputs, advance = [], jax.jit(delta_rule, static_argnums=3)
        for tokens, places in inputs:
            out, state = advance(tokens, state, places, backend)
            outputs.append(out)
        return outputs, state

    def verify(result):
        for found, (_, places, expected) in zip(result[0], steps, strict=True):
            compare(np.where(places.positions[..., None, None] < 0, 0, found), expected)
        assert all(np.isnan(each[-1]).all() for each in result[1])

    return operation, (layer.used_slots(slots + 1), [(layer.tokens(rows), places) for rows, places, _ in steps]), verify


def step_by_step(operation, arguments, verify):
    """On XLA. Steps of one shape share a program."""
    verify(operation(*arguments, Target.of("xla")))


def mixed_steps(layer, compare):
    first, second = layer.text(4, 200), layer.text(5, 70, repeats=True)
    branch = np.vstack([first[:128], layer.text(6, 2)])
    texts, tables = (first, second, branch), np.array([[3, 3, 0, 0], [1, 4, 4, 4], [9, 3, 2, 2]], np.int32)
    expected, steps = list(map(layer.defined, texts)), []
    for singles, chunks in [
        ([], [(0, 0, 64), (1, 0, 63)]),
        ([(1, 63)], [(0, 64, 194)]),
        ([(1, 64), (0, 194)], [(2, 128, 129)]),
        ([(2, 129)], [(1, 0, 1)]),
    ]:
        rows, positions = np.full((256, first.shape[1]), np.nan, "f4"), np.full(256, -1, np.int32)
        strips, want, place = np.full(4, -1, np.int32), np.zeros((256, *expected[0].shape[1:])), 0
        spans = [*((sequence, start, start + 1) for sequence, start in singles), *chunks]
        for index, (sequence, start, stop) in enumerate(spans):
            if index >= len(singles):
                place += -place % 64
                strips[place // 64 : (place + stop - start + 63) // 64] = index
            own, place = slice(place, place + stop - start), place + stop - start
            rows[own], want[own] = texts[sequence][start:stop], expected[sequence][start:stop]
            positions[own] = range(start, stop)
        table = tables[[span[0] for span in spans] + [0] * (3 - len(spans))]
        steps.append((rows[None], Places(positions[None], table, strips), want[None]))
    return in_turn(layer, 5, steps, compare)


def rows_of(layer, table, width, runs, compare):
    """Each of the `runs` has, for each row, where it goes on from and how many new tokens it has."""
    texts, steps = [layer.text(0, 0)] * len(table), []
    for seed, run in enumerate(runs):
        rows, positions = np.full((len(run), width, texts[0].shape[1]), np.nan, "f4"), np.full((len(run), width), -1)
        want = np.zeros((len(run), width, layer.heads, layer.value_size))
        for row, (start, count) in enumerate(run):
            texts[row] = np.vstack([texts[row][:start], layer.text([seed, row], count)])
            rows[row, :count], want[row, :count] = texts[row][start:], layer.defined(texts[row])[start:]
            positions[row, :count] = range(start, start + count)
        steps.append((rows, Places(positions, np.array(table)), want))
    return in_turn(layer, np.max(table) + 1, steps, compare)


ROWS = [[1], [0]], 70, [[(0, 2), (0, 70)], [(2, 70), (70, 0)], [(72, 1), (70, 70)]]


def test_texts_may_be_interleaved_with_each_other_and_with_padding():
    rows = np.stack([SMALL.text(1, 150), SMALL.text(2, 150), SMALL.text(3, 150, repeats=True)])
    segments = np.stack([np.repeat([7, 2, 7, 3, 4], [30, 60, 55, 1, 4]), np.zeros(150, int), np.zeros(150, int)])
    real = np.stack([np.arange(150) % 11 > 0, np.arange(150) >= 70, np.ones(150, bool)])
    out = jax.jit(delta_rule_texts)(SMALL.tokens(np.where(real[..., None], rows, np.nan)), Texts(real, segments))
    for row, segment in ((0, 7), (0, 2), (0, 3), (0, 4), (1, 0), (2, 0)):
        own = real[row] & (segments[row] == segment)
        assert_close(np.asarray(out)[row, own], SMALL.defined(rows[row, own]))


def test_mixed_steps_continue_sequences_and_leave_states_where_the_table_changes():
    step_by_step(*mixed_steps(SMALL, assert_close))


def test_rows_continue_from_anywhere_and_an_empty_one_keeps_its_state():
    step_by_step(*rows_of(SMALL, *ROWS, assert_close))


def test_tokens_that_are_only_tried_leave_the_state_as_it_was():
    text, table, target = SMALL.text(0, 9)[None], np.array([[1]]), Target.of("xla")
    first, later = Places(np.arange(4)[None], table), Places(np.arange(4, 9)[None], table)
    advance = jax.jit(delta_rule, static_argnames=("target", "keeps"))
    _, state = advance(SMALL.tokens(text[:, :4]), SMALL.used_slots(2), first, target)
    out, after = advance(SMALL.tokens(text[:, 4:]), state, later, target, keeps=False)
    assert_close(out[0], SMALL.defined(text[0])[4:])
    jax.tree.map(np.testing.assert_array_equal, after, state)


def test_the_kernels_in_rows(check):
    check(*rows_of(NARROWEST, ROWS[0], 70, [[(0, 70), (0, 2)], [(70, 0), (2, 66)]], assert_rounded))


def test_single_tokens_on_their_kernel_are_float32(check):
    runs = [[(0, 1), (0, 0)], [(1, 1), (0, 1)], [(2, 0), (1, 1)], [(2, 1), (2, 1)]]
    check(*rows_of(Layer(1, 2, 64, 128, np.float16), ROWS[0], 1, runs, assert_close))


@pytest.mark.parametrize(
    "layer",
    [
        Layer(2, 6, 128, 128, BF16),
        *(pytest.param(Layer(2, 2, 64, size, BF16), marks=pytest.mark.exhaustive) for size in (192, 256)),
    ],
)
def test_warpgroups_share_out_the_convolution_and_pool_the_norm(check, layer):
    check(*rows_of(layer, [[1, 0]], 2, [[(0, 2)], [(2, 1)]], assert_close))


def test_a_few_tokens_are_float32_too(check):
    check(*rows_of(NARROWEST, ROWS[0], 4, [[(0, 4), (0, 1)], [(4, 0), (1, 3)], [(4, 2), (4, 4)]], assert_close))


@interprets
@pytest.mark.exhaustive
def test_mixed_steps_at_the_real_head_size_in_the_interpreter():
    interpret(*mixed_steps(Layer(1, 2, 128, 128, BF16), assert_rounded))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [32, 48])
def test_real_sizes(heads):
    layer = Layer(16, heads, 128, 128, BF16)
    execute("pallas", *mixed_steps(layer, assert_rounded))
    execute("pallas", *rows_of(layer, ROWS[0], 8, [[(0, 8), (0, 1)], [(8, 5), (1, 8)]], assert_close))
    execute("pallas", *rows_of(layer, [[0]], 2048, [[(0, 2000)], [(2000, 100)]], assert_rounded))


KEEP_THE_CARD_BUSY = """
import jax.numpy as jnp
x = jnp.eye(4096)
print((x @ x)[0, 0], flush=True)
while True:
    (x @ x).block_until_ready()
"""


@pytest.mark.gpu
@pytest.mark.exhaustive
@pytest.mark.parametrize("batch", [1, 32])
def test_blocks_that_wait_for_each_other_give_the_same_bits_beside_another_process(batch):
    layer, slots = Layer(16, 48, 128, 128, BF16), jnp.arange(batch)[:, None]
    tokens = [layer.tokens(layer.text(seed, batch)[:, None]) for seed in range(2)]

    @jax.jit
    def run(state, tokens):
        def two_steps(index, carry):
            state, digest = carry
            for step, each in enumerate(tokens):
                places = Places(jnp.full((batch, 1), 2 * index + step), slots)
                out, state = delta_rule(each, state, places, Target.of("pallas"))
                digest = 31 * digest + out.view(jnp.uint32)  # The state would soon forget a wrong step.
            return state, digest

        return jax.lax.fori_loop(0, 50_000, two_steps, (state, jnp.zeros((batch, 1, 48, 128), jnp.uint32)))

    alone = jax.device_get(run(layer.used_slots(batch), tokens))
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with subprocess.Popen([sys.executable, "-c", KEEP_THE_CARD_BUSY], env=environment, stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            beside = jax.device_get(run(layer.used_slots(batch), tokens))
            assert other.poll() is None
        finally:
            other.kill()
    assert all(np.isfinite(each).all() for each in alone[0])
    jax.tree.map(np.testing.assert_array_equal, beside, alone)


@pytest.mark.slow
def test_a_mapped_step_gives_way_to_xla():
    operation, arguments, verify = rows_of(NARROWEST, [[0]], 1, [[(0, 1)], [(1, 1)]], assert_close)
    twice = jax.tree.map(lambda each: jnp.stack([each, each]), arguments)
    verify(jax.tree.map(lambda each: each[1], jax.jit(jax.vmap(lambda own: operation(*own, Target.H100)))(twice)))


def test_the_reason_for_running_on_xla():
    assert explain_delta("bfloat16", 128, 128, Target.H100) == Target.H100.why_no_kernel()
    assert "NVIDIA GPU" in explain_delta("bfloat16", 128, 128, Target("cpu", "cpu"))
    if Target.H100.why_no_kernel() is None:
        assert "only for Hopper" in explain_delta("bfloat16", 128, 128, dataclasses.replace(HOPPER, backend="mma"))
    for arguments in (("float32", 128, 128), ("bfloat16", 32, 128), ("bfloat16", 128, 96)):
        with pytest.raises(ValueError, match="backend='pallas' cannot run"):
            explain_delta(*arguments, HOPPER)
