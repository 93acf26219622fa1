"""Several devices give what one does, hold their share, and exchange only activations."""

import collections
import dataclasses
import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import qjax
from checkpoints_convert import Checkpoint, KVScales, StoredTensor, load_checkpoint, spec
from pallas_kernels import InputQuantizer, Scheme
from qjax.bench.shapes import shape_of
from qjax.loading import from_checkpoint
from tests.pallas_kernels.references import random_weight, relative_error
from tests.qjax.model.models import (
    ONLY_KERNELS,
    build,
    bytes_on_a_device,
    for_cuda,
    forward,
    needs_kernels,
    outline,
    traced_step,
)
from tests.qjax.test_saving import assert_same_bits

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
# 4 devices cut the MLP inside a group of 64, 128 or 256, and each KV head is on two. The vocabulary is odd.
AWKWARD = {"vocab_size": 301, "hidden_size": 128, "head_dim": 48, "intermediate_size": 640}
TOKENS = np.array([[5, 300, 75, 76, 228, 0]])
CASES = {
    "nested-blocks": ("nested4-offset", None),
    "act-order": ("act-order", None),
    "fp8-blocks": ("fp8-block", Scheme(8, "float", "group", 128, dynamic=True)),
    "zero-points": ("int8-group96-zeros", Scheme(8, "int", "token", symmetric=False, dynamic=True)),
    "nvfp4": ("nvfp4", None),
    # Not int8, where a negative peak is the tie -127.5, which jax before 0.12 rounds either way.
    "act-order-with-input-groups": ("act-order", Scheme(8, "float", "group", 128, dynamic=True)),
    "tensor-scales": ("fp8-tensor", None),
}
cases = [pytest.param(name, marks=[pytest.mark.slow] * (index > 2)) for index, name in enumerate(CASES)]


def awkward_checkpoint(case, layers=1):
    """Every matrix in one format, embeddings and head too, with biases and a cache scale for each head."""
    (format, inputs), rng = CASES[case], np.random.default_rng(0)
    config, arrays, input_schemes = shape_of("tiny", **AWKWARD, num_hidden_layers=layers), {}, {}
    for seed, module in enumerate(spec.tensors(config)):
        path = module.path
        if module.kind == "norm":
            arrays[f"{path}.weight"] = rng.uniform(0.1, 0.3, module.shape).astype(np.float32)
            continue
        arrays[f"{path}.weight"] = random_weight(format, module.shape, seed)[0]
        if module.layer is not None:
            arrays[f"{path}.bias"] = rng.normal(0, 0.3, module.shape[:1]).astype(np.float32)
            input_schemes |= {path: InputQuantizer(inputs)} if inputs else {}
    tensors = {name: StoredTensor(format, lambda array=array: array) for name, array in arrays.items()}
    scales = rng.uniform(0.01, 0.1, (2, config.num_hidden_layers, config.num_key_value_heads)).astype(np.float32)
    return Checkpoint(config, tensors, input_schemes, KVScales(*scales))


def mesh_of(data, model, *kinds):
    devices = np.array(jax.devices()[: data * model]).reshape(data, model)
    return Mesh(devices, ("data", "model"), axis_types=kinds or None)


def collectives(program):
    """The elements in each operand, by the kind of exchange."""
    found = collections.defaultdict(list)
    pattern = r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
    for shapes, kind in re.findall(pattern, program):
        found[kind] += [math.prod(map(int, filter(None, s.split(",")))) for s in re.findall(r"\[([\d,]*)\]", shapes)]
    return {kind: sorted(sizes) for kind, sizes in found.items()}


@pytest.mark.parametrize("case", cases)
def test_awkward_cuts_give_the_one_device_result(case):
    checkpoint = awkward_checkpoint(case)
    one, four = (forward(build(checkpoint, tensor_parallel_size=n), TOKENS) for n in (1, 4))
    assert relative_error(four, np.asarray(one)) < 1e-5


