"""Texts that share a row, by `positions` or by `segment_ids`, give what each does alone."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import qjax
from qjax.model.batch import Batch
from tests.pallas_kernels.references import relative_error
from tests.qjax.model.models import WINDOWED, build, forward, needs_devices

WIDTH = 44
TOKENS = np.random.default_rng(0).integers(3, 250, (2, WIDTH))
# A text longer than the window, one of a single token, one that is interrupted, and ids in no order.
SEGMENTS = np.array([[7] * 3 + [0] * 30 + [-2] + [1] * 10, [4] * 15 + [2] * 12 + [4] * 17])
LENGTHS = np.array([40, 44])
slow = pytest.mark.slow


@pytest.fixture(scope="module", params=["learned positions", pytest.param("windows", marks=slow)])
def model(request, zoo):
    return build(zoo / "base-opt") if "learned" in request.param else build(WINDOWED)


def texts_of(segments, real=True):
    """The row and the columns of each text, and all of them as a batch that is padded on the right."""
    real = np.broadcast_to(real, segments.shape)
    places = [(b, np.flatnonzero((row == n) & real[b])) for b, row in enumerate(segments) for n in set(row[real[b]])]
    return places, np.array([np.pad(TOKENS[row, own], (0, WIDTH - len(own))) for row, own in places])


def assert_as_if_alone(model, logits, segments, real=True):
    places, batch = texts_of(segments, real)
    for (row, own), text in zip(places, batch, strict=True):
        alone = np.asarray(forward(model, text[None]))[0]
        np.testing.assert_allclose(np.asarray(logits)[row, own], alone[: len(own)], atol=1e-4)
    assert np.isfinite(logits).all()


def test_positions_that_jump_mean_what_they_do_in_transformers(zoo):
    reference = json.loads(Path(__file__).with_name("packed_reference.json").read_text())
    model = build(zoo / "gguf-qwen2-q4_k_m" / "model.gguf")
    with jax.default_matmul_precision("highest"):
        logits = model(reference["token_ids"], positions=reference["positions"])
    np.testing.assert_allclose(logits[..., 0], reference["first_logits"], atol=1e-4)


@pytest.mark.parametrize("masked", [False, True])
def test_positions_that_start_again_begin_a_text(model, masked):
    segments = np.cumsum(np.diff(SEGMENTS, prepend=99) != 0, axis=1)
    real = (np.arange(WIDTH) >= [[0], [2]]) & (np.arange(WIDTH) < LENGTHS[:, None]) if masked else None
    positions = np.ones_like(TOKENS)  # as transformers fills the padding
    for row, own in texts_of(segments, real if masked else True)[0]:
        positions[row, own] = np.arange(len(own))
    assert_as_if_alone(model, forward(model, TOKENS, real, positions), segments, real if masked else True)


def test_segments_with_padding_anywhere(model):
    real = np.random.default_rng(0).random(TOKENS.shape) > 0.1
    assert_as_if_alone(model, forward(model, TOKENS, real, segment_ids=SEGMENTS), SEGMENTS, real)


@slow
def test_segments_decide_beside_positions(model):
    positions, one_text = np.arange(WIDTH) % 5, 0 * SEGMENTS
    together, apart = (
        forward(model, TOKENS, None, positions, segment_ids=one_text),
        forward(model, TOKENS, None, positions),
    )
    assert abs(together - apart)[:, 5:].max(axis=-1).min() > 1e-2
    assert_as_if_alone(model, forward(model, TOKENS, None, np.arange(WIDTH), segment_ids=one_text), one_text)


@slow
def test_the_positions_that_a_mask_implies_change_nothing(model):
    real = np.random.default_rng(0).random(TOKENS.shape) > 0.2
    given = forward(model, TOKENS, real, np.where(real, real.cumsum(axis=1) - 1, 1))
    np.testing.assert_allclose(given[real], forward(model, TOKENS, real)[real], atol=1e-4)


def test_token_logprobs_of_packed_texts(model):
    real = np.arange(WIDTH) < LENGTHS[:, None]
    want = np.zeros(TOKENS.shape)
    for (row, own), text in zip(*texts_of(SEGMENTS, real), strict=True):
        logprobs = np.asarray(jax.nn.log_softmax(forward(model, text[None])[0] / 0.7))
        want[row, own[1:]] = logprobs[np.arange(len(own) - 1), text[1 : len(own)]]
    got = qjax.token_logprobs(model, np.where(real, TOKENS, -100), LENGTHS, segment_ids=SEGMENTS, temperature=0.7)
    np.testing.assert_allclose(got, want[:, 1:], atol=1e-4)
    np.testing.assert_array_equal(got == 0, want[:, 1:] == 0)


@jax.jit
def adapter_gradients(model, token_ids, lengths, segment_ids):
    graph, adapters, frozen = nnx.split(model, nnx.Param, ...)

    def loss(adapters):
        return qjax.token_logprobs(
            nnx.merge(graph, adapters, frozen), token_ids, lengths, segment_ids=segment_ids
        ).sum()

    return jnp.concatenate([leaf.reshape(-1) for leaf in jax.tree.leaves(jax.grad(loss)(adapters))])


@slow
def test_gradients_are_the_sum_of_each_texts(zoo):
    model = qjax.lora.add(build(zoo / "base-opt"), rank=2, targets=["k_proj"], key=jax.random.key(0))
    places, batch = texts_of(SEGMENTS, np.arange(WIDTH) < LENGTHS[:, None])
    want = adapter_gradients(model, batch, np.array([len(own) for _, own in places]), None)
    assert relative_error(adapter_gradients(model, TOKENS, LENGTHS, SEGMENTS), np.asarray(want)) < 1e-4


@slow
def test_learned_positions_limit_each_text_and_not_the_row(zoo):
    model = build(zoo / "base-opt")
    limit = model.config.max_position_embeddings
    ids, segments = np.resize(TOKENS, (1, limit + 40)), np.arange(limit + 40) // 10 > 0
    # The second text fills the context, and its padding follows.
    got = qjax.token_logprobs(model, ids, [limit + 10], segment_ids=segments.astype(int))
    alone = qjax.token_logprobs(model, ids[:, 10 : limit + 10], [limit])
    np.testing.assert_allclose(got[:, 10:], np.pad(alone, ((0, 0), (0, 30))), atol=1e-4)
    for too_long in ({"segment_ids": segments.astype(int)}, {"positions": np.arange(limit + 40)}):
        with pytest.raises(ValueError, match=f"learned {limit} positions"):
            model(ids, **too_long)


@slow
@needs_devices
def test_on_a_mesh_that_shares_the_batch(zoo):
    mesh, real = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2), np.arange(WIDTH) < LENGTHS[:, None]

    @jax.jit
    def run(model, ids, lengths, real, segments, positions):
        packed = {"segment_ids": segments}
        by_positions = model(ids, real, positions), model(ids, positions=positions)
        return model(ids, real, **packed), *by_positions, qjax.token_logprobs(model, ids, lengths, **packed)

    arguments = TOKENS, LENGTHS, real, SEGMENTS, np.tile(np.arange(WIDTH) % 9, (2, 1))
    want, model = run(build(zoo / "base-opt"), *arguments), build(zoo / "base-opt", mesh=mesh)
    with jax.set_mesh(mesh):
        got = run(model, *jax.device_put(arguments, NamedSharding(mesh, PartitionSpec("data"))))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), got, want)


def test_finding_the_texts_takes_memory_in_proportion_to_the_row():
    ids = jax.ShapeDtypeStruct((1, 2**16), jnp.int32)
    memory = jax.jit(Batch.of_texts).lower(ids, segments=ids).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 100 * ids.size


@pytest.mark.parametrize(
    ("segment_ids", "message"), [([[0.0, 1.0]], "must be integers"), ([[0, 1, 2]], "must have the shape")], ids=str
)
def test_bad_segment_ids(model, segment_ids, message):
    with pytest.raises(ValueError, match=f"segment_ids {message}"):
        model([[1, 2]], segment_ids=segment_ids)
    with pytest.raises(ValueError, match=f"segment_ids {message}"):
        qjax.token_logprobs(model, [[1, 2]], [2], segment_ids=segment_ids)
