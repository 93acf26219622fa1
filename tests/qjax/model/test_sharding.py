import dataclasses

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert.synthetic import random_checkpoint
from qjax.bench.shapes import SHAPES
from qjax.model import Decoder, ModelOptions, build_model

pytestmark = pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
TOKENS = np.array([[5, 17, 200]])
forward = jax.jit(Decoder.__call__)


def test_two_devices_generate_what_one_does(zoo):
    """OPT has biases on its row-parallel layers, and each per-token scale must span both devices."""

    def run(devices):
        options = {"dtype": "float32", "quantization": "ptpc_fp8", "tensor_parallel_size": devices}
        with qjax.load(zoo / "base-opt", **options) as llm:
            return llm.generate([5, 17], max_tokens=4, temperature=0.8, seed=1, logprobs=0), llm.score([5, 17, 9])

    (one, one_score), (two, two_score) = run(1), run(2)
    assert two.token_ids == one.token_ids
    assert two.logprobs == [pytest.approx(step, abs=1e-3) for step in one.logprobs]
    np.testing.assert_allclose(two_score.logprobs, one_score.logprobs, atol=1e-3)


def test_a_cut_inside_a_block_and_more_devices_than_kv_heads():
    config = dataclasses.replace(SHAPES["tiny"], num_key_value_heads=1, intermediate_size=768, num_hidden_layers=1)
    checkpoint = random_checkpoint(config, "q4_k_m")
    one, two = (build_model(checkpoint, ModelOptions(dtype="float32", tensor_parallel_size=n))[0] for n in (1, 2))
    np.testing.assert_allclose(forward(two, TOKENS), forward(one, TOKENS), atol=1e-4)
    program = forward.lower(two, TOKENS).compile().as_text()
    assert "all-reduce" in program
    assert "all-gather" not in program


def test_impossible_sizes_are_refused(zoo):
    with pytest.raises(ValueError, match=r"Use one of \[1, 2"):
        qjax.load(zoo / "base-opt", tensor_parallel_size=7)
    with pytest.raises(ValueError, match="positive integer"):
        qjax.load(zoo / "base-opt", tensor_parallel_size=0)
    config = dataclasses.replace(SHAPES["tiny"], intermediate_size=384, num_hidden_layers=1)
    with pytest.raises(qjax.UnsupportedError, match="groups of 128"):
        build_model(random_checkpoint(config, "fp8_block"), ModelOptions(tensor_parallel_size=2))
