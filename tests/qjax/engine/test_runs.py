"""Runs of several decode steps in one launch, which accelerators use."""

import dataclasses
import itertools
import math

import numpy as np
import pytest

from qjax.engine import lines
from qjax.engine.engine import Engine
from qjax.engine.programs import Programs
from qjax.engine.request import Request
from qjax.sampling.options import Sampling

FEW = {40: 30.0, 41: 30.0, 42: 30.0}
SETTINGS = [
    Sampling(),
    Sampling(logprobs=0),
    Sampling(temperature=1.5),
    Sampling(temperature=2.0, top_k=9, top_p=0.9),
    Sampling(repetition_penalty=0.2),
    # Token 40 leads until it has come four times, two of them in the same run.
    Sampling(logit_bias={40: 470.0, 41: 400.0}, frequency_penalty=20.0, logprobs=20),
    Sampling(temperature=1.0, min_p=0.1, logit_bias=FEW, repetition_penalty=1.1, presence_penalty=3.0, logprobs=2),
]


class Chained:
    """Allows a fifth of the ids, and which depends on every token so far. It may raise `error` once, on the way."""

    def __init__(self, error=None, size=512):
        self.seen, self.error, self.ids = [], error, np.arange(size + -size % 32)

    def allowed(self):
        if len(self.seen) == 4 and self.error:
            error, self.error = self.error, None
            raise error
        return np.packbits(self.ids % 5 == sum(self.seen) % 5, bitorder="little").view(np.uint32)

    def advance(self, token_id):
        self.seen.append(token_id)


@pytest.fixture(scope="module")
def engines(llm):
    """One that makes single steps and one that makes runs. Two sequences of over 64 tokens do not fit together."""
    capacity = dataclasses.replace(llm.engine.capacity, pages=(3,), max_model_len=128)
    capacities = (
        capacity,
        dataclasses.replace(capacity, sizes=dataclasses.replace(capacity.sizes, runs=(2,), guided=(2,))),
    )
    return [Engine(Programs(llm.model, each), llm.model.num_tokens) for each in capacities]


@pytest.fixture
def compare(engines, monkeypatch):
    """Checks that both engines complete two requests alike. Gives the tokens, and the steps in each decode launch."""
    single, running = engines
    shapes, launch = [], running.runner.launch
    monkeypatch.setattr(
        running.runner, "launch", lambda work, wanted: shapes.append(work.shape) or launch(work, wanted)
    )

    def compare(settings, lengths=(58, 9), max_tokens=(16, 7), rules=(None, None), **fields):
        def complete(engine):
            requests = [
                Request(prompt_token_ids=[*range(5, 5 + n)], max_tokens=count, sampling=each, key=(n, 1), **fields)
                for n, count, each in zip(lengths, max_tokens, settings, strict=True)
            ]
            for request, rule in zip(requests, rules, strict=True):
                request.constraint = rule and rule()
            return engine.complete(requests)

        shapes.clear()
        completions = complete(running)
        for found, expected in zip(completions, complete(single), strict=True):
            assert (found.token_ids, found.finish_reason) == (expected.token_ids, expected.finish_reason)
            for own, other in zip(found.logprobs or [], expected.logprobs or [], strict=True):
                # XLA rounds the two programs differently in the last bit.
                assert list(own) == list(other)
                assert own == pytest.approx(other, abs=1e-5)
        return [each.token_ids for each in completions], [shape.steps for shape in shapes if not shape.has_chunks]

    return compare


def test_every_mix_of_settings_gives_what_single_steps_give_and_compiles_nothing(compare, compiles):
    compare([SETTINGS[-1], Sampling()])
    compiles.clear()
    answers = set()
    for settings in itertools.combinations_with_replacement(SETTINGS, 2):
        tokens, launches = compare(settings)
        assert launches == [4, 4, 4, 4]
        answers.add(str(tokens))
    assert len(answers) == math.comb(len(SETTINGS), 2)  # Only the first two settings choose alike.
    assert not compiles


def test_runs_begin_once_a_request_for_many_logprobs_has_ended(compare):
    _, launches = compare([SETTINGS[-2], Sampling(logprobs=21)])
    assert launches == [1] * 6 + [4, 4, 4]


