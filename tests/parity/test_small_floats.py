"""The producers' MX, NVFP4 and mixed files keep their results in saves, on several devices and on the kernels."""

import dataclasses

import jax
import numpy as np
import pytest

from checkpoints_convert import load_checkpoint
from pallas_kernels import Target
from qjax.weights import ModelOptions, outline_model
from tests.parity.conftest import DATA, read_index
from tests.parity.test_parity import assert_model_route_is_close, load, mean_gap, through_model
from tests.qjax.model.models import build, for_cuda, needs_kernels, traced_step
from tests.qjax.model.test_fused_layers import INTERPRETED, interpreter

NAMES = ("mx-mixed", "mxfp4", "modelopt-nvfp4", "modelopt-mixed")
CASES = {case["name"]: case for case in read_index(DATA / "producers")}


def files(*marks):
    """The marks are for all but the first, which has no experts and so runs soonest."""
    cases = [pytest.param(CASES[name], id=name, marks=marks if index else ()) for index, name in enumerate(NAMES)]
    return pytest.mark.parametrize("file", cases)


@files(pytest.mark.exhaustive)
@pytest.mark.slow
def test_a_save_reopens_to_the_bit(file, tmp_path):
    token_ids = np.load(file["expected"])["input_ids"]
    with load(file, "float32", "xla", 1) as llm:
        llm.save(tmp_path / "saved")
        expected = through_model(llm.model, token_ids)
    np.testing.assert_array_equal(through_model(build(tmp_path / "saved", backend="xla"), token_ids), expected)


@files(pytest.mark.exhaustive)
@pytest.mark.slow
def test_two_devices(file, record_property):
    if jax.device_count() < 2:
        pytest.skip("needs 2 devices")
    with jax.default_matmul_precision("highest"):
        assert_model_route_is_close(file, "float32", "xla", 2, "2 devices", record_property)


@files()
@needs_kernels
@pytest.mark.slow
@pytest.mark.lowering
@pytest.mark.parametrize("tokens", [1, pytest.param(64, marks=pytest.mark.exhaustive)])
def test_every_packed_layer_lowers_to_a_kernel(file, tokens):
    model = outline_model(load_checkpoint(file["path"]), ModelOptions(dtype="bfloat16", backend=Target.H100))
    assert not [origin for origin in model.origins if origin.scheme and origin.no_kernel]
    assert "mosaic_gpu" in for_cuda(traced_step(model, tokens=tokens))


@files(pytest.mark.exhaustive)
@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the interpreter needs jax 0.12")
def test_in_the_interpreter(file, record_property):
    expected, target = np.load(file["expected"]), dataclasses.replace(INTERPRETED, attention_backend="xla")
    with interpreter():
        model = build(file["path"], dtype="bfloat16", backend=target)
        gap = mean_gap(through_model(model, expected["input_ids"]), expected)
    record_property("gap", (file["name"], "interpreted", gap, file["tolerance_bf16"]))
    assert gap <= file["tolerance_bf16"]
