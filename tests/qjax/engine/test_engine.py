"""What the engine compiles and uploads, and how it carries on after things go wrong."""

import asyncio
import concurrent.futures
import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from qjax.engine.programs import Programs
from qjax.engine.request import Request, ScoringRequest
from qjax.engine.scheduler import Scheduler
from qjax.engine.scores import score_all
from qjax.sampling.options import Sampling

PROMPT = "If the exception is not handled,"


@pytest.fixture
def expected(llm):
    return llm.generate(PROMPT, max_tokens=20)


@pytest.fixture
def original(llm):
    model = llm.model
    yield model
    llm.model = model


@pytest.fixture
def limit_pages(llm, original, monkeypatch):
    """Gives the engine short steps and only part of its cache, so that short prompts take every path."""

    def limit_pages(num_pages):
        sizes = dataclasses.replace(llm.engine.capacity.sizes, chunks=(64,))
        capacity = dataclasses.replace(llm.engine.capacity, pages=(num_pages,), sizes=sizes)
        monkeypatch.setattr(llm.engine, "scheduler", Scheduler(capacity))

    llm.model = original  # The usual scheduler must not remember pages that this one overwrites.
    return limit_pages


def random_prompt(seed, length):
    return np.random.default_rng(seed).integers(3, 500, length).tolist()


def assert_logprobs_match(out, logits):
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    found = [step[token] for step, token in zip(out.logprobs, out.token_ids, strict=True)]
    np.testing.assert_allclose(found, expected[np.arange(len(found)), out.token_ids], atol=1e-4)


def with_final_norm(model, change):
    copy = jax.tree.map(lambda leaf: leaf, model)
    copy.final_norm = jax.tree.map(change, copy.final_norm)
    return copy


def test_settings_and_lengths_within_a_shape_compile_nothing(llm, expected, compiles):
    llm.generate(PROMPT, max_tokens=2, presence_penalty=1)
    compiles.clear()
    llm.generate([5] * 64, max_tokens=70, temperature=0.7, seed=1)
    llm.generate([5], max_tokens=3, temperature=1, top_k=9, top_p=0.9, min_p=0.1, logprobs=5)
    llm.generate(PROMPT, max_tokens=3, repetition_penalty=1.1, frequency_penalty=1, logit_bias={1: 2, 3: 4}, logprobs=1)
    assert compiles == []
    jax.jit(lambda x: x + 1)(0)
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 1, "top_p": 0.9, "presence_penalty": 1, "logprobs": 2, "seed": 0}]
)
def test_steady_decoding_stays_a_step_ahead(llm, options):
    """Seeded, since a text that repeats itself would start drafts."""
    stream = llm.stream(PROMPT, max_tokens=20, ignore_eos=True, **options)
    assert len(list(itertools.islice(stream, 2))) == 2
    (slot,) = llm.engine.scheduler.running
    for _ in stream:
        assert slot.launched - len(slot.prefix) == min(len(slot.request.token_ids), 19)


def test_an_abandoned_stream_gives_its_pages_back(llm, expected):
    for _ in llm.stream(PROMPT, max_tokens=None, ignore_eos=True):
        break
    assert llm.generate(PROMPT, max_tokens=20) == expected
    assert llm.engine.stats().free_pages == llm.engine.capacity.num_pages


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


def test_calls_work_inside_a_running_event_loop(llm, expected):
    async def both():
        in_a_thread = asyncio.get_running_loop().run_in_executor(None, lambda: llm.generate(PROMPT, max_tokens=20))
        return llm.generate(PROMPT, max_tokens=20), await in_a_thread

    assert asyncio.run(both()) == (expected, expected)


def test_chunks_reuse_and_preemption_change_neither_the_draws_nor_the_logits(llm, limit_pages, reference_logits):
    options = {"temperature": 1, "top_k": 50, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "logprobs": 0}
    options |= {"max_tokens": 40, "ignore_eos": True}
    # The first takes two chunks. Together they fill the pages, and then both need another.
    prompts = [random_prompt(0, 100), random_prompt(1, 50)]
    limit_pages(3)
    alone = [llm.generate(prompt, seed=seed, **options) for seed, prompt in enumerate(prompts)]
    before = llm.engine.stats()
    together = llm.generate(prompts, seed=[0, 1], **options)
    after = llm.engine.stats()

    assert after.preemptions > before.preemptions and after.prompt_tokens_reused > before.prompt_tokens_reused
    assert [out.token_ids for out in together] == [out.token_ids for out in alone]
    for out in together:
        assert_logprobs_match(out, reference_logits(llm.model, out))