@pytest.mark.parametrize(
    ("case", "small_sums", "gathered"),
    [
        ("nested-blocks", [], []),
        pytest.param("act-order", [], [192], marks=pytest.mark.slow),
        pytest.param("fp8-blocks", [2, 5], [], marks=pytest.mark.slow),  # the groups in each row that is cut
        pytest.param("zero-points", [1, 1, 1, 1], [], marks=pytest.mark.slow),  # the least and the greatest of each
    ],
)
def test_a_decode_step_exchanges_only_activations(case, small_sums, gathered):
    model = build(awkward_checkpoint(case, layers=2), tensor_parallel_size=4)
    step = traced_step(model, pages=8).lower().compile()
    # The embedding is summed once too, and the logits are gathered.
    assert collectives(step.as_text()) == {
        "all-reduce": sorted(2 * small_sums + [model.config.hidden_size] * (2 * 2 + 1)),
        "all-gather": [*gathered, *gathered, 304],
    }
    assert step.memory_analysis().alias_size_in_bytes == 8 * model.pools[0].page_bytes


@pytest.mark.slow
def test_experts_and_a_shared_one_are_summed_together(zoo):
    checkpoint = load_checkpoint(zoo.parents[1] / "families" / "data" / "qwen2-moe.gguf")
    model = build(checkpoint, tensor_parallel_size=2)
    step = traced_step(model).lower().compile()
    assert collectives(step.as_text())["all-reduce"] == [checkpoint.config.hidden_size] * (2 * len(model.layers) + 1)


@pytest.mark.parametrize("case", cases)
def test_a_model_saved_from_several_devices_is_the_checkpoint_again(case, tmp_path):
    checkpoint = awkward_checkpoint(case)
    from_checkpoint(checkpoint, None, dtype="float32", tensor_parallel_size=4).save(tmp_path)
    saved = load_checkpoint(tmp_path)
    for name, tensor in checkpoint.tensors.items():
        if "embed_tokens" in name:  # whose scales are kept by row
            np.testing.assert_array_equal(saved.tensors[name].read().dequantize(), tensor.read().dequantize())
        else:
            assert_same_bits(saved.tensors[name].read(), tensor.read())
    assert_same_bits(dict(saved.input_schemes), dict(checkpoint.input_schemes))
    assert_same_bits(dataclasses.astuple(saved.kv_scales), dataclasses.astuple(checkpoint.kv_scales))


@pytest.mark.slow
def test_saved_at_one_size_and_loaded_at_another(zoo, tmp_path):
    source = zoo / "gguf-qwen2-q4_k_m/model.gguf"
    qjax.load(source, tensor_parallel_size=4).save(tmp_path)
    one, two = qjax.load(source).model, qjax.load(tmp_path, tensor_parallel_size=2).model
    np.testing.assert_allclose(forward(two, TOKENS), forward(one, TOKENS), atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"tensor_parallel_size": 2},
        pytest.param(lambda: {"mesh": jax.make_mesh((2, 2), ("data", "model"))}, marks=pytest.mark.slow),
    ],
    ids=["two", "explicit-mesh"],
)
def test_the_engine_generates_what_it_does_on_one_device(zoo, options):
    """OPT has biases on its row-parallel layers, and each per-token scale must span both devices."""

    def run(**options):
        # A mesh that the user has set, whether or not it is the model's, does not reach the engine.
        with jax.set_mesh(options.get("mesh") or jax.make_mesh((3,), ("x",))):
            llm = qjax.load(zoo / "base-opt", dtype="float32", quantization="ptpc_fp8", **options)
            return llm.generate([5, 17], max_tokens=4, temperature=0.8, seed=1, logprobs=0), llm.score([5, 17, 9])

    (one, one_score), (two, two_score) = run(), run(**options())
    assert two.token_ids == one.token_ids
    assert two.logprobs == [pytest.approx(step, abs=1e-3) for step in one.logprobs]
    np.testing.assert_allclose(two_score.logprobs, one_score.logprobs, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kinds", [(AxisType.Explicit, AxisType.Explicit), (AxisType.Auto, AxisType.Auto)], ids=str)
def test_a_users_mesh_shares_the_batch_too(kinds):
    checkpoint, mesh = awkward_checkpoint("nested-blocks"), mesh_of(2, 2, *kinds)
    ids, lengths = np.random.default_rng(0).integers(0, 301, (4, 6)), np.array([6, 2, 5, 3])

    @jax.jit
    def serve(model, ids, lengths):
        return model(ids), qjax.generate_tokens(model, ids, lengths, jax.random.key(0), max_tokens=3, temperature=1.0)

    want, model = serve(build(checkpoint), ids, lengths), build(checkpoint, mesh=mesh)
    with jax.set_mesh(mesh):
        got = serve(model, *jax.device_put((ids, lengths), NamedSharding(mesh, PartitionSpec("data"))))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), got, want)
    assert {len(shard.data) for leaf in jax.tree.leaves(got) for shard in leaf.addressable_shards} == {2}


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["data", "model"])
def test_a_mesh_of_one_axis_and_a_batch_that_it_does_not_divide(axis):
    checkpoint, ids = awkward_checkpoint("nested-blocks"), np.tile(TOKENS, (3, 1))
    model = build(checkpoint, mesh=jax.make_mesh((2,), (axis,)))
    np.testing.assert_allclose(model(ids), forward(build(checkpoint), ids), atol=1e-4)


