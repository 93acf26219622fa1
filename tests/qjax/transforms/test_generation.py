"""`generate_tokens`, the steps below it, and its export."""

import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax.model import Decoder
from qjax.transforms import generation
from tests.qjax.model.models import ONLY_KERNELS, build, forward, needs_kernels

PROMPTS = [[5, 17, 200, 31, 9, 77], [1, 44], [300, 301, 302, 303]]
LENGTHS = np.array([len(prompt) for prompt in PROMPTS])
TOKENS = np.array([prompt + [-1] * (6 - len(prompt)) for prompt in PROMPTS])
KEY, STEPS = np.array([0, 7], np.uint32), 62  # the first row crosses into a second page
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def llm(zoo):
    return qjax.load(zoo / "ct-w4a16-group128", dtype="float32", max_num_seqs=4, generation_config=None)


def greedy(model, lengths=LENGTHS, ends=(0,)):
    return qjax.generate_tokens(model, TOKENS, lengths, KEY, max_tokens=STEPS, eos_token_ids=ends)


def logprobs_before_each(model, result):
    """From one pass over prompts and answers, with no cache."""
    rows = [
        np.pad([*prompt, *row], (0, 6 - len(prompt))) for prompt, row in zip(PROMPTS, result.token_ids, strict=True)
    ]
    logprobs = jax.nn.log_softmax(np.asarray(forward(model, np.array(rows))))
    return np.array(
        [row[n - 1 :][: result.token_ids.shape[1]] for row, n in zip(np.asarray(logprobs), LENGTHS, strict=True)]
    )


def test_greedy_tokens_and_logprobs_are_the_engines(llm):
    result = jax.device_get(greedy(llm.model))
    outputs = llm.generate(PROMPTS, max_tokens=STEPS, ignore_eos=True, logprobs=0)
    assert result.token_ids.tolist() == [output.token_ids for output in outputs]
    want = [[step[token] for step, token in zip(out.logprobs, out.token_ids, strict=True)] for out in outputs]
    np.testing.assert_allclose(result.logprobs, want, atol=1e-4)
    assert result.lengths.tolist() == [STEPS] * 3


def test_rows_end_alone_and_are_zero_after(llm):
    whole = jax.device_get(greedy(llm.model))
    end = whole.token_ids[0, 3]
    result = jax.device_get(greedy(llm.model, LENGTHS * [1, 1, 0], [end]))
    lengths = [[*row, end].index(end) + (end in row) for row in whole.token_ids[:2].tolist()] + [0]
    assert result.lengths.tolist() == lengths
    kept = np.arange(STEPS) < np.array(lengths)[:, None]
    np.testing.assert_array_equal(result.token_ids, whole.token_ids * kept)
    np.testing.assert_allclose(result.logprobs, whole.logprobs * kept, atol=1e-4)


def test_a_row_with_logits_that_are_not_finite_ends_there(llm):
    broken = jax.tree.map(lambda leaf: leaf * jnp.nan if leaf is llm.model.final_norm.weight else leaf, llm.model)
    result = greedy(broken)
    assert (result.token_ids[:, 0].tolist(), result.lengths.tolist()) == ([-1] * 3, [1] * 3)
    assert np.isnan(result.logprobs[:, 0]).all()


@slow
@pytest.mark.parametrize(("between_checks", "max_tokens"), [(1, 300), (8, 301), (8, 2)])
def test_the_loop_stops_once_every_row_has(llm, monkeypatch, between_checks, max_tokens):
    steps, step = [], Decoder.step

    def counted(*arguments):
        jax.debug.callback(lambda: steps.append(1))
        return step(*arguments)

    whole = np.asarray(greedy(llm.model).token_ids)
    monkeypatch.setattr(Decoder, "step", counted)
    monkeypatch.setattr(generation, "_steps_between_checks", lambda *_: between_checks)
    result = qjax.generate_tokens(llm.model, TOKENS, LENGTHS, KEY, max_tokens=max_tokens, eos_token_ids=whole[:, 2])
    jax.effects_barrier()
    assert 1 < result.lengths.max() <= min(3, max_tokens)
    assert len(steps) == 1 + max(result.lengths.max() - 1, between_checks)
    for row, length, expected in zip(result.token_ids.tolist(), result.lengths.tolist(), whole.tolist(), strict=True):
        assert row == expected[:length] + [0] * (max_tokens - length)


