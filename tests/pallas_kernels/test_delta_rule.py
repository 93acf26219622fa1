"""The delta rule's forms, against its definition a token at a time in float64."""

import dataclasses

import jax
import numpy as np
import pytest

from pallas_kernels import DeltaState, DeltaTokens, Places, Target, Texts, delta_rule, delta_rule_texts, explain_delta
from pallas_kernels.recurrent import api

KEY_HEADS, HEADS, K, V, TAPS = 2, 4, 8, 6, 4
CHANNELS = 2 * KEY_HEADS * K + HEADS * V
WEIGHTS = np.random.default_rng(0).normal(size=(CHANNELS, TAPS)).astype(np.float32)
advance = jax.jit(lambda *arguments: delta_rule(*arguments, Target.of("xla")))
within_texts = jax.jit(delta_rule_texts)


def text(seed, length):
    """A row for each token: its channels, and then each head's log of decay and strength."""
    rng = np.random.default_rng(seed)
    log_decay = -np.exp(rng.normal(size=(length, HEADS)) * [1, 1, 1, 4] + [-6, -2, 1, 0])
    return np.hstack([rng.normal(size=(length, CHANNELS)), log_decay, rng.random((length, HEADS))]).astype(np.float32)


def tokens_of(rows):
    return DeltaTokens(*np.split(rows, [CHANNELS, CHANNELS + HEADS], axis=-1), WEIGHTS, KEY_HEADS, K)


def defined(rows):
    qkv, log_decay, strength = np.split(rows.astype(np.float64), [CHANNELS, CHANNELS + HEADS], axis=-1)
    padded, matrices, outputs = np.pad(qkv, ((TAPS - 1, 0), (0, 0))), np.zeros((HEADS, K, V)), []
    for t in range(len(rows)):
        mixed = (padded[t : t + TAPS].T * WEIGHTS).sum(1)
        q, k, v = np.split(mixed / (1 + np.exp(-mixed)), [KEY_HEADS * K, 2 * KEY_HEADS * K])
        q, k = (x / np.sqrt((x * x).sum(1, keepdims=True) + 1e-6) for x in (q.reshape(-1, K), k.reshape(-1, K)))
        for head, (matrix, value) in enumerate(zip(matrices, v.reshape(-1, V), strict=True)):
            matrix *= np.exp(log_decay[t, head])
            matrix += np.outer(k[head // 2], strength[t, head] * (value - k[head // 2] @ matrix))
            outputs.append(q[head // 2] @ matrix / K**0.5)
    return np.reshape(outputs, (len(rows), HEADS, V))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5, equal_nan=False)


def used_slots(count):
    return DeltaState(np.full((count, TAPS - 1, CHANNELS), np.nan, "f4"), np.full((count, HEADS, K, V), np.nan, "f4"))


def test_texts_may_be_interleaved_with_each_other_and_with_padding():
    rows = np.stack([text(1, 150), text(2, 150), text(3, 150)])
    rows[2, :, :CHANNELS], rows[2, :, -HEADS:] = rows[2, 0, :CHANNELS], 0.999  # one key, over and over
    segments = np.stack([np.repeat([7, 2, 7, 3, 4], [30, 60, 55, 1, 4]), np.zeros(150, int), np.zeros(150, int)])
    real = np.stack([np.arange(150) % 11 > 0, np.arange(150) >= 70, np.ones(150, bool)])
    out = within_texts(tokens_of(np.where(real[..., None], rows, np.nan)), Texts(real, segments))
    for row, segment in ((0, 7), (0, 2), (0, 3), (0, 4), (1, 0), (2, 0)):
        own = real[row] & (segments[row] == segment)
        assert_close(np.asarray(out)[row, own], defined(rows[row, own]))
    assert not np.asarray(out)[~real].any()


def test_mixed_steps_continue_sequences_and_leave_states_where_the_table_changes():
    first, second = text(4, 200), text(5, 70)
    branch = np.vstack([first[:128], text(6, 2)])
    texts, tables = (first, second, branch), np.array([[3, 3, 0, 0], [1, 4, 4, 4], [9, 3, 2, 2]], np.int32)
    state, expected = used_slots(6), list(map(defined, texts))
    for singles, chunks in [
        ([], [(0, 0, 64), (1, 0, 63)]),
        ([(1, 63)], [(0, 64, 194)]),
        ([(1, 64), (0, 194)], [(2, 128, 129)]),
        ([(2, 129)], [(1, 0, 1)]),
    ]:
        rows, positions = np.full((256, first.shape[1]), np.nan, "f4"), np.full(256, -1, np.int32)
        strips, want, place = np.full(4, -1, np.int32), np.zeros((256, HEADS, V)), 0
        spans = [*((sequence, start, start + 1) for sequence, start in singles), *chunks]
        for index, (sequence, start, stop) in enumerate(spans):
            if index >= len(singles):
                place += -place % 64
                strips[place // 64 : (place + stop - start + 63) // 64] = index
            own, place = slice(place, place + stop - start), place + stop - start
            rows[own], positions[own], want[own] = (
                texts[sequence][start:stop],
                range(start, stop),
                expected[sequence][start:stop],
            )
        table = tables[[span[0] for span in spans] + [0] * (3 - len(spans))]
        out, state = advance(tokens_of(rows[None]), state, Places(positions[None], table, strips))
        assert_close(out[0], want)
    assert np.isnan(state.tails[5]).all() and np.isnan(state.matrices[5]).all()


def test_rows_continue_from_anywhere_and_an_empty_one_keeps_its_state():
    texts, state, starts = np.stack([text(7, 160), text(8, 160)]), used_slots(2), np.zeros(2, int)
    expected = np.stack(list(map(defined, texts)))
    for counts in ([2, 70], [70, 0], [1, 70]):
        index = starts[:, None] + np.arange(70)
        real = np.arange(70) < np.array(counts)[:, None]
        places = Places(np.where(real, index, -1), np.array([[1], [0]]))
        out, state = advance(tokens_of(texts[[[0], [1]], index]), state, places)
        assert_close(out, expected[[[0], [1]], index] * real[..., None, None])
        starts += counts


def test_the_first_kernel_that_can_run_is_chosen_and_otherwise_the_reason_is_given(monkeypatch):
    assert explain_delta("bfloat16", 128, 128, Target.H100) == Target.H100.why_no_kernel("the delta rule has no kernel")
    with pytest.raises(ValueError, match="backend='pallas' cannot run"):
        explain_delta("bfloat16", 128, 128, dataclasses.replace(Target.H100, backend="pallas"))
    kernel = api.XLA._replace(obstacle=lambda dtype, key_size, value_size: None if key_size == 128 else "too small")
    monkeypatch.setattr(api, "KERNELS", (kernel,))
    reasons = [explain_delta("bfloat16", size, 128, Target.H100) for size in (128, 32)]
    assert reasons == [Target.H100.why_no_kernel(), Target.H100.why_no_kernel("too small")]
    assert "Hopper" in explain_delta("bfloat16", 128, 128, Target("cpu", "cpu"))
