"""What the engine compiles and uploads, and how it carries on after things go wrong."""

import concurrent.futures
import itertools

import jax
import jax.numpy as jnp
import pytest

PROMPT = "If the exception is not handled,"


@pytest.fixture
def expected(llm):
    return llm.generate(PROMPT, max_tokens=20)


@pytest.fixture
def original(llm):
    model = llm.model
    yield model
    llm.model = model


def with_final_norm(model, change):
    copy = jax.tree.map(lambda leaf: leaf, model)
    copy.final_norm = jax.tree.map(change, copy.final_norm)
    return copy


def test_settings_and_lengths_within_a_bucket_compile_nothing(llm, expected, compiles):
    llm.generate([5] * 64, max_tokens=70, temperature=0.7, seed=1)
    llm.generate([5], max_tokens=3, temperature=1, top_k=9, top_p=0.9, min_p=0.1, logprobs=5)
    llm.generate(PROMPT, max_tokens=3, repetition_penalty=1.1, frequency_penalty=1, logit_bias={1: 2, 3: 4}, logprobs=1)
    assert compiles == []
    jax.jit(lambda x: x + 1)(0)
    assert len(compiles) == 1


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "top_p": 0.9, "presence_penalty": 1, "logprobs": 2}])
def test_steady_decoding_uploads_nothing_and_stays_a_step_ahead(llm, options):
    stream = llm.stream(PROMPT, max_tokens=20, ignore_eos=True, **options)
    assert len(list(itertools.islice(stream, 2))) == 2
    (request,) = llm.engine.scheduler.running
    with jax.transfer_guard_host_to_device("disallow_explicit"):
        for _ in stream:
            assert request.launched == min(len(request.token_ids) + 1, 20)


def test_an_abandoned_stream_gives_its_pages_back(llm, expected):
    for _ in llm.stream(PROMPT, max_tokens=None, ignore_eos=True):
        break
    assert llm.generate(PROMPT, max_tokens=20) == expected
    assert len(llm.engine.scheduler.free_pages) == llm.engine.capacity.num_pages


def test_a_paused_stream_shares_the_batch_with_other_calls(llm, expected):
    sampled = {"max_tokens": 40, "temperature": 1, "top_k": 20, "frequency_penalty": 1, "seed": 0}
    stream = llm.stream("A class", **sampled)
    start = [piece.text for piece in itertools.islice(stream, 5)]
    assert llm.generate(PROMPT, max_tokens=20) == expected
    assert "".join([*start, *(piece.text for piece in stream)]) == llm.generate("A class", **sampled).text


def test_threads_get_their_own_answers(llm):
    prompts = [PROMPT, "A class", "Return a", "The"]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda prompt: llm.generate(prompt, max_tokens=20), prompts))
    assert answers == llm.generate(prompts, max_tokens=20)


def test_an_interrupt_that_loses_the_donated_cache_leaves_the_llm_usable(llm, expected, monkeypatch):
    steps = llm.engine.runner._steps
    bystander = llm.stream(PROMPT)
    next(bystander)

    def interrupted(*arguments):
        steps.decode(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.engine.runner, "_steps", steps._replace(decode=interrupted))
        llm.generate(PROMPT)

    assert llm.generate(PROMPT, max_tokens=20) == expected
    with pytest.raises(RuntimeError, match="KeyboardInterrupt"):
        list(bystander)


def test_a_new_model_holds_from_the_next_call_and_compiles_nothing(llm, original, expected, assert_greedy, compiles):
    other = with_final_norm(original, lambda weight: -weight)
    compiles.clear()
    llm.model = other
    out = llm.generate(PROMPT, max_tokens=20)
    assert compiles == []
    assert out != expected
    assert_greedy(other, out)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_raise(llm, original, expected, temperature):
    llm.model = with_final_norm(original, lambda weight: weight * jnp.nan)
    with pytest.raises(ValueError, match="logits are not finite"):
        llm.generate(PROMPT, temperature=temperature)
    llm.model = original
    assert llm.generate(PROMPT, max_tokens=20) == expected
