"""Runs of several decode steps in one launch, which accelerators use."""

import dataclasses

import pytest

from qjax.engine.engine import Engine
from qjax.engine.options import Sampling
from qjax.engine.request import Request

SETTINGS = [
    [Sampling(), Sampling()],
    [Sampling(temperature=1.5), Sampling()],
    [Sampling(temperature=2.0, top_k=9, top_p=0.9), Sampling(temperature=1.0)],
    [Sampling(temperature=1.5), Sampling(temperature=1.0, logprobs=2)],  # runs begin once the second has ended
]


def test_runs_give_the_tokens_of_single_steps_and_no_setting_compiles(llm, compiles):
    def tokens(engine, settings):
        requests = [
            Request(prompt_token_ids=list(range(5, 5 + length)), max_tokens=count, sampling=each, key=(length, 1))
            for length, count, each in zip((58, 9), (16, 7), settings, strict=True)
        ]
        return [completion.token_ids for completion in engine.complete(requests)]

    single, running = (
        Engine(llm.model, dataclasses.replace(llm.engine.capacity, run_length=steps), llm.model.num_tokens)
        for steps in (1, 4)
    )
    expected, launched, launch = [tokens(single, settings) for settings in SETTINGS], [], running.runner.launch
    assert len({str(each) for each in expected}) == len(SETTINGS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running.runner, "launch", lambda work: launched.append(work.shape) or launch(work))
        for index, settings in enumerate(SETTINGS):
            launched.clear()
            assert tokens(running, settings) == expected[index]
            assert any(shape.kind == "decode" and shape.length == 4 for shape in launched)
            assert index == 0 or not compiles
            compiles.clear()
