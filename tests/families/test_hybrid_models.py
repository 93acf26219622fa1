"""Qwen3.5, whose delta layers keep a state for each sequence: in the engine, and as a value."""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert import load_checkpoint, random_checkpoint, read_config
from pallas_kernels import Target
from qjax import bench
from qjax.engine.capacity import Capacity
from qjax.engine.engine import Engine
from qjax.engine.programs import Programs
from qjax.engine.request import Request
from qjax.engine.scores import score_all
from qjax.engine.shapes import ACCELERATOR_SIZES, Shape, Sizes
from qjax.model import Decoder
from qjax.sampling.options import Sampling
from qjax.summary import summarize
from qjax.weights import ModelOptions, build_model, outline_model
from qjax.weights.estimates import pools_for
from tests.families import tiny_models as tiny
from tests.families.test_family_models import lowers
from tests.families.tiny_models import Case

DATA = Path(__file__).parent / "data"
IDS = tiny.token_ids().astype(np.int32)
TOKENIZER = str(DATA / "qwen35.gguf")
forward = jax.jit(Decoder.__call__)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    config = tiny.with_vision(tiny.QWEN3_5 | {"max_position_embeddings": 1024})
    return qjax.load(
        tiny.write_case(tmp_path_factory.mktemp("qwen"), Case(config)), dtype="float32", tokenizer=TOKENIZER
    )


@pytest.fixture(scope="module")
def alone(llm):
    """A text's log-probabilities from one pass with no cache."""

    def alone(ids):
        logits = forward(llm.model, np.pad(ids, (0, 640 - len(ids)))[None])
        return np.asarray(jax.nn.log_softmax(logits[0]))[: len(ids)]

    return alone


def assert_close(found, expected, tolerance=2e-4):
    np.testing.assert_allclose(found, expected, atol=tolerance, equal_nan=False)


def logprobs(logits):
    return np.asarray(jax.nn.log_softmax(logits))


@slow
def test_the_engine_gives_what_one_pass_does_through_chunks_runs_preemption_reuse_and_scoring(llm, alone):
    sizes = Sizes(batches=(3,), chunks=(192,), streaming=192, scoring=64, choices=(3,), runs=(3,))
    engine = Engine(Programs(llm.model, Capacity(llm.model.pools, (6, 11), 640, 3, sizes)), llm.model.num_tokens)

    def complete(*prompts, max_tokens):
        requests = [Request(prompt_token_ids=p, max_tokens=max_tokens, sampling=Sampling(logprobs=0)) for p in prompts]
        for out in engine.complete(requests):
            expected = alone(out.prompt_token_ids + out.token_ids)[len(out.prompt_token_ids) - 1 : -1]
            assert out.token_ids == expected.argmax(-1).tolist()
            assert_close([max(each.values()) for each in out.logprobs], expected.max(-1))
        return requests

    long = np.random.default_rng(0).integers(tiny.VOCABULARY, size=501).tolist()
    complete([5], long[::-1][:250], long[100:480], max_tokens=14)
    assert engine.stats().preemptions > 0
    (first,) = complete(long, max_tokens=20)  # which passes the end of a page in the middle of a run
    turns = complete([*long, *first.token_ids, 7], long[:-3] + [7] * 9, max_tokens=3)
    assert [each.reused_tokens for each in turns] == [512, 384]
    for score in score_all(engine, [long[:150], long[:70]], 0):
        assert_close(score.logprobs, alone(score.token_ids)[np.arange(len(score.logprobs)), score.token_ids[1:]])


@slow
def test_padding_on_either_side_and_packed_texts(llm, alone):
    mask = np.stack([np.arange(150) >= 70, np.arange(150) < 90])
    padded = logprobs(forward(llm.model, np.stack([IDS, IDS]), mask))
    segments = np.repeat([1, 0, 1], [40, 80, 30])
    packed = logprobs(forward(llm.model, IDS[None], segment_ids=segments[None]))[0]
    restarted = logprobs(forward(llm.model, IDS[None], None, np.r_[0:61, 0:89][None]))[0]
    for found, own in [*zip(padded, mask, strict=True), (packed, segments == 0), (packed, segments == 1)]:
        assert_close(found[own], alone(IDS[own]))
    assert_close(restarted[61:], alone(IDS[61:]))


@slow
def test_a_cache_on_two_devices_is_cut_by_rows_and_started_afresh(llm, alone, two_devices):
    options = ModelOptions(dtype="float32", tensor_parallel_size=2)
    model, rows = build_model(load_checkpoint(llm.model.config.name_or_path), options), np.stack([IDS, IDS[::-1]])
    _, used = qjax.prefill(model, qjax.init_cache(model, 2, 100), rows[::-1, :70], np.array([70, 70]))
    _, cache = qjax.prefill(model, used, rows[:, :70], np.array([70, 2]))
    for swapped in (cache.take([1, 0]), jax.tree.map(lambda leaf: leaf[::-1], cache)):
        logits, _ = qjax.step(model, swapped, np.array([rows[1, 2], rows[0, 70]]))
        assert_close(logprobs(logits), [alone(rows[1])[2], alone(rows[0])[70]])
    with pytest.raises(ValueError, match="cut other than by rows"):
        qjax.step(model, jax.tree.map(lambda leaf: leaf[..., :2], cache), rows[:, 0])


