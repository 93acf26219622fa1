"""What all families share: saving, summaries, gradients, long positions and CUDA lowering."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import qjax
from checkpoints_convert import load_checkpoint, random_checkpoint, read_config, spec
from pallas_kernels import Ranking, Target, quantize
from qjax.bench.shapes import SHAPES
from qjax.cli import app
from qjax.model import Decoder
from qjax.model.mixers.rotary import Rotary
from qjax.model.mlps.router import route
from qjax.summary import step_weight_bytes, summarize
from qjax.transforms.stepping import batch_of_rows, state_of_rows
from qjax.weights import ModelOptions, build_model, outline_model
from qjax.weights.recipes import QUANTIZATIONS
from tests.families import tiny_models as tiny
from tests.families.formats import input_scale
from tests.families.tiny_models import Case

DATA = Path(__file__).parent / "data"
IDS = tiny.token_ids()[None, :40].astype(np.int32)


def test_angles_are_accurate_far_out():
    frequencies, positions = 1e4 ** (-np.arange(64) / 64), np.array([[0, 1, 99_999, 100_000, 1_000_003]], np.int32)
    cosines, sines = jax.jit(Rotary(tuple(frequencies)).__call__)(positions)
    angles = positions[..., None, None] * np.concatenate([-frequencies, frequencies])
    assert max(np.abs(cosines - np.cos(angles)).max(), np.abs(sines - np.sin(angles)).max()) < 1e-6


def test_longrope_is_chosen_by_the_longest_allowed_sequence():
    config = read_config(tiny.PHI4)
    short = config.for_context(100)
    rope = config.layers[0].mixer.rope
    assert rope.for_context(192) == rope.short_frequencies != rope.frequencies == rope.for_context(193)
    assert (short.max_position_embeddings, short.longest_context) == (192, 256)
    assert short == config.for_context(192) == short.for_context(None)
    assert config == config.for_context(193) == config.for_context(None) == short.for_context(193)


def test_a_saved_longrope_model_keeps_its_choice_and_both_sets(tmp_path):
    source = tiny.write_case(tmp_path / "source", Case(tiny.PHI4 | tiny.ONE_LAYER))
    options, forward = {"max_num_seqs": 1, "tokenizer": str(DATA / "gemma3.gguf")}, jax.jit(Decoder.__call__)
    short, long = qjax.load(source, max_model_len=64, **options), qjax.load(source, **options)
    assert np.abs(forward(short.model, IDS) - forward(long.model, IDS)).max() > 0.1
    short.save(tmp_path / "saved")
    for max_model_len, original in ((None, short), (256, long)):
        again = qjax.load(tmp_path / "saved", max_model_len=max_model_len, **options)
        np.testing.assert_array_equal(forward(again.model, IDS), forward(original.model, IDS))
        assert again.engine.capacity.max_model_len == (max_model_len or 192)


def test_converting_keeps_longropes_default(tmp_path):
    source, saved = tiny.write_case(tmp_path / "source", Case(tiny.PHI4 | tiny.ONE_LAYER)), tmp_path / "saved"
    CliRunner().invoke(app, ["convert", str(source), str(saved), "--tokenizer", str(DATA / "gemma3.gguf")])
    assert load_checkpoint(saved).config == load_checkpoint(source).config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "devices"),
    [(Case(tiny.GEMMA3_MULTIMODAL, "w4a16"), 1), (Case(tiny.QWEN2_MOE | tiny.ONE_LAYER, "fp8-static"), 2)],
)
def test_a_save_holds_the_tensors_that_were_loaded(tmp_path, case, devices):
    if devices > len(jax.devices()):
        pytest.skip("needs two devices")
    folder = tiny.write_case(tmp_path / "source", case)
    with qjax.load(folder, tensor_parallel_size=devices, tokenizer=str(DATA / "gemma3.gguf")) as llm:
        llm.save(tmp_path / "saved")
    before, after = load_checkpoint(folder), load_checkpoint(tmp_path / "saved")
    assert (after.config, after.tensors.keys()) == (before.config, before.tensors.keys())
    for part in ("params", "input_schemes"):
        jax.tree.map(np.testing.assert_array_equal, getattr(after, part), getattr(before, part))


def test_the_summary_says_what_multiplies_a_latents_up_projection_on_a_mesh_too():
    checkpoint = random_checkpoint(read_config(tiny.DEEPSEEK | tiny.ONE_LAYER), "bf16")
    summary = summarize(build_model(checkpoint, ModelOptions(tensor_parallel_size=min(2, len(jax.devices())))))
    assert "XLA multiplies the latent's up-projection" in summary.notes[-1]


def test_the_summary_lists_each_expert(tmp_path):
    case = Case(tiny.MIXTRAL | tiny.ONE_LAYER, "fp8-static")
    summary = summarize(build_model(load_checkpoint(tiny.write_case(tmp_path, case)), ModelOptions()))
    path = "model.layers.0.block_sparse_moe.experts.2.w3"
    expert, (stored, _) = summary.layers[path], tiny.stored_and_meant(case)
    assert (expert.shape, expert.weights.scale) == ((64, 64), stored[f"{path}.weight_scale"])
    assert expert.inputs.scale == input_scale(f"{path}.weight")
    assert "experts: 2 of 3" in str(summary) and "experts.*.w3" in str(summary)
    assert step_weight_bytes(summary, 100) - step_weight_bytes(summary, 1) == 3 * expert.nbytes  # one is not chosen


@pytest.mark.slow
def test_experts_are_quantized_on_load_one_by_one(tmp_path):
    folder = tiny.write_case(tmp_path, Case(tiny.QWEN3_MOE | tiny.ONE_LAYER))
    model = build_model(load_checkpoint(folder), ModelOptions(quantization="fp8_block"))
    weights = tiny.seeded_weights(tiny.QWEN3_MOE)
    experts = [weights[f"model.layers.0.mlp.experts.{index}.down_proj.weight"] for index in range(6)]
    want = np.concatenate([quantize(expert, QUANTIZATIONS["fp8_block"][0]).dequantize() for expert in experts])
    np.testing.assert_allclose(model.layers[0].mlp.contract.weight.dequantize(), want, rtol=1e-6)
    assert summarize(model).layers["model.layers.0.mlp.gate"].weights is None


@pytest.mark.slow
@pytest.mark.parametrize(("name", "devices"), [("gemma2", 1), ("qwen2-moe", 2)])
def test_gradients_match_finite_differences(name, devices):
    if devices > len(jax.devices()):
        pytest.skip("needs two devices")
    options = ModelOptions(dtype="float32", tensor_parallel_size=devices)
    model = build_model(load_checkpoint(DATA / f"{name}.gguf"), options)
    gain = model.layers[0].mixer_norm.weight
    direction = np.random.default_rng(0).normal(size=gain.shape).astype(np.float32)

    @jax.jit
    @jax.value_and_grad
    def loss(step, model):
        model = jax.tree.map(lambda leaf: leaf, model)  # a copy, which this trace may change
        norm = model.layers[0].mixer_norm
        model.layers[0].mixer_norm = dataclasses.replace(norm, weight=norm.weight + step * direction)
        return qjax.token_logprobs(model, IDS, np.array([40])).mean()

    # So short a step that no token changes its experts.
    (below, _), (_, slope), (above, _) = (map(float, loss(step, model)) for step in (-5e-4, 0.0, 5e-4))
    assert abs(slope) > 0.02
    assert slope == pytest.approx((above - below) / 1e-3, abs=2e-3)


def kernels_in(config, format):
    """The kernels' names in a decode step and in a prefill, with one layer of each kind."""
    # A prefill's last layer finishes only one token, so it cannot be the only one.
    config = dataclasses.replace(config, layers=(*dict.fromkeys(config.layers), config.layers[-1]))
    model = outline_model(random_checkpoint(config, format), ModelOptions(dtype="bfloat16", backend=Target.H100))
    state, one = jax.eval_shape(lambda model: state_of_rows(model, 1, 8192), model), np.zeros(1, np.int32)

    def step(model, state, token_ids, starts, counts):
        return model.step(batch_of_rows(model, state, token_ids, starts, counts), state)

    steps = (jax.jit(step).trace(model, state, np.zeros((1, width), np.int32), one, one) for width in (1, 2048))
    return [each.lower(lowering_platforms=("cuda",)).as_text() for each in steps]


