"""The fused layers, for a single token and for many, give the results of the ordinary ones, on XLA."""

import contextlib

import jax
import numpy as np
import pytest

from checkpoints_convert import StoredTensor, random_checkpoint
from pallas_kernels import target as backends
from qjax.bench.shapes import shape_of
from qjax.model import Decoder, many_tokens, one_token
from qjax.weights import ModelOptions, build_model

SMALL = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 64, "head_dim": 64}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
CASES = {
    "biases": ("qwen2.5-7b", "q4_k_m", {}),
    "output norms": ("gemma-3-12b", "w4a16", {}),
    "experts": ("qwen3-30b-a3b", "q8_0", EXPERTS),
}


def checkpoint_of(case, format=None, **sizes):
    """With norms and biases that matter."""
    shape, usual, changes = CASES[case]
    config = shape_of(shape, **SMALL | changes | sizes)
    checkpoint, rng = random_checkpoint(config, format or usual), np.random.default_rng(0)
    for name, tensor in checkpoint.tensors.items():
        if "norm" in name or name.endswith("bias"):
            values = rng.uniform(0.3, 1.7, tensor.read().shape).astype(np.float32)
            checkpoint.tensors[name] = StoredTensor("float32", lambda values=values: values)
    return checkpoint


def one_token_logits(model, mapped):
    # The token also attends to a cached key and value of zeros.
    rest = np.array([2]), model.init_cache(1), np.zeros((1, 1), np.int32)
    decode = jax.vmap(Decoder.decode, (None, 0, None, None, None)) if mapped else Decoder.decode
    return jax.jit(decode)(model, np.array([[7], [9]] if mapped else [7]), *rest)[0]


def many_token_states(model, mapped):
    rest = np.array([3]), model.init_cache(1), np.zeros((1, 1), np.int32)
    extend = jax.vmap(Decoder.extend, (None, 0, None, None, None)) if mapped else Decoder.extend
    return jax.jit(extend)(model, np.array([[[7, 1, 2]], [[9, 3, 4]]] if mapped else [[7, 1, 2]]), *rest)[0]


def prefill_logits(model):
    tokens, lengths = np.array([[7, 1, 2, 5], [9, 3, 0, 0]]), np.array([4, 2])
    return jax.jit(Decoder.prefill)(model, tokens, lengths, model.init_cache(2), np.array([[0], [1]]))[0]


def result_on(backend, checkpoint, form, run, dtype="float16"):
    model, _ = build_model(checkpoint, ModelOptions(dtype=dtype, backend=backend, attention_backend="xla"))
    assert form.gains_from(model.layers[0]) == (backend == "pallas")
    return np.asarray(run(model))


def distance(got, expected):
    return np.abs(got - expected).mean() / np.abs(expected).mean()


@pytest.fixture
def gap(on_hopper, monkeypatch):
    """Between the kernels' results and XLA's, relative to their size."""

    def measure(checkpoint, form, run):
        if not on_hopper and (jax.__version_info__ < (0, 12) or checkpoint.config.num_experts):
            pytest.skip("needs a Hopper GPU, or for dense layers the interpreter of jax 0.12")
        expected, kernels = result_on("xla", checkpoint, form, run), contextlib.nullcontext()
        if not on_hopper:
            from jax.experimental.pallas import mosaic_gpu as plgpu

            monkeypatch.setattr(backends, "hopper_obstacle", lambda: None)
            kernels = plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams())
        with kernels:
            return distance(result_on("pallas", checkpoint, form, run), expected)

    return measure


@pytest.mark.slow
@pytest.mark.parametrize(("case", "mapped"), [*((case, False) for case in CASES), ("output norms", True)])
def test_one_token(case, mapped, gap):
    assert gap(checkpoint_of(case), one_token, lambda model: one_token_logits(model, mapped)) < 3e-3


@pytest.mark.slow
@pytest.mark.parametrize(("case", "mapped"), [*((case, False) for case in CASES), ("biases", True)])
def test_many_tokens(case, mapped, gap):
    """An input that rounds the other way moves by up to 1/254 of its row's largest."""
    assert gap(checkpoint_of(case, "w8a8"), many_tokens, lambda model: many_token_states(model, mapped)) < 2e-2


@pytest.mark.slow
@pytest.mark.parametrize("format", ["fp8", "fp8_block"])
def test_a_prefill_hands_its_stream_from_layer_to_layer(format, gap):
    """Two layers are fused, and the last finishes one token of each row.

    Inputs that round the other way add up over layers, so the yardstick is how far XLA's own dtypes lie apart.
    """
    # Wide enough for groups of inputs, and for k and v to be whole blocks, which join q in one matrix.
    sizes = {"num_hidden_layers": 3, "hidden_size": 512, "intermediate_size": 512, "num_key_value_heads": 2}
    case = checkpoint_of("biases", format, **sizes), many_tokens, prefill_logits
    noise = distance(result_on("xla", *case), result_on("xla", *case, dtype="float32"))
    assert gap(*case) < 1.5 * noise