def test_an_id_in_the_vocabularys_padding_is_outside_it():
    model = build(awkward_checkpoint("nested-blocks"), tensor_parallel_size=4)
    assert np.isnan(forward(model, np.full_like(TOKENS, 302))).all()


def test_impossible_sizes_and_meshes_are_refused(zoo):
    for options, message in [
        ({"tensor_parallel_size": 7}, r"Use one of \[1, 2, 4\]"),
        ({"tensor_parallel_size": 0}, "positive integer"),
        ({"mesh": mesh_of(1, 3)}, r"axis of 3 does not divide.*\[1, 2, 4\]"),
        ({"mesh": mesh_of(1, 2), "tensor_parallel_size": 4}, "disagrees with the mesh"),
        ({"mesh": jax.make_mesh((2,), ("x",))}, "no axis 'model' or 'data'"),
        ({"mesh": mesh_of(1, 2), "tensor_axis": "tp"}, r"tensor_axis must be one of the mesh's axes \('data', 'model'"),
        ({"mesh": mesh_of(1, 2), "data_axis": ("data", "model")}, "name an axis twice"),
        ({"data_axis": "fsdp"}, "data_axis must be left out without a mesh"),
        ({"mesh": jax.devices()}, "must be a jax.sharding.Mesh"),
    ]:
        with pytest.raises(ValueError, match=message):
            qjax.load(zoo / "base-opt", **options)


@pytest.mark.slow
@needs_kernels
@pytest.mark.parametrize("format", ["q4_k_m", "w4a16", "fp8_block"])
@pytest.mark.parametrize(("shape", "devices"), [("llama-3-70b", 8), ("qwen2.5-7b", 4), ("llama-3.2-1b", 8)])
def test_a_device_holds_its_share_in_the_kernels_layouts(shape, devices, format):
    config = shape_of(shape, num_hidden_layers=1)
    one, several = (outline(config, format, tensor_parallel_size=n) for n in (1, devices))
    assert bytes_on_a_device(several.layers) <= 1.1 * bytes_on_a_device(one.layers) / devices
    assert bytes_on_a_device(several) <= 1.1 * bytes_on_a_device(one) / devices


@pytest.mark.lowering
@needs_kernels
@pytest.mark.parametrize(
    ("format", "batch", "kernel"),
    [("w4a16", 1, "vector_matmul"), pytest.param("fp8_block", 2, "byte_matmul", marks=pytest.mark.slow)],
)
def test_the_70b_step_lowers_for_eight_cuda_devices(format, batch, kernel):
    model = outline(shape_of("llama-3-70b", num_hidden_layers=2), format, ONLY_KERNELS, tensor_parallel_size=8)
    model.layers = type(model.layers)([model.layers[0]] * 80)
    text = for_cuda(traced_step(model, batch, pages=512, width=512))
    assert "mhlo.num_partitions = 8" in text
    assert kernel in text
    assert "paged_attention" in text and "merge_splits" in text
    # Layers that are alike call one function. The others are the embedding's sum and the logits' gather.
    sums = {each.partition("(")[0]: each.count("stablehlo.all_reduce") for each in text.split("func.func ")}
    in_layers = [count for name, count in sums.items() if "__call__" in name]
    assert set(in_layers) == {2}
    assert (sum(sums.values()) - sum(in_layers), text.count("stablehlo.all_gather")) == (1, 1)