lowers = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")


@lowers
@pytest.mark.slow
@pytest.mark.lowering
@pytest.mark.parametrize(
    ("name", "format", "decoding", "prefilling"),
    [
        ("gemma-7b", "bf16", "paged_attention", ""),
        ("gemma-2-2b-it", "w4a16", "vector_matmul", "band_product"),
        ("gemma-3-1b-it", "w8a16", "vector_matmul", "widen_words"),
        ("mistral-7b-v0.1", "bf16", "paged_attention", ""),
        ("mixtral-8x7b", "w4a16", "vector_matmul", "grouped_word_matmul"),
        ("qwen3-30b-a3b-fp8", "fp8_block", "vector_matmul", "block_fp8_matmul"),
    ],
)
def test_published_configs_lower_with_their_kernels(shared, name, format, decoding, prefilling):
    config = read_config(json.loads((shared / "public-configs" / name / "config.json").read_text()))
    decode, prefill = kernels_in(config, format)
    assert "paged_attention" in decode and decoding in decode and prefilling in prefill
    assert not config.num_experts or "stablehlo.while" not in decode  # which XLA's loop over experts would be


@pytest.mark.parametrize(("name", "billions"), [("qwen3-30b-a3b", 30.53), ("gemma-3-12b", 11.77)])
def test_the_benchmark_shapes_have_the_published_parameter_counts(name, billions):
    modules = spec.tensors(SHAPES[name])
    assert sum(np.prod(module.shape) for module in modules) / 1e9 == pytest.approx(billions, rel=1e-3)


def test_the_benchmark_shapes_are_the_published_ones(shared):
    published = read_config(json.loads((shared / "public-configs" / "qwen3-30b-a3b-fp8" / "config.json").read_text()))
    assert SHAPES["qwen3-30b-a3b"] == published


@pytest.mark.parametrize("experts", [6, 3000], ids=["compared", "sorted"])
def test_routers_take_the_highest_scores_and_of_equals_the_first(experts):
    part = dataclasses.replace(SHAPES["qwen3-30b-a3b"].layers[0].mlp, count=experts, per_token=3)
    scores = np.zeros((2, experts), np.float32)
    scores[:, :6] = [1, 3, -np.inf, 3, 1, 2], [np.nan] * 6

    def routed(scores):
        keys, weigh = route(scores, part, None, None)
        chosen, shares = Ranking(keys, part.per_token, experts).highest()
        return chosen, jnp.divide(*weigh(chosen, shares))

    chosen, weights = jax.jit(routed)(scores)
    assert chosen[0].tolist() == [1, 3, 5] and ((chosen >= 0) & (chosen < experts)).all()
    np.testing.assert_allclose(weights[0], jax.nn.softmax(np.float32([3, 3, 2])), rtol=1e-6)
    assert np.isnan(weights[1]).any()
