"""Gemma 4, gpt-oss, Ministral 3 and DeepSeek's kin: their configs, their caches, and each as a value."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert import CheckpointError, UnsupportedError, load_checkpoint, read_config, spec
from qjax.bench import SHAPES
from qjax.engine.capacity import Capacity
from qjax.engine.engine import Engine
from qjax.engine.programs import Programs
from qjax.engine.request import Request
from qjax.engine.shapes import Sizes
from qjax.model import Decoder
from qjax.sampling.options import Sampling
from qjax.summary import summarize
from qjax.weights import ModelOptions, build_model
from qjax.weights.estimates import pools_for
from tests.families import tiny_models as tiny
from tests.families.test_family_models import kernels_in, lowers
from tests.families.test_family_parity import through_the_cache
from tests.families.tiny_models import CASES, Case
from tests.qjax.lora.test_many_adapters import assert_all_alone, three_adapters

DATA = Path(__file__).parent / "data"
IDS = tiny.token_ids().astype(np.int32)
TOKENIZER = str(DATA / "gemma3.gguf")
forward = jax.jit(Decoder.__call__)
exhaustive = pytest.mark.exhaustive


def published(shared, name):
    (path,) = shared.glob(f"**/public-configs/{name}/config.json")
    return read_config(json.loads(path.read_text()))


@pytest.mark.parametrize(
    ("name", "billions"),
    [("deepseek-v3", 671), ("kimi-k2-instruct", 1026), ("kimi-k2.5-ct-w4a16", 1026), ("gpt-oss-20b", 20.9)],
)
def test_published_configs_have_the_published_parameter_counts(shared, name, billions):
    count = sum(np.prod(each.shape, dtype=float) for each in spec.tensors(published(shared, name)))
    assert count / 1e9 == pytest.approx(billions, rel=1e-3)


@pytest.mark.parametrize("name", ["gemma-4-31b-modelopt-nvfp4", "gemma-4-26b-a4b", "gpt-oss-20b"])
def test_the_benchmark_shapes_are_the_published_ones(shared, name):
    shape = SHAPES[name.removesuffix("-modelopt-nvfp4")]
    assert dataclasses.replace(published(shared, name), model_type=shape.model_type, dtype=shape.dtype) == shape


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "deepseek-v3.2"])
def test_deepseeks_other_generations_are_refused(shared, name):
    with pytest.raises(UnsupportedError):
        published(shared, name)


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        (tiny.DEEPSEEK | {"scoring_func": "softmax"}, UnsupportedError, "scoring_func"),
        (tiny.DEEPSEEK | {"index_topk": 2048}, UnsupportedError, "index_topk"),
        (tiny.DEEPSEEK | {"n_group": 4}, CheckpointError, "from 2 of 4 equal groups"),
        (tiny.DEEPSEEK | {"qk_rope_head_dim": 15}, CheckpointError, "even"),
        (tiny.DEEPSEEK | {"qk_rope_head_dim": 2**40}, CheckpointError, "qk_rope_head_dim"),
        (tiny.GLM | {"mlp_layer_types": ["dense"]}, CheckpointError, "mlp_layer_types"),
        (tiny.GEMMA4 | {"use_bidirectional_attention": "all"}, UnsupportedError, "use_bidirectional_attention"),
        (tiny.GEMMA4 | {"num_kv_shared_layers": 1}, CheckpointError, "layer 1 has no keys and values"),
        (tiny.GEMMA4 | {"vocab_size_per_layer_input": 100}, UnsupportedError, "vocab_size_per_layer_input"),
        (tiny.GEMMA4 | {"per_layer_config": {"1": {"sliding_window": 3}}}, UnsupportedError, "sliding_window"),
        (tiny.GEMMA4 | {"per_layer_config": {"0": {"head_dim": 2**40}}}, CheckpointError, "head size"),
        (tiny.GPT_OSS | {"swiglu_limit": -1}, CheckpointError, "swiglu_limit"),
        (tiny.MISTRAL | tiny.without(tiny.MINISTRAL3, "model_type", "architectures"), UnsupportedError, "llama_4"),
    ],
)
def test_odd_configs_are_refused_by_their_key(config, error, message):
    with pytest.raises(error, match=message):
        read_config(config)


def test_only_what_is_cached_takes_memory():
    def page_bytes(config):
        checkpoint = type("Checkpoint", (), {"config": config, "kv_scales": None})
        return [pool.page_bytes // 64 for pool in pools_for(checkpoint, ModelOptions(kv_cache_dtype="fp8"))]

    assert page_bytes(SHAPES["glm-4.7-flash"]) == [47 * 576]
    assert page_bytes(read_config(tiny.GEMMA4_ODD)) == [2 * 2 * 32, 2 * 64]  # two of its four layers borrow


def test_what_gemma_4_stores_for_layers_that_borrow_and_deepseek_for_drafting_is_skipped(tmp_path):
    for config, name in ((tiny.GEMMA4_ODD, "3.self_attn.k_proj"), (tiny.DEEPSEEK, "2.eh_proj")):
        tensors = tiny.seeded_weights(config) | {f"model.layers.{name}.weight": np.ones((2, 2), np.float32)}
        assert name not in str(list(load_checkpoint(tiny.write_folder(tmp_path, config, tensors)).tensors))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek", pytest.param("gemma4-odd", marks=exhaustive)])
def test_an_fp8_cache_with_scales_gives_what_one_pass_does(tmp_path, name):
    config, layers = CASES[name].config, range(2)
    scales = {f"model.layers.{n}.self_attn.{part}_scale": np.float32(0.01 + n) for n in layers for part in "kv"}
    checkpoint = load_checkpoint(tiny.write_folder(tmp_path, config, tiny.seeded_weights(config) | scales))
    model = build_model(checkpoint, ModelOptions(dtype="float32"))
    assert summarize(model).k_scales[:, 0].tolist() == pytest.approx([0.01, 1.01] * (len(model.layers) // 2))
    gaps = np.abs(through_the_cache(model, IDS) - forward(model, IDS[None])[0]).mean(1)
    assert gaps[:8].max() < 1e-4 and np.median(gaps) < 0.01  # later, a value may round the other way at a tie
    exact = np.load(DATA / f"{name}.npz")
    found = np.take_along_axis(np.asarray(jax.nn.log_softmax(forward(model, IDS[None])[0])), exact["top_ids"], 1)
    assert 1e-3 < np.abs(found - exact["top_logprobs"]).mean() < 0.5


@exhaustive
@pytest.mark.parametrize("name", ["gemma4-odd", "gpt-oss", "deepseek"])
def test_the_engine_gives_what_one_pass_does_through_mixed_steps_runs_and_preemption(tmp_path, name):
    case = CASES[name]._replace(config=CASES[name].config | {"max_position_embeddings": 512})
    model = build_model(load_checkpoint(tiny.write_case(tmp_path, case)), ModelOptions(dtype="float32"))
    sizes = Sizes(batches=(3,), chunks=(192,), streaming=192, scoring=64, choices=(3,), runs=(3,))
    engine = Engine(Programs(model, Capacity(model.pools, (8,) * len(model.pools), 448, 3, sizes)), model.num_tokens)
    ids = np.random.default_rng(0).integers(tiny.VOCABULARY, size=500).tolist()
    prompts = [5], ids[:186], ids[200:448]
    for out in engine.complete(
        [Request(prompt_token_ids=p, max_tokens=14, sampling=Sampling(logprobs=0)) for p in prompts]
    ):
        text = out.prompt_token_ids + out.token_ids
        expected = jax.nn.log_softmax(forward(model, np.pad(text, (0, 320 - len(text)))[None])[0])[len(text) - 15 :][
            :14
        ]
        np.testing.assert_allclose([max(each.values()) for each in out.logprobs], expected.max(-1), atol=2e-4)
    assert engine.stats().preemptions > 0


@exhaustive
@pytest.mark.parametrize(("name", "devices"), [("deepseek", 2), ("gemma4-odd", 1)])
def test_adapters_by_request_give_what_each_does_alone(tmp_path, name, devices, two_devices):
    source = tiny.write_case(tmp_path / "model", CASES[name])
    with qjax.load(source, dtype="float32", tensor_parallel_size=devices, tokenizer=TOKENIZER, max_num_seqs=4) as llm:
        sources = three_adapters(tmp_path, llm.model)
        for each in sources.items():
            llm.add_adapter(*each)
        assert_all_alone(llm, llm.model, sources)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Case(tiny.GPT_OSS | tiny.ONE_LAYER, "w4a16"),
        pytest.param(Case(tiny.GEMMA4_ODD, "w4a16"), marks=exhaustive),
        pytest.param(Case(tiny.GLM, "fp8-block"), marks=exhaustive),
    ],
    ids=lambda case: case.config["model_type"],
)
def test_a_save_from_two_devices_holds_what_was_loaded(tmp_path, case, two_devices):
    source = tiny.write_case(tmp_path / "source", case)
    with qjax.load(source, dtype="float32", tensor_parallel_size=2, tokenizer=TOKENIZER) as llm:
        llm.save(tmp_path / "saved")
        assert case.config["model_type"] in str(qjax.inspect(source)) and "experts: 2 of" in str(llm.summary())
    before, after = load_checkpoint(source), load_checkpoint(tmp_path / "saved")
    assert after.config == before.config
    jax.tree.map(np.testing.assert_array_equal, after.params, before.params)


@lowers
@exhaustive
@pytest.mark.lowering
@pytest.mark.parametrize(
    ("shape", "format", "kernel"),
    [
        ("gemma-4-31b", "q4_k_m", "vector_matmul"),
        ("gemma-4-26b-a4b", "q4_k_m", "vector_matmul"),
        ("gpt-oss-20b", "mxfp4", "vector_matmul"),
        ("glm-4.7-flash", "fp8_block", "vector_matmul"),
    ],
)
def test_the_real_sizes_lower_with_their_kernels(shape, format, kernel):
    decode, _ = kernels_in(SHAPES[shape], format)
    assert kernel in decode and "stablehlo.while" not in decode