@slow
def test_a_row_ends_with_the_context_and_never_leaves_the_tokenizers_ids(zoo):
    model = qjax.load(zoo / "base-opt").model
    model.num_tokens, context = 20, model.config.max_position_embeddings
    ids, lengths = np.full((3, context), 5), [context - 9, context - 1, context]
    result = qjax.generate_tokens(model, ids, lengths, KEY, max_tokens=12, temperature=5.0)
    assert result.lengths.tolist() == [9, 1, 0]
    assert np.isfinite(result.logprobs).all()
    assert result.token_ids.max() < 20


@slow
def test_sampling_under_scan_with_traced_settings(llm):
    @jax.jit
    def rounds(model, keys, temperatures, top_ks):
        def one(_, settings):
            key, temperature, top_k = settings
            options = {"max_tokens": 4, "temperature": temperature, "top_k": top_k}
            return None, qjax.generate_tokens(model, TOKENS, LENGTHS, key, **options)

        return jax.lax.scan(one, None, (keys, temperatures, top_ks))[1]

    count = 400
    temperatures, top_ks = np.array([0, 9, *[2.0] * count], np.float32), np.array([0, 1, *[3] * count])
    results = jax.device_get(rounds(llm.model, jax.random.split(jax.random.key(0), count + 2), temperatures, top_ks))
    for cold in results.token_ids[:2]:
        np.testing.assert_array_equal(cold, greedy(llm.model).token_ids[:, :4])

    last = jax.tree.map(lambda leaf: leaf[-1], results)
    logprobs = logprobs_before_each(llm.model, last)
    np.testing.assert_allclose(
        last.logprobs, np.take_along_axis(logprobs, last.token_ids[..., None], 2)[..., 0], atol=1e-4
    )
    for row, drawn in zip(logprobs[:, 0], results.token_ids[2:, :, 0].T, strict=True):
        top = np.argsort(-row)[:3]
        assert set(drawn) <= set(top)
        shares = [(drawn == token).mean() for token in top]
        np.testing.assert_allclose(shares, jax.nn.softmax(row[top] / 2), atol=0.1)  # four standard errors


@slow
def test_vmap_over_keys_is_a_loop_over_them(llm):
    sample = functools.partial(qjax.generate_tokens, llm.model, TOKENS, LENGTHS, max_tokens=5, temperature=1.0)
    keys = jax.random.split(jax.random.key(0), 2)
    together = jax.vmap(sample)(keys).token_ids
    np.testing.assert_array_equal(together, [sample(key).token_ids for key in keys])
    assert (together[0] != together[1]).any()


