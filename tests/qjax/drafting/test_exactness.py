"""Drafts change no token. A model drafts for itself, so its drafts fail just where sampling leaves the likeliest."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import qjax
from checkpoints_convert import load_checkpoint
from qjax.compiling import compiler
from qjax.drafting.ngram import NGram
from qjax.drafting.pairing import paired
from qjax.drafting.small_model import SmallModel
from qjax.drafting.trained import Trained
from qjax.engine import drafts, pools
from qjax.engine.capacity import Capacity
from qjax.engine.engine import Engine
from qjax.engine.programs import Programs
from qjax.engine.request import Request
from qjax.engine.shapes import Sizes
from qjax.sampling.options import Sampling
from qjax.weights import ModelOptions, build_model
from tests.families import tiny_models as tiny
from tests.qjax.drafting.cases import CASES, POSITION
from tests.qjax.drafting.test_trained import drafts_of, pair_for
from tests.qjax.engine.test_runs import Chained
from tests.qjax.lora.test_many_adapters import written
from tests.qjax.model.models import needs_devices

SIZES = Sizes(batches=(3,), chunks=(256,), streaming=256, scoring=64, choices=(3,), runs=(3,), guided=(3,), run_steps=2)
IDS = np.random.default_rng(0).integers(3, tiny.VOCABULARY, size=400).tolist()
SAMPLINGS = [
    Sampling(temperature=0.3, top_p=0.9, logprobs=2),
    Sampling(repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=0.2, logit_bias={7: 6.0}, logprobs=0),
    Sampling(temperature=0.2, frequency_penalty=0.5, logprobs=0),
]
exhaustive = pytest.mark.exhaustive


@pytest.fixture
def mostly(monkeypatch):
    """One shape of round, which is taken but for a few runs. A recurrent state is left for reuse at each page's end."""

    def shape_for(self, outlooks):
        return None if 8 <= len(outlooks[0].request.token_ids) < 15 else max(self.costs)

    monkeypatch.setattr(pools, "STATE_INTERVAL", 1)
    monkeypatch.setattr(drafts, "_BATCHES", (3,))
    monkeypatch.setattr(drafts.Drafting, "shape_for", shape_for)
    monkeypatch.setattr(drafts.Drafting, "goes_on", lambda self, outlooks: True)


def engine_of(model, drafter, pages, **options):
    kinds = paired(model, drafter).pools
    capacity = Capacity(kinds, tuple(24 if pool.recurrent else pages for pool in kinds), 384, 3, SIZES)
    return Engine(Programs(model, capacity, drafter=drafter, **options), tiny.VOCABULARY)


def conversation(engine, ends=frozenset(), rule=lambda: None):
    """Three requests that do not fit together for long, and then two that go on from their answers."""

    def complete(prompts, lengths):
        requests = [
            Request(
                prompt_token_ids=prompt,
                max_tokens=length,
                sampling=sampling,
                key=(0, length),
                end_token_ids=ends,
                min_tokens=9,
                constraint=rule(),
            )
            for prompt, length, sampling in zip(prompts, lengths, SAMPLINGS, strict=False)
        ]
        return engine.complete(requests)

    first = complete([IDS[:60], IDS[100:220], IDS[300:355]], [140, 31, 70])
    return first + complete([each.prompt_token_ids + each.token_ids + IDS[:70] for each in first[:2]], [12, 13])


def assert_same(found, expected, tolerance=2e-4):
    for one, other in zip(found, expected, strict=True):
        assert dataclasses.replace(one, logprobs=None) == dataclasses.replace(other, logprobs=None)
        assert all(
            step == pytest.approx(want, abs=tolerance) for step, want in zip(one.logprobs, other.logprobs, strict=True)
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        pytest.param(tiny.MISTRAL | tiny.ONE_LAYER | {"sliding_window": 100}, id="window"),
        pytest.param(tiny.QWEN3_5 | {"num_hidden_layers": 2}, id="recurrent"),
        pytest.param(tiny.GEMMA4_ODD, id="borrowing", marks=exhaustive),
        pytest.param(tiny.DEEPSEEK | tiny.ONE_LAYER, id="latent", marks=exhaustive),
    ],
)
def test_through_sampling_penalties_preemption_and_reuse(tmp_path, mostly, config):
    checkpoint = load_checkpoint(tiny.write_case(tmp_path, tiny.Case(config | {"max_position_embeddings": 384})))
    model = build_model(checkpoint, ModelOptions(dtype="float32"))
    plain, drafting = engine_of(model, None, 6), engine_of(model, SmallModel(model), 6)
    assert_same(found := conversation(drafting), expected := conversation(plain))
    stats = drafting.stats()
    assert stats.preemptions and stats.prompt_tokens_reused >= 128 and stats.free_pages == stats.total_pages
    assert stats.generated_tokens / 4 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.accepted_tokens == sum(each.accepted_tokens for each in found)

    ends = frozenset(each.token_ids[index] for each in expected for index in (4, 10))  # the first comes too soon
    assert_same(conversation(drafting, ends), conversation(plain, ends))
    (greedy,) = drafting.complete([Request(prompt_token_ids=IDS[:50], max_tokens=105)])
    assert greedy.accepted_tokens == greedy.drafted_tokens > 65  # so its own cache has kept in step