def test_a_second_turn_and_further_samples_reuse_pages_until_the_model_changes(llm, limit_pages, assert_greedy):
    limit_pages(12)

    def reused(prompt, **options):
        before = llm.engine.stats().prompt_tokens_reused
        outs = llm.generate(prompt, ignore_eos=True, **options)
        for out in outs:
            assert_greedy(llm.model, out)
        return outs[0], llm.engine.stats().prompt_tokens_reused - before

    first, count = reused(random_prompt(2, 70), n=3, max_tokens=60)
    assert count == 2 * 64
    second_turn = [*first.prompt_token_ids, *first.token_ids, 7, 8]
    assert reused(second_turn, n=1, max_tokens=3)[1] == 128
    llm.model = llm.model
    assert reused(second_turn, n=1, max_tokens=3)[1] == 0


def test_prefix_caching_can_be_turned_off(llm, zoo):
    size = llm.engine.capacity.nbytes
    options = {"dtype": "float32", "max_num_seqs": 2, "kv_cache_bytes": size, "enable_prefix_caching": False}
    other, prompt = qjax.load(zoo / "ct-w4a16-group128", **options), random_prompt(4, 70)
    assert [other.generate(prompt, max_tokens=3) for _ in range(2)] == [llm.generate(prompt, max_tokens=3)] * 2
    assert other.engine.stats().prompt_tokens_reused == 0


class Cycle:
    """Allows the ids that leave a given remainder, and a different one at each step."""

    def __init__(self, vocab_size, fails_after=None):
        self.ids, self.seen, self.fails_after = np.arange(vocab_size), [], fails_after

    def allowed(self):
        if len(self.seen) == self.fails_after:
            raise KeyError("broken")
        return np.packbits(self.ids % 7 == len(self.seen) % 7, bitorder="little").view(np.uint32)

    def advance(self, token_id):
        self.seen.append(token_id)


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(temperature=1, top_k=1, presence_penalty=1e-9)])
def test_a_constraint_picks_the_best_allowed_token_and_a_broken_one_fails_alone(llm, reference_logits, sampling):
    vocab_size = llm.model.config.vocab_size
    broken, sound = (
        Request(prompt_token_ids=[1, 9], max_tokens=12, sampling=sampling, constraint=Cycle(vocab_size, fails_after))
        for fails_after in (3, None)
    )
    llm.engine.add([broken])
    (out,) = llm.engine.complete([sound])

    allowed = np.arange(vocab_size) % 7 == np.arange(12)[:, None] % 7
    best = np.where(allowed, reference_logits(llm.model, out), -np.inf).argmax(axis=1).tolist()
    assert out.token_ids == sound.constraint.seen == best
    assert "KeyError('broken')" in broken.failure and broken.token_ids == best[:3]


@pytest.mark.parametrize(
    ("mask", "named"), [(np.zeros(16, np.uint32), "no token is allowed"), (np.ones(3, np.uint32), r"uint32\[16\]")]
)
def test_a_mask_that_is_empty_or_misshapen_is_named(llm, mask, named):
    constraint = Cycle(0)
    constraint.allowed = lambda: mask
    with pytest.raises(RuntimeError, match=named):
        llm.engine.complete([Request(prompt_token_ids=[1], max_tokens=2, constraint=constraint)])


def test_scoring_takes_turns_with_a_stream_in_the_same_cache(llm, expected, reference_logits):
    stream, token_ids = llm.stream(PROMPT, max_tokens=20), random_prompt(3, 60)
    first = next(stream)
    (score,) = score_all(llm.engine, [token_ids], top_k=2)
    assert first.text + "".join(piece.text for piece in stream) == expected.text

    logits = reference_logits(llm.model, Request(prompt_token_ids=token_ids[:1], token_ids=token_ids[1:], max_tokens=1))
    logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(score.logprobs, logprobs[np.arange(59), token_ids[1:]], atol=1e-4)
    np.testing.assert_allclose(score.top_logprobs, -np.sort(-logprobs)[:, :2], atol=1e-4)


def test_scoring_that_starts_again_may_be_cut_differently(llm):
    token_ids = random_prompt(5, 300)
    short, long = (ScoringRequest(prompt_token_ids=token_ids[:length]) for length in (30, 300))
    llm.engine.add([short, long])
    while not long._chunks[1:]:
        llm.engine.step()
    llm.engine._restart()
    while llm.engine.has_work:
        llm.engine.step()
    np.testing.assert_allclose(long.scores()[0], llm.score(token_ids).logprobs, atol=1e-4)


def test_an_interrupt_that_loses_the_donated_cache_leaves_the_llm_usable(llm, expected, monkeypatch):
    find = Programs.__getitem__
    bystander = llm.stream(PROMPT, max_tokens=20)
    first = next(bystander)

    def interrupted(programs, name):
        def program(*arguments):
            find(programs, name)(*arguments)
            raise KeyboardInterrupt

        return program

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Programs, "__getitem__", interrupted)
        llm.generate(PROMPT)

    assert llm.generate(PROMPT, max_tokens=20) == expected
    assert first.text + "".join(piece.text for piece in bystander) == expected.text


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