@slow
def test_the_serving_function_and_its_export(llm, alone):
    def serve(model, token_ids, lengths):
        return qjax.generate_tokens(model, token_ids, lengths, jax.random.key(0), max_tokens=4)

    arguments = np.stack([IDS[:66]] * 2), np.array([66, 1], np.int32)
    exported, weights = qjax.export(serve, llm.model, *arguments)
    result = jax.export.deserialize(exported.serialize()).call(weights, *arguments)
    for length, tokens, found in zip(arguments[1], result["token_ids"], result["logprobs"], strict=True):
        assert_close(found, alone(np.r_[IDS[:length], tokens])[length - 1 : -1].max(-1))


@slow
@pytest.mark.parametrize("name", ["qwen35moe.gguf", "fp8-block"])
def test_a_save_from_two_devices_holds_what_was_loaded(tmp_path, name, two_devices):
    source = DATA / name if "gguf" in name else tiny.write_case(tmp_path / "source", Case(tiny.QWEN3_5, name))
    with qjax.load(source, dtype="float32", tensor_parallel_size=2, tokenizer=TOKENIZER) as llm:
        llm.save(tmp_path / "saved")
    before, after = load_checkpoint(source), load_checkpoint(tmp_path / "saved")
    assert after.config == before.config
    jax.tree.map(np.testing.assert_array_equal, after.params, before.params)


def test_only_attention_has_cache_scales_and_the_summary_says_what_runs_the_rest(tmp_path):
    scales = {f"model.layers.1.self_attn.{part}_scale": np.float32(scale) for part, scale in (("k", 2), ("v", 3))}
    folder = tiny.write_folder(tmp_path, tiny.QWEN3_5, tiny.seeded_weights(tiny.QWEN3_5) | scales)
    checkpoint, options = load_checkpoint(folder), ModelOptions(backend="xla")
    summary = summarize(model := build_model(checkpoint, options))
    assert (summary.k_scales.tolist(), summary.v_scales.tolist()) == ([[1], [2], [1]], [[1], [3], [1]])
    assert "scales 2 to 3" in str(summary) and "4 heads (2 key) of 32x32, in place of attention in 2" in str(summary)
    assert "Delta layers mix their tokens on XLA: backend='xla' was asked for." in summary.notes
    assert pools_for(checkpoint, options) == model.pools
    assert [pool.page_bytes for pool in model.pools] == [2 * 4 * (3 * 256 + 4 * 32 * 32), 64 * 64]
    assert qjax.inspect(folder).weight_bytes == summary.weight_bytes - 8  # the two scales


@slow
def test_a_model_with_no_attention_at_all_quantized_on_load(tmp_path):
    folder = tiny.write_case(tmp_path / "source", Case(tiny.QWEN3_5 | tiny.ONE_LAYER))
    with qjax.load(folder, dtype="float32", quantization="w8a16", kv_cache_dtype="fp8", tokenizer=TOKENIZER) as llm:
        packed = {path.rpartition(".")[2] for path, layer in llm.summary().layers.items() if layer.weights}
        assert packed == {"in_proj_qkv", "in_proj_z", "out_proj", "gate_proj", "up_proj", "down_proj"}
        assert "attention: none" in str(llm.summary())
        llm.save(tmp_path / "saved")
        expected = logprobs(forward(llm.model, IDS[None]))[0]
    with qjax.load(tmp_path / "saved", dtype="float32") as llm:
        assert_close(logprobs(forward(llm.model, IDS[None]))[0], expected)


@pytest.mark.parametrize(("shape", "name"), [("qwen3.8-27b", "qwen3.5-27b"), ("qwen3.6-35b-a3b", "qwen3.5-35b-a3b")])
def test_the_benchmark_shapes_are_the_published_ones(shared, shape, name):
    published = read_config(json.loads((shared / "families" / "public-configs" / name / "config.json").read_text()))
    assert bench.SHAPES[shape] == dataclasses.replace(published, model_type=f"{published.model_type}_text")


@lowers
@slow
@pytest.mark.lowering
def test_the_engines_steps_lower_for_hopper_at_the_real_sizes():
    config = bench.SHAPES["qwen3.8-27b"]
    checkpoint = random_checkpoint(dataclasses.replace(config, layers=config.layers[2:4]), "bf16")
    model = outline_model(checkpoint, ModelOptions(dtype="bfloat16", backend=Target.H100))
    programs = Programs(model, Capacity(model.pools, (40, 2000), 32768, 32, ACCELERATOR_SIZES))
    for shape in (Shape(1, 1, steps=4), Shape(512, 32, True)):
        assert "paged_attention" in jax.export.deserialize(bytearray(programs._recipe(shape).export())).mlir_module()
