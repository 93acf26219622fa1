"""The training examples, on a tiny model."""

import re
import runpy
import sys

import numpy as np
import pytest

import qjax
from tests.qjax.engine.conftest import compiles  # noqa: F401
from tests.test_documentation import REPOSITORY, tiny_chat_model  # noqa: F401

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tiny_chat_model, monkeypatch):  # noqa: F811
    def run(name, *arguments, **names):
        monkeypatch.setattr(sys, "argv", [name, *map(str, (tiny_chat_model, *arguments))])
        return runpy.run_path(str(REPOSITORY / "examples" / name), names)

    return run


def test_fine_tuning_lowers_the_loss_and_saves_what_it_learned(run, tiny_chat_model, tmp_path, capsys):  # noqa: F811
    example = run("fine_tune.py", "--steps", 8, "--output", tmp_path)
    printed = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert losses[-1] < 0.8 * losses[0]
    llm = qjax.load(tiny_chat_model, quantization="w4a16", adapter=tmp_path)
    answer = llm.chat([{"role": "user", "content": example["QUESTIONS"][0]}], max_tokens=20, temperature=0)
    assert repr(answer.text) in printed.partition("After")[2]


def test_only_the_first_round_of_reinforcement_compiles(run, compiles):  # noqa: F811
    compiled = []
    example = run("reinforce.py", "--rounds", 4, print=lambda *_, **__: compiled.append(len(compiles)))
    assert compiled[1:] == [len(compiles)] * 3  # each round reports before its update
    assert example["state"][0].count == 4


def test_the_round_trip_writes_the_model_that_it_calibrated(run, tmp_path):
    example = run("round_trip.py", "--steps", 2, "--output", tmp_path / "written")
    written, ids = qjax.load(tmp_path / "written"), np.array([example["lesson"]])
    assert written.summary().layers["model.layers.0.mlp.up_proj"].weights.bits == 5
    np.testing.assert_allclose(written.model(ids), example["small"].model(ids), atol=1e-4)