@exhaustive
@pytest.mark.parametrize(
    "config", [tiny.MISTRAL | tiny.ONE_LAYER | {"sliding_window": 100}, tiny.QWEN3_5 | {"num_hidden_layers": 2}]
)
def test_guided_runs_keep_windows_states_and_a_drafter_in_step(tmp_path, mostly, config):
    checkpoint = load_checkpoint(tiny.write_case(tmp_path, tiny.Case(config | {"max_position_embeddings": 384})))
    model, rule = build_model(checkpoint, ModelOptions(dtype="float32")), lambda: Chained(size=tiny.VOCABULARY)
    single, guided = engine_of(model, None, 6), engine_of(model, SmallModel(model), 6)
    single.scheduler._shapes.guided = []
    assert_same(conversation(guided, rule=rule), conversation(single, rule=rule))
    assert guided.stats().preemptions and guided.stats().free_pages == guided.stats().total_pages

    (out,) = guided.complete([Request(prompt_token_ids=IDS[7:30], max_tokens=120, constraint=rule())])
    guided.complete([later := Request(prompt_token_ids=IDS[7:30] + out.token_ids, max_tokens=30)])
    assert later.reused_tokens == 128 and later.accepted_tokens == later.drafted_tokens > 10


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name == "eagle3" else exhaustive) for name in CASES]
)
def test_the_engine_gives_a_trained_drafter_what_its_reference_had(tmp_path, mostly, monkeypatch, name):
    """Whatever came before a round, its drafts are those that the same text gives when it comes whole."""
    pair, rounds = pair_for(name, tmp_path), {}
    drafter, count = pair.drafter, CASES[name].count
    model = jax.tree.map(lambda leaf: leaf, pair)
    model.drafter = nnx.data(None)

    def propose(self, at, count, state):
        tokens, logits, state = self.draft(at, count, state)
        jax.debug.callback(lambda at, own: rounds.setdefault(int(at[0]), own[0]), at.position, logits)
        return tokens, state

    monkeypatch.setattr(Trained, "propose", propose)
    monkeypatch.setattr(compiler, "_exported", lambda *_: None)  # a callback cannot be
    sampling = Sampling(logit_bias={7: 2.0}, logprobs=0)
    plain, found = (
        engine_of(model, each, 6, drafts=count).complete(
            [Request(prompt_token_ids=IDS[:40], max_tokens=50, sampling=sampling)]
        )
        for each in (None, drafter)
    )
    assert_same(found, plain)
    text = np.array(IDS[:40] + found[0].token_ids, np.int32)[: POSITION + 1]
    np.testing.assert_allclose(rounds[POSITION][0], drafts_of(pair, count, text)[1][0], atol=2e-4)


@pytest.mark.slow
def test_ngrams_are_taken_up_and_given_up_as_the_text_goes(tmp_path):
    checkpoint = load_checkpoint(tiny.write_case(tmp_path, tiny.Case(tiny.MISTRAL | tiny.ONE_LAYER)))
    model = build_model(checkpoint, ModelOptions(dtype="float32", kv_cache_dtype="fp8"))
    # It repeats two tokens until their penalty outweighs their bias.
    sampling = Sampling(logit_bias={7: 60.0, 8: 60.0}, frequency_penalty=2.0, logprobs=0)
    plain, found = (
        engine_of(model, drafter, 6).complete([Request(prompt_token_ids=IDS[:9], max_tokens=150, sampling=sampling)])
        for drafter in (None, NGram())
    )
    assert_same(found, plain, 0.02)
    assert 30 < found[0].accepted_tokens < found[0].drafted_tokens < 150


@exhaustive
@needs_devices
def test_from_load_with_adapters_on_two_devices_and_with_text(zoo, tmp_path, mostly):
    source, prompts = zoo / "ct-w4a16-group128", ["A class definition", "The", "def f(x):"]
    options = {"max_tokens": 24, "logprobs": 1, "temperature": [0, 0.4, 0], "seed": 1, "adapter": ["a", None, None]}
    results = []
    for draft in (None, source):
        with qjax.load(source, dtype="float32", tensor_parallel_size=2, max_num_seqs=3, draft=draft) as llm:
            llm.add_adapter("a", written(tmp_path, llm.model, 2, size=0.05))
            results.append(llm.generate(prompts, **options))
            stop = results[0][2].text[20:24]
            results[-1] += llm.generate(prompts[2:], stop=stop, max_tokens=24, logprobs=0, temperature=0)
            results[-1] += llm.generate(prompts[2:], regex="[a-z ]{30}", logprobs=0, temperature=0)
    assert_same(*results)
    assert all(each.accepted_tokens for each in results[1][:4])
