"""Teacher-forced log-probabilities of each family, against transformers and, as GGUF, against llama.cpp."""

import dataclasses
import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import qjax
from checkpoints_convert import load_checkpoint
from qjax.model import Decoder
from qjax.model.batch import Batch
from qjax.summary import summarize
from qjax.transforms.stepping import state_of_rows
from qjax.weights import ModelOptions, build_model
from qjax.weights.adapters import adapters_of
from tests.families import tiny_models

DATA = Path(__file__).parent / "data"
NAMES = [*tiny_models.CASES, *(f"gguf-{name}" for name in tiny_models.GGUF_CASES)]
CHUNK = 48


def source(name, folder):
    if name.startswith("gguf-"):
        return DATA / f"{name.removeprefix('gguf-')}.gguf"
    return tiny_models.write_case(folder, tiny_models.CASES[name])


@pytest.fixture
def dtype(request):
    return request.config.getoption("dtype") or ("float32" if jax.default_backend() == "cpu" else "bfloat16")


@pytest.fixture
def build(request, tmp_path, dtype, on_hopper):
    def build(name, **options):
        backend, case = request.config.getoption("backend"), tiny_models.CASES.get(name)
        checkpoint = load_checkpoint(source(name, tmp_path))
        checkpoint = dataclasses.replace(checkpoint, config=checkpoint.config.for_context(case and case.max_model_len))
        model = build_model(checkpoint, ModelOptions(dtype=dtype, backend=backend, **options))
        if on_hopper and dtype == "bfloat16" and backend != "xla":
            summary = summarize(model)
            assert summary.attention["decode"] == "pallas"
            assert all(layer.kernel == "pallas" for layer in summary.layers.values() if layer.weights)
        return model

    return build


@pytest.fixture
def compare(dtype, record_property):
    def compare(name, route, logits):
        reference = np.load(DATA / f"{name}.npz")
        logits = np.asarray(logits, np.float64)
        logprobs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        found = np.take_along_axis(logprobs, reference["top_ids"], 1)
        gaps = np.abs(found - reference["top_logprobs"]).mean(1)
        gap, tolerance = float(gaps.mean()), float(reference[dtype])
        record_property("gap", (name, route, gap, tolerance))
        assert gap < tolerance
        if "fp8" in name and dtype == "float32":  # until a value rounds the other way at a tie, there is no noise
            assert gaps.min() < 2e-4

    return compare


def token_ids(name):
    return np.load(DATA / f"{name}.npz")["ids"].astype(np.int32)


def through_the_cache(model, ids):
    """The logits at every position: from two chunks, and then a token at a time."""

    @jax.jit
    def extend(model, tokens, positions, state):
        tables = tuple(jnp.array([[0] if pool.recurrent else [2, 0, 3, 1]], jnp.int32) for pool in model.pools)
        return model.step(Batch(tokens[None], positions[None], tables=tables), state)

    state, rows, ends = state_of_rows(model, 1, 256), [], [CHUNK, *range(2 * CHUNK, len(ids) + 1)]
    for start, end in itertools.pairwise([0, *ends]):
        logits, state = extend(model, ids[start:end], np.arange(start, end, dtype=np.int32), state)
        rows.append(logits)
    return np.concatenate(rows)


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", ["gemma2", "qwen2-moe", "gguf-qwen35moe"])
def test_whole_prompts(build, compare, name):
    compare(name, "model", jax.jit(Decoder.__call__)(build(name), token_ids(name)[None])[0])


@pytest.mark.parametrize("name", [name if name == "gguf-gemma3" else slow(name) for name in NAMES])
def test_chunks_and_decoding(build, compare, name):
    compare(name, "cache", through_the_cache(build(name), token_ids(name)))


@pytest.mark.gpu
def test_a_first_chunk_with_a_soft_cap(build, compare):
    model, ids = build("gemma2"), token_ids("gemma2")
    padded, cache = np.pad(ids, (0, -len(ids) % 64))[None], qjax.init_cache(model, 1, 256)
    rows = [qjax.prefill(model, cache, padded, np.array([length + 1]))[0] for length in range(len(ids))]
    compare("gemma2", "prefill", np.concatenate(rows))


@pytest.mark.slow
@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize(
    "name", ["gemma3-multimodal-w4a16", "gguf-qwen2-moe", "mixtral-fp8-static", "gguf-qwen35moe", "glm-w4a16"]
)
def test_two_devices(build, compare, name):
    model = build(name, tensor_parallel_size=2)
    compare(name, "sharded", jax.jit(Decoder.__call__)(model, token_ids(name)[None])[0])


@pytest.mark.slow
@pytest.mark.usefixtures("two_devices")
@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("qwen3_5", 1),
        ("deepseek", 2),
        *(pytest.param(name, 2, marks=pytest.mark.exhaustive) for name in ("qwen3_5", "gemma4-odd")),
    ],
)
def test_an_adapter_and_its_gradients_match_peft(build, name, devices, tmp_path):
    folder, ids = DATA / f"{name}-lora", token_ids(name)
    model, expected = build(name, tensor_parallel_size=devices, adapter=folder), np.load(folder / "expected.npz")
    if model.dtype != np.float32:
        pytest.skip("the references are in float32")

    def mean(model):
        each = qjax.token_logprobs(model, ids[None], np.array([len(ids)]))[0]
        return each.mean(), each

    gradients, found = nnx.jit(nnx.grad(mean, has_aux=True))(model)
    np.testing.assert_allclose(found, expected["logprobs"], atol=2e-4)
    qjax.lora.save(model, tmp_path / "again")
    ours, theirs = (load_file(each / "adapter_model.safetensors") for each in (tmp_path / "again", folder))
    assert ours.keys() == theirs.keys()
    nnx.update(model, gradients)
    assert len(adapters_of(model)) == len(expected) - 1
    for path, adapter in adapters_of(model).items():
        want = expected[path.removeprefix("model.")]
        np.testing.assert_allclose(adapter.lora_a.get_value(), want, atol=1e-3 * np.abs(want).max())


@pytest.mark.slow
def test_the_engine(tmp_path, dtype):
    name = "mixtral-w4a16"  # it has a window too
    reference, ids, lengths = np.load(DATA / f"{name}.npz"), token_ids(name).tolist(), np.array([70, 85, 100])
    with qjax.load(source(name, tmp_path), dtype=dtype, max_num_seqs=4, tokenizer=str(DATA / "gemma3.gguf")) as llm:
        outputs = llm.generate([ids[:n] for n in lengths], max_tokens=3, logprobs=1, temperature=0, ignore_eos=True)
        scored = llm.score(outputs[1].prompt_token_ids + outputs[1].token_ids).logprobs[-3:]
    chosen = np.array([[max(step.values()) for step in output.logprobs] for output in outputs])
    assert np.abs(chosen[:, 0] - reference["top_logprobs"][lengths - 1, 0]).mean() < reference[dtype]
    assert np.abs(chosen[1] - scored).mean() < reference[dtype]  # these were decoded beside the others