def test_a_row_may_stop_in_the_middle_of_a_run(compare):
    settings = [SETTINGS[-2], Sampling(temperature=5.0, presence_penalty=9.0, logprobs=1)]
    (_, unstopped), _ = compare(settings)
    (first, second), _ = compare(settings, end_token_ids=frozenset({unstopped[3]}))
    assert (len(first), len(second)) == (16, 4)


@pytest.mark.parametrize("min_tokens", [1, 2, 6])
def test_no_end_token_is_chosen_before_min_tokens(compare, min_tokens):
    eager_to_end = Sampling(logit_bias={40: 100.0})
    tokens, _ = compare([eager_to_end] * 2, end_token_ids=frozenset({40}), min_tokens=min_tokens)
    assert [each.index(40) for each in tokens] == [min_tokens] * 2 == [len(each) - 1 for each in tokens]


def test_counts_and_draws_outlast_a_preemption(compare, engines):
    _, launches = compare(SETTINGS[-2:], lengths=(58, 55), max_tokens=(24, 24))
    assert launches.count(4) > 4
    assert all(engine.stats().preemptions for engine in engines)


@pytest.mark.parametrize("settings", [SETTINGS[:2], SETTINGS[3:5], SETTINGS[-2:]])
def test_guided_runs_give_what_single_steps_give(compare, settings):
    tokens, launches = compare(settings, rules=(Chained, Chained), lengths=(40, 9), max_tokens=(70, 7))
    assert len(launches) == 2
    assert all(token % 5 == sum(each[:index]) % 5 for each in tokens for index, token in enumerate(each))
    compare(settings, rules=(None, Chained))
    assert not lines._open


def test_constraints_work_in_a_thread_that_outlives_the_main_one(compare, after_the_main_thread):
    assert list(map(len, compare(SETTINGS[:2], rules=(Chained, None))[0])) == [16, 7]


def test_guided_runs_outlast_a_preemption_and_end_with_their_requests(compare):
    guided = {"settings": SETTINGS[2:4], "rules": (Chained, Chained), "lengths": (58, 55), "max_tokens": (24, 24)}
    (first, second), _ = compare(**guided)
    tokens, launches = compare(**guided, end_token_ids=frozenset({first[2], second[3]}))
    assert (tokens, launches) == ([first[:3], second[:4]], [4])


@pytest.mark.parametrize(("arrival", "expected"), [(22, [0, 16, 24, 25]), (17, [0, 16, 20, 21])])
def test_a_guided_run_ends_soon_for_a_stream_and_for_a_new_request(engines, arrival, expected):
    """The 17th token is read after the next run has been planned, and before it is guided."""

    class Calling(Chained):
        def advance(self, token_id):
            super().advance(token_id)
            if len(self.seen) == arrival:
                running.add([Request(prompt_token_ids=[7], max_tokens=1)])

    (single, running), counts = engines, []
    running.add([streamed := Request(prompt_token_ids=[5], max_tokens=40, constraint=Calling())])
    while running.has_work:
        running.step()
        counts.append(len(streamed.token_ids))
    assert counts[:4] == expected
    assert [streamed.completion()] == single.complete(
        [Request(prompt_token_ids=[5], max_tokens=40, constraint=Chained())]
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt(), KeyError("broken")])
def test_a_guided_run_that_goes_wrong_spares_other_requests(engines, error):
    def request(rule):
        return Request(prompt_token_ids=[5, 6], max_tokens=12, constraint=rule)

    single, running = engines
    running.add([other := request(Chained())])
    with pytest.raises(KeyboardInterrupt if isinstance(error, KeyboardInterrupt) else RuntimeError):
        running.complete([request(Chained(error))])
    while running.has_work:
        running.step()
    assert [other.completion()] == single.complete([request(Chained())]) and not lines._open


def test_a_failure_on_the_line_is_raised(engines, monkeypatch):
    monkeypatch.setattr(lines.Line, "answer", lambda self, allowed, stops: self._masks.put((allowed[:1], stops)))
    with pytest.raises(Exception, match="could not broadcast"):
        engines[1].complete([Request(prompt_token_ids=[5], max_tokens=12, constraint=Chained())])