@slow
@pytest.mark.parametrize("mesh", [None, (3, 2)], ids=str)
def test_steps_give_the_logits_of_a_whole_pass(zoo, llm, mesh):
    if mesh and jax.device_count() < 6:
        pytest.skip("needs six devices")
    mesh = mesh and jax.make_mesh(mesh, ("data", "model"))
    model = qjax.load(zoo / "ct-w4a16-group128", dtype="float32", mesh=mesh).model
    ids, rows = np.random.default_rng(0).integers(0, 500, (3, 70)), np.arange(3)
    want = np.asarray(forward(llm.model, ids))

    first, run = np.array([60, 1, 30]), np.array([5, 2, 4])
    logits, cache = qjax.prefill(model, qjax.init_cache(model, 3, 67), ids[:, :60], first)
    np.testing.assert_allclose(logits, want[rows, first - 1], atol=1e-4)
    logits, cache = qjax.step(model, cache, ids[rows[:, None], first[:, None] + np.arange(5)], run)
    np.testing.assert_allclose(logits, want[rows, first + run - 1], atol=1e-4)

    places = first + run + np.arange(3)[:, None]
    cache, logits = jax.lax.scan(lambda cache, tokens: qjax.step(model, cache, tokens)[::-1], cache, ids[rows, places])
    want = np.where(places[..., None] < 67, want[rows, places], np.nan)
    np.testing.assert_allclose(logits, want, atol=1e-4)
    assert np.asarray(cache.lengths).tolist() == [68, 6, 37]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [6, 2]}, "one entry for each of the 3 rows"),
        ({"lengths": [7, 2, 4]}, "from 0 to the width"),
        ({"lengths": [6.0, 2.0, 4.0]}, "lengths must be integers"),
        ({"lengths": [6, 3, 4]}, "token id -1 is outside"),
        ({"token_ids": [1, 2, 3]}, r"shape \[batch, tokens\]"),
        ({"key": 0}, "one random key"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"temperature": [1, 1]}, "one for each of the 3 rows"),
        ({"top_k": 1.5}, "top_k must be an integer"),
        ({"top_k": -2}, "top_k must be an integer, -1 or more"),
        ({"top_p": 1.1}, "top_p must be from 0 to 1"),
        ({"eos_token_ids": [9999]}, "eos_token_ids must be"),
        ({"eos_token_ids": None}, "eos_token_ids must be"),
        ({"model": "a model"}, "such as llm.model"),
    ],
    ids=str,
)
def test_bad_arguments(llm, changes, message):
    arguments = {"model": llm.model, "token_ids": TOKENS, "lengths": LENGTHS, "key": KEY, "max_tokens": 2}
    with pytest.raises(ValueError, match=message):
        qjax.generate_tokens(**arguments | changes)


def test_a_cache_of_another_batch_or_model_is_refused(zoo, llm):
    with pytest.raises(ValueError, match="made for 2"):
        qjax.step(llm.model, qjax.init_cache(llm.model, 2, 8), [1, 2, 3])
    with pytest.raises(ValueError, match="another model"):
        qjax.step(llm.model, qjax.init_cache(qjax.load(zoo / "base-opt").model, 1, 8), [1])


def serve(model, token_ids, lengths, key, temperature):
    return qjax.generate_tokens(model, token_ids, lengths, key, max_tokens=6, temperature=temperature)


RUN_WITHOUT_QJAX = """
import pickle, sys, jax
program, arguments = pickle.load(sys.stdin.buffer)
print(jax.export.deserialize(program).call(*arguments)["token_ids"].tolist())
assert "qjax" not in sys.modules
"""


@slow
def test_an_export_runs_in_a_process_without_qjax(zoo):
    model, arguments = qjax.load(zoo / "gguf-qwen2-q4_k_m/model.gguf").model, (TOKENS, LENGTHS, KEY, np.float32(0.8))
    exported, weights = qjax.export(serve, model, *arguments)
    message = pickle.dumps((exported.serialize(), (jax.device_get(weights), *arguments)))
    printed = subprocess.run(
        [sys.executable, "-c", RUN_WITHOUT_QJAX], input=message, stdout=subprocess.PIPE, check=True
    )
    assert printed.stdout.decode().strip() == str(serve(model, *arguments).token_ids.tolist())


@slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_an_export_of_a_sharded_model_and_a_typed_key(zoo):
    model = qjax.load(zoo / "ct-w4a16-group128", tensor_parallel_size=2).model
    arguments = (TOKENS, LENGTHS, jax.random.key(3), 0.8)
    exported, weights = qjax.export(serve, model, *arguments)
    got = jax.jit(jax.export.deserialize(exported.serialize()).call)(weights, *arguments)
    np.testing.assert_array_equal(got["token_ids"], serve(model, *arguments).token_ids)


@slow
@pytest.mark.lowering
@needs_kernels
def test_an_export_for_cuda_holds_the_kernels(zoo):
    model = build(zoo / "ct-w4a16-group128", dtype="bfloat16", backend=ONLY_KERNELS)

    def several(model, keys):
        return jax.vmap(lambda key: serve(model, TOKENS[:1], LENGTHS[:1], key, 1.0))(keys)

    exported, _ = qjax.export(several, model, np.stack([KEY, KEY]), platforms=["cuda"])
    text = jax.export.deserialize(exported.serialize()).mlir_module()
    assert "word_matmul" in text
    assert "attend_shares" in text  # which launches the decode kernel; a mapped kernel loses its own name
