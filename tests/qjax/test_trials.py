"""A kernel that is wrong, raises or crashes in its trial gives way to XLA, and is not tried again."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from typer.testing import CliRunner

import pallas_kernels as kernels
from checkpoints_convert import random_checkpoint
from pallas_kernels import KVFormat, Scoring, Target
from qjax import trials
from qjax.bench.shapes import shape_of
from qjax.cli import app
from qjax.compiling import cache
from qjax.summary import summarize
from qjax.weights import ModelOptions, build_model
from tests.pallas_kernels.cards import target_of
from tests.pallas_kernels.conftest import interprets
from tests.pallas_kernels.references import BF16, E4M3, random_weight
from tests.pallas_kernels.simulating import simulated
from tests.qjax.model.models import needs_kernels

pytestmark = needs_kernels
AMPERE, BFLOAT16 = target_of(8.6, "mma"), np.dtype(BF16)
TINY = random_checkpoint(shape_of("tiny", num_hidden_layers=1), "w4a16")


@pytest.fixture
def tried(tmp_path, monkeypatch):
    """The operations that have been tried, in order. Each gives its entry in `errors`, or raises it."""

    class Tried(list):
        errors = {}  # noqa: RUF012

    def attempt(name):
        tried.append(name)
        if isinstance(error := tried.errors.get(name, 0.004), BaseException):
            raise error
        return error

    tried = Tried()
    monkeypatch.setattr(cache, "programs_folder", lambda: tmp_path / "programs")
    for name in ("linear", "experts", "attention"):
        monkeypatch.setattr(trials, f"try_{name}", lambda *_, name=name, **__: attempt(name))
    return tried


def options_after(checkpoint=TINY, target=AMPERE, **options):
    return trials.after_trials(checkpoint, ModelOptions(dtype="bfloat16", backend=target, **options), False)


def test_each_case_is_tried_once_for_a_card(tried):
    assert options_after().target == options_after().target == AMPERE
    assert tried == ["linear", "linear", "attention"]  # two widths
    options_after(kv_cache_dtype="fp8")
    options_after(random_checkpoint(TINY.config, "bf16"), quantization={"q_proj": "w8a16"})
    assert tried[3:] == ["attention", "linear"]
    options_after(target=dataclasses.replace(AMPERE, name="another"))
    assert len(tried) == 8
    options_after(random_checkpoint(TINY.config, "fp8"))
    assert any("rounded inputs" in case for case in trials.verdicts(trials.folder_for(AMPERE)))


def test_only_cards_that_have_not_been_run_have_trials(tried):
    for target in (Target.H100, target_of(9.0, "mma"), Target.of(), target_of(8.6, "xla")):
        options_after(target=target)
    assert not tried
    small = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
    options_after(
        random_checkpoint(shape_of("gpt-oss-20b", num_hidden_layers=1, **small), "mxfp4"), target_of(12.0, "auto")
    )
    assert tried == ["experts", "attention"]


@pytest.mark.parametrize(
    ("error", "message"),
    [(0.5, "differs from XLA by 0.5"), (float("nan"), "by nan"), (NotImplementedError("no such layout"), "no such")],
)
def test_a_kernel_that_fails_gives_way(tried, error, message):
    tried.errors = {"attention": error}
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"The attention kernel failed .* 2 heads of 64.*{message}"):
            options = options_after()
    assert tried.count("attention") == 1
    summary = summarize(build_model(TINY, options))
    assert summary.attention["decode"] == "xla" and "attention kernel has failed its trial" in summary.notes[0]
    assert summary.layers["model.layers.0.mlp.up_proj"].kernel == "mma"


def test_a_crash_counts_as_a_failure_and_an_interrupt_does_not(tried, monkeypatch):
    folder = trials.folder_for(AMPERE)
    for error in (KeyboardInterrupt(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no room")):
        tried.errors = {"linear": error}
        with pytest.raises(type(error)):
            options_after()
        assert trials.verdicts(folder) == {}
    on_disk = []
    monkeypatch.setattr(trials, "try_linear", lambda *_: on_disk.append(trials.verdicts(folder)) or 0)
    options_after()
    (folder / "verdicts.json").write_text(json.dumps(on_disk[0]))
    with pytest.warns(UserWarning, match="The linear kernel failed .* the process ended"):
        assert options_after().target.failed == ("linear",)


def test_the_doctor_shows_the_verdicts(tried):
    (folder := trials.folder_for(Target.of())).mkdir(parents=True)
    (folder / "verdicts.json").write_text('{"linear, Q4_K": "passed"}')
    printed = CliRunner().invoke(app, ["doctor"]).stdout
    assert jax.__version__ in printed and Target.of().name in printed and "linear, Q4_K: passed" in printed


def errors_on(target, latent=None):
    w, size = random_weight("nested4-offset", (70, 512))[0], 576 if latent else 64
    stored = KVFormat(np.dtype(E4M3), np.float32([[0.5, 0.25]]), latent)
    yield kernels.try_attention(4, size, stored, Scoring.of(size, window=100), BFLOAT16, target, sinks=not latent)
    yield kernels.try_experts(w, BFLOAT16, target)
    yield kernels.try_linear(w, BFLOAT16, target, trials._like(kernels.Scheme(8, "float", "tensor"), False))


@pytest.mark.ptxas(8.0)
def test_right_kernels_pass_and_wrong_ones_do_not(monkeypatch):
    with simulated(8.0):
        assert max(errors_on(target_of(8.0, name="simulated"))) < trials.MOST_ERROR / 3
        monkeypatch.setattr("pallas_kernels.gpu.streaming.share", lambda total, part, parts: (1, total - 1))
        assert min(errors_on(target_of(8.0, name="skips a step"))) > 3 * trials.MOST_ERROR


@pytest.mark.exhaustive
@interprets
@pytest.mark.parametrize("latent", [None, 512])
def test_the_kernels_pass_in_the_interpreter(latent):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams()):
        assert max(errors_on(target_of(10.0), latent)) < trials.MOST_ERROR / 2


@pytest.mark.gpu
def test_the_kernels_pass_on_a_card():
    assert max(errors_on(Target.of("mma"))) < trials.MOST_ERROR / 2
