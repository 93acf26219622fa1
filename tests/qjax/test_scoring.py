"""`llm.score` and `qjax.compare`, against NumPy on the logits of one pass with no cache."""

import dataclasses

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert import load_checkpoint
from checkpoints_convert.checkpoint import StoredTensor
from qjax.evaluation import scoring
from qjax.loading import from_checkpoint

TEXT = "If the exception is not handled, the statement ends. " * 3
forward = jax.jit(lambda model, token_ids: model(token_ids[None])[0])


@pytest.fixture(scope="module")
def opt(zoo):
    return qjax.load(zoo / "base-opt", dtype="float32", max_num_seqs=1)


@pytest.fixture(scope="module")
def rounded(zoo):
    return qjax.load(zoo / "base-opt", dtype="float32", max_num_seqs=1, quantization="w4a16")


def distributions(llm, token_ids):
    """Log-probabilities after each token but the last."""
    padded = np.pad(token_ids, (0, 128 - len(token_ids))) if len(token_ids) < 128 else np.array(token_ids)
    logits = np.asarray(forward(llm.model, padded), np.float64)[: len(token_ids) - 1]
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def chosen(logprobs, token_ids):
    return logprobs[np.arange(len(logprobs)), token_ids[1:]]


def with_tensors(checkpoint, config, **arrays):
    tensors = {
        checkpoint.config.names[module] + ".weight": StoredTensor("float16", lambda array=array: array)
        for module, array in arrays.items()
    }
    config = dataclasses.replace(checkpoint.config, **config)
    return dataclasses.replace(checkpoint, config=config, tensors={**checkpoint.tensors, **tensors})


def test_a_score_has_each_tokens_logprob_and_the_likeliest_ones(opt):
    short, score = opt.score([[5, 6], TEXT], top_k=3)
    expected = distributions(opt, score.token_ids)
    assert score.token_ids == opt.tokenizer.encode(TEXT)
    np.testing.assert_allclose(score.logprobs, chosen(expected, score.token_ids), atol=1e-4)
    np.testing.assert_array_equal(score.top_ids, np.argsort(-expected)[:, :3])
    np.testing.assert_allclose(score.top_logprobs, -np.sort(-expected)[:, :3], atol=1e-4)
    assert score.perplexity == pytest.approx(np.exp(-chosen(expected, score.token_ids).mean()), rel=1e-4)
    assert short.logprobs.shape == (1,)
    assert opt.score(np.array([5, 6])).top_ids.shape == (1, 0)


def test_chunks_reach_the_end_of_a_context_that_they_do_not_divide(zoo):
    checkpoint, rng = load_checkpoint(zoo / "base-opt"), np.random.default_rng(0)
    table = rng.normal(0, 0.02, (302, checkpoint.config.hidden_size)).astype(np.float16)
    llm = from_checkpoint(
        with_tensors(checkpoint, {"max_position_embeddings": 300}, embed_positions=table), None, dtype="float32"
    )
    token_ids = rng.integers(500, size=300).tolist()
    expected = chosen(distributions(llm, token_ids), token_ids)
    for length in (258, 300):
        np.testing.assert_allclose(llm.score(token_ids[:length]).logprobs, expected[: length - 1], atol=1e-4)
    with pytest.raises(ValueError, match="301 tokens, more than max_model_len=300"):
        llm.score([*token_ids, 1])


def test_32k_tokens_take_one_chunk_of_logits_at_a_time_and_one_compile(zoo):
    model = qjax.load(zoo / "ct-w4a16-group128", max_num_seqs=1).model
    model.config = dataclasses.replace(model.config, max_position_embeddings=32768)
    before, chunks = scoring._extend._cache_size(), scoring.predictions(model, [1] * 32768, 32768)
    assert [next(chunks)[0].shape for _ in range(2)] == [(256, model.config.vocab_size)] * 2
    assert scoring._extend._cache_size() == before + 1


@pytest.mark.parametrize(
    ("prompt", "top_k", "named"),
    [
        ([5], 0, "one token"),
        ("", 0, "empty"),
        ([5, 10**6], 0, "out of range"),
        (TEXT, -1, "top_k"),
        (TEXT, 999, "top_k"),
    ],
    ids=range(5),
)
def test_bad_arguments_are_named(opt, prompt, top_k, named):
    with pytest.raises(ValueError, match=named):
        opt.score(prompt, top_k=top_k)


def test_compare_gives_the_divergence_of_b_from_a(opt, rounded):
    result = qjax.compare(opt, rounded, TEXT)
    a, b = distributions(opt, result.token_ids), distributions(rounded, result.token_ids)
    kl = (np.exp(a) * (a - b)).sum(axis=1)
    np.testing.assert_allclose(result.kl_by_position, kl, atol=1e-4)
    assert result.kl_divergence == pytest.approx(kl.mean(), rel=1e-3)
    assert 0 < result.top1_agreement == (a.argmax(1) == b.argmax(1)).mean() < 1
    for found, logprobs in ((result.perplexity_a, a), (result.perplexity_b, b)):
        assert found == pytest.approx(np.exp(-chosen(logprobs, result.token_ids).mean()), rel=1e-4)


def test_a_long_text_runs_in_windows_that_overlap_by_half_and_keep_the_bos(opt, rounded):
    result = qjax.compare(opt, rounded, TEXT, window=16)
    token_ids, expected = result.token_ids, []
    assert token_ids[0] == opt.tokenizer.bos_token_id
    for position in range(1, len(token_ids)):
        start = max(position // 8 - 1, 0) * 8
        expected.append(
            distributions(opt, token_ids[:1] + token_ids[start + 1 : position + 1])[-1, token_ids[position]]
        )
    np.testing.assert_allclose(result.logprobs_a, expected, atol=1e-4)


def test_windows_predict_every_token_once():
    for length in range(2, 20):
        for size in range(2, 9):
            parts = list(scoring.windows(list(range(length)), size, 0))
            assert [token for part in parts for token in part.token_ids[1 + part.skip :]] == list(range(1, length))
            assert max(len(part.token_ids) for part in parts) <= size


def test_a_model_agrees_with_itself_and_with_a_padded_copy(zoo, opt):
    checkpoint = load_checkpoint(zoo / "base-opt")
    table = np.pad(checkpoint.tensors[checkpoint.config.names["embed_tokens"] + ".weight"].read(), ((0, 7), (0, 0)))
    checkpoint = with_tensors(checkpoint, {"vocab_size": len(table)}, embed_tokens=table)
    result = qjax.compare(opt, from_checkpoint(checkpoint, opt.tokenizer, dtype="float32"), TEXT)
    assert result.kl_divergence < 1e-6
    assert result.top1_agreement == 1
    assert qjax.compare(zoo / "base-opt", zoo / "base-opt", TEXT).kl_divergence == 0


def test_different_vocabularies_are_refused(zoo, opt):
    with pytest.raises(ValueError, match="same vocabulary"):
        qjax.compare(opt, zoo / "ct-w4a16-group128", TEXT)
    assert opt.summary()  # only what compare loaded is closed
