"""The kernels that take over a norm, a gate or a sum give the results of XLA, for a single token and for many."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from checkpoints_convert import StoredTensor, random_checkpoint
from pallas_kernels import Target
from qjax.bench.shapes import shape_of
from qjax.engine.capacity import Capacity
from qjax.engine.engine import Engine
from qjax.engine.programs import Programs
from qjax.engine.request import Request
from qjax.model.banks import Room
from qjax.sampling.options import Sampling
from qjax.transforms.stepping import batch_of_rows, state_of_rows
from qjax.weights.banks import bank_types, lend_banks
from tests.qjax.model.models import ONLY_KERNELS, build

SMALL = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256, "vocab_size": 64, "head_dim": 64}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 1}
INTERPRETED = dataclasses.replace(ONLY_KERNELS, platform="cpu")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
HYBRID = {"shared_expert_intermediate_size": 256, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
CASES = {
    "biases": ("qwen2.5-7b", "q4_k_m", {}),
    "output norms": ("gemma-3-12b", "w4a16", {}),
    "experts": ("qwen3-30b-a3b", "q8_0", EXPERTS),
    "delta and a shared expert": ("qwen3.6-35b-a3b", "q8_0", EXPERTS | HYBRID),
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


def logits_of(tokens, start, mapped):
    """After each of the first row's `tokens`, or under `vmap` of each row's. Those before `start` are zeros."""

    def one(model, row):
        state = state_of_rows(model, 1, 64)
        batch = batch_of_rows(model, state, row[None], np.array([start]), np.array([len(row)]))
        return model.step(batch._replace(wanted=None), state)[0]

    rows = np.array(tokens)
    return lambda model: jax.vmap(one, (None, 0))(model, rows) if mapped else one(model, rows[0])


def prefill_logits(model):
    tokens, lengths = np.array([[7, 1, 2, 5], [9, 3, 0, 0]]), np.array([4, 2])
    return qjax.prefill(model, qjax.init_cache(model, 2, 4), tokens, lengths)[0]


def result_on(target, checkpoint, kernel, run, dtype="float16"):
    model = build(checkpoint, dtype=dtype, backend=dataclasses.replace(target, attention_backend="xla"))
    traced = jax.jit(run).trace(model)
    assert (kernel in str(traced.jaxpr)) == (target.backend == "pallas")
    return np.asarray(traced.lower().compile()(model))


def distance(got, expected):
    return np.abs(got - expected).mean() / np.abs(expected).mean()


def interpreter():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams())


@pytest.fixture
def gap(on_hopper):
    """Between the kernels' results and XLA's, relative to their size."""

    def measure(checkpoint, kernel, run):
        if not on_hopper and (jax.__version_info__ < (0, 12) or checkpoint.config.num_experts):
            pytest.skip("needs a Hopper GPU, or for dense layers the interpreter of jax 0.12")
        expected = result_on(Target.of("xla"), checkpoint, kernel, run)
        with contextlib.nullcontext() if on_hopper else interpreter():
            return distance(
                result_on(Target.of("pallas") if on_hopper else INTERPRETED, checkpoint, kernel, run), expected
            )

    return measure


@pytest.mark.slow
@pytest.mark.parametrize(("case", "mapped"), [*((case, False) for case in CASES), ("output norms", True)])
def test_one_token(case, mapped, gap):
    assert (
        gap(checkpoint_of(case), "word_matmul" if mapped else "vector_matmul", logits_of([[7], [9]], 1, mapped)) < 3e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize(("case", "mapped"), [*((case, False) for case in CASES), ("biases", True)])
def test_many_tokens(case, mapped, gap):
    """An input that rounds the other way moves by up to 1/254 of its row's largest."""
    assert (
        gap(
            checkpoint_of(case, "w8a8"),
            "byte_matmul" if mapped else "round_rows",
            logits_of([[7, 1, 2], [9, 3, 4]], 0, mapped),
        )
        < 2e-2
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "choices", [pytest.param([2], marks=pytest.mark.exhaustive), [2, 0, 1]], ids=["alone", "in a batch"]
)
def test_each_tokens_own_adapter(choices, gap):
    checkpoint = checkpoint_of("biases", "w4a16")
    types = bank_types(build(checkpoint, dtype="float16", backend="xla"), Room(2, 4))

    def adapted(model):
        rng, rows = np.random.default_rng(0), np.arange(len(choices))
        banks = jax.tree.map(lambda each: jnp.asarray(rng.normal(0, 0.1, each.shape), each.dtype), types)
        lend_banks(model, banks, jnp.array(choices), None)
        state = state_of_rows(model, len(rows), 64)
        return model.step(batch_of_rows(model, state, rows[:, None], rows * 0, rows * 0 + 1), state)[0]

    assert gap(checkpoint, "vector_matmul", adapted) < 3e-3


@pytest.mark.exhaustive
@pytest.mark.parametrize("format", ["fp8", "fp8_block"])
def test_a_prefill_hands_its_stream_from_layer_to_layer(format, gap):
    """Inputs that round the other way add up over layers, so the yardstick is how far XLA's own dtypes lie apart."""
    # Wide enough for groups of inputs, and for k and v to be whole blocks, which join q in one matrix.
    sizes = {"num_hidden_layers": 3, "hidden_size": 512, "intermediate_size": 512, "num_key_value_heads": 2}
    case = checkpoint_of("biases", format, **sizes), "round_rows", prefill_logits
    noise = distance(result_on(Target.of("xla"), *case), result_on(Target.of("xla"), *case, dtype="float32"))
    assert gap(*case) < 1.5 * noise


@pytest.mark.slow
def test_the_engine_mixes_a_prompt_with_decoding(on_hopper):
    if not on_hopper and jax.__version_info__ < (0, 12):
        pytest.skip("needs a Hopper GPU, or the interpreter of jax 0.12")
    checkpoint = checkpoint_of("biases", "w4a16", num_key_value_heads=1, num_attention_heads=2, hidden_size=128)

    def logprobs(target):
        model, sampling = build(checkpoint, dtype="float16", backend=target), Sampling(logprobs=20)
        engine = Engine(Programs(model, Capacity(model.pools, (4,), 128, 2), eager=True), 64)
        requests = [Request(prompt_token_ids=[*range(n)], max_tokens=3, sampling=sampling) for n in (5, 40)]
        for request in requests:
            engine.add([request])
            engine.step()
        while engine.has_work:
            engine.step()
        return np.array([[*step.values()] for request in requests for step in request.completion().logprobs])

    expected = logprobs(Target.of("xla"))
    with contextlib.nullcontext() if on_hopper else interpreter():
        found = logprobs(Target.of("pallas") if on_hopper else INTERPRETED)
    assert 0 < np.abs(found - expected).max() < 0.02 * expected.std()
