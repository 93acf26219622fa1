"""`update_weights` gives the model that loading those floats would, and `inputs_embeds` stand in for tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from flax.traverse_util import flatten_dict
from jax.sharding import NamedSharding, PartitionSpec

import qjax
from checkpoints_convert import Checkpoint, load_checkpoint
from pallas_kernels import QuantizedArray
from qjax.loading import from_checkpoint
from qjax.weights.adapters import adapters_of
from qjax.weights.export import input_schemes, kv_scales, unfused_tensors
from tests.families import tiny_models
from tests.qjax.engine.conftest import compiles  # noqa: F401
from tests.qjax.lora.test_lora import KEY
from tests.qjax.lora.test_many_adapters import forward, tiny
from tests.qjax.model.models import build, needs_devices
from tests.qjax.test_saving import assert_same_bits

UP, NORM = "model.layers.0.mlp.up_proj.weight", "model.norm.weight"
IDS = np.array([[5, 17, 20, 31], [1, 44, 0, 0]])


def opened(folder, **options):
    return from_checkpoint(load_checkpoint(folder), None, dtype="float32", max_model_len=64, max_num_seqs=1, **options)


def two_folders(tmp_path, case):
    """A family's float checkpoint, a second one with other values, and the arrays in the second's file."""
    first = tiny_models.write_case(tmp_path / "first", case)
    arrays = {name: -array for name, array in safetensors.numpy.load_file(first / "model.safetensors").items()}
    second = tiny_models.write_case(tmp_path / "second", case)
    safetensors.numpy.save_file(arrays, second / "model.safetensors")
    return first, second, arrays


def floats_of(model):
    params = Checkpoint(model.config, unfused_tensors(model)).params
    return {
        ".".join(path): np.asarray(w.dequantize() if isinstance(w, QuantizedArray) else w)
        for path, w in flatten_dict(params).items()
    }


@pytest.mark.parametrize(
    ("case", "quantization"),
    [
        pytest.param("phi3", "w4a16-g64", marks=pytest.mark.slow),
        *(
            pytest.param(*each, marks=pytest.mark.exhaustive)
            for each in [
                ("gemma3-multimodal-w4a16", {"*": "w4a16-asym-minmax", "lm_head": "w8a16"}),
                ("qwen3-moe-stacked", "fp8_block"),
                ("qwen2-moe", "w8a8"),
                ("qwen3_5", "fp8"),
                ("gemma4-odd", None),
                ("gpt-oss", "w8a16"),
                ("deepseek", "ptpc_fp8"),
            ]
        ),
    ],
    ids=str,
)
def test_it_gives_the_model_that_loading_those_floats_does(tmp_path, case, quantization):
    first, second, arrays = two_folders(tmp_path, tiny_models.CASES[case]._replace(format="float"))
    llm = opened(first, quantization=quantization)
    llm.update_weights(jax.tree.map(jnp.asarray, arrays))
    assert_same_bits(llm.model, opened(second, quantization=quantization).model)


@needs_devices
@pytest.mark.exhaustive
def test_from_a_trainers_cuts_onto_a_mesh_with_no_compile_after_the_first(tmp_path, compiles):  # noqa: F811
    first, second, arrays = two_folders(tmp_path, tiny_models.CASES["phi3"])
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"))
    options = {"mesh": mesh, "tensor_axis": "tp", "quantization": "fp8", "kv_cache_dtype": "fp8"}
    llm, cut = opened(first, **options), NamedSharding(mesh, PartitionSpec("fsdp"))
    with jax.set_mesh(mesh):
        llm.update_weights(jax.device_put({name: -array for name, array in arrays.items()}, cut))
        before = llm.score(IDS[0])
        compiles.clear()
        llm.update_weights(jax.device_put(arrays, cut))
        assert llm.score(IDS[0]).perplexity != before.perplexity and compiles == []
    assert_same_bits(llm.model, opened(second, **options).model)


def test_some_weights_change_and_the_rest_stay_with_no_compile_after_the_first(compiles):  # noqa: F811
    llm = tiny(quantization={"mlp.*": "w8a16-minmax"})
    llm.model = old = qjax.lora.add(llm.model, 1, targets="up_proj", key=KEY)
    rng = np.random.default_rng(0)
    for _ in range(2):
        compiles.clear()
        up, norm = rng.normal(size=(128, 64)).astype(np.float32), jax.device_put(rng.normal(size=64).astype("bfloat16"))
        llm.update_weights({"model": {"layers": [{"mlp.up_proj": {"weight": up}}], "norm.weight": norm}})
        kept = np.array(norm)
        norm.delete()  # as donating it would
    assert compiles == [] and jax.tree.structure(llm.model) == jax.tree.structure(old)
    before, after = ({name: each.read() for name, each in unfused_tensors(m).items()} for m in (old, llm.model))
    assert abs(after.pop(UP).dequantize() - up).max() < abs(up).max() / 250
    assert_same_bits(after.pop(NORM), kept)
    assert_same_bits(after, {name: before[name] for name in after})
    assert_same_bits(adapters_of(llm.model), adapters_of(old))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("zoo/ct-marlin24-channel", 0.2),
        ("zoo/ct-kv-scales-matter", 0.04),
        ("zoo/fp8-static-k-v-scale", 0.04),
        ("producers/gptq-act-order", 0.2),
        ("producers/autoawq", 0.2),
        ("producers/mx-mixed", 1e-6),
        ("producers/modelopt-mixed", 1e-6),
    ],
)
def test_a_published_format_keeps_its_scheme_and_its_stored_scales(zoo, source, error):
    """Float codes that are rounded again by their producer's rule come back as they were."""
    llm = opened(zoo.parent / source)
    old, floats = llm.model, floats_of(llm.model)
    llm.update_weights({name: -array for name, array in floats.items()})
    for name, array in floats_of(llm.model).items():
        found, expected = array.astype(np.float32), -floats[name].astype(np.float32)
        # ModelOpt gives gate and up one outer scale. With its own, each inner one rounds to e4m3 anew.
        shares_scale = "modelopt" in source and name.endswith(("gate_proj.weight", "up_proj.weight"))
        assert np.linalg.norm(found - expected) <= (2**-4 if shares_scale else error) * np.linalg.norm(expected), name
    assert [(each.scheme, each.dtypes) for each in llm.model.origins] == [(o.scheme, o.dtypes) for o in old.origins]
    assert_same_bits(*((input_schemes(model), vars(kv_scales(model))) for model in (llm.model, old)))


def test_a_tree_that_is_refused_changes_nothing(zoo):
    llm, up = tiny(), np.ones((128, 64), np.float32)
    old = llm.model
    for tree, message in [
        ({UP: up.T}, r"has shape \[64, 128\]"),
        ({UP: up.astype(np.int32)}, "is int32"),
        ({UP: up, "model.layers.1.mlp.up_proj.weight": up}, "layers.1.mlp.up_proj.weight, for which this model has no"),
        ({UP.replace("weight", "bias"): up[:, 0]}, "up_proj.bias, for which this model has no"),
        ({UP: up, NORM: np.full(64, np.nan, np.float32)}, "model.norm.weight has NaN"),
        ({UP: up, "model": {UP.removeprefix("model."): up}}, "twice"),
        ({UP: "weights.bin"}, "must be a JAX or NumPy array"),
        ({}, "a dict of arrays"),
        (up, "a dict of arrays"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.update_weights(tree)
    assert llm.model is old


@pytest.mark.slow
def test_a_tied_head_flaxs_state_and_gguf(zoo):
    llm, table = opened(zoo / "base-opt"), np.ones((512, 128), np.float32)
    name = llm.model.config.weight_name(llm.model.config.head)
    with pytest.raises(ValueError, match="are one matrix, but the tree's differ"):
        llm.update_weights({name: table, "lm_head.weight": -table})
    for value, tree in enumerate(
        [{name: table, "lm_head.weight": table}, {"lm_head": {"weight": nnx.Param(2 * table)}}]
    ):
        llm.update_weights(tree)
        assert (llm.model.embed(IDS) == value + 1).all()
    with pytest.raises(ValueError, match="GGUF"):
        opened(zoo / "gguf-llama3-q8_0/model.gguf").update_weights({name: table})


@pytest.mark.parametrize(
    ("source", "devices"),
    [
        pytest.param("zoo/base-opt", 1, marks=pytest.mark.slow),
        pytest.param("../families/data/gemma.gguf", 2, marks=[pytest.mark.exhaustive, needs_devices]),
    ],
)
def test_embeddings_stand_in_for_tokens_and_have_gradients(zoo, source, devices):
    model = build(zoo.parent / source, tensor_parallel_size=devices)
    embeds = model.embed(IDS)
    np.testing.assert_allclose(forward(model, inputs_embeds=embeds), forward(model, IDS), atol=1e-5)

    @jax.jit
    @jax.grad
    def gradient(embeds, model):
        return qjax.token_logprobs(model, IDS, np.array([4, 2]), inputs_embeds=embeds, remat=False).sum()

    assert np.asarray(gradient(embeds, model)).any(axis=-1).tolist() == [[1, 1, 1, 0], [1, 0, 0, 0]]


def test_wrong_embeddings_are_refused():
    model = tiny().model
    for arguments, message in [
        ({}, "Give token_ids or inputs_embeds"),
        ({"inputs_embeds": np.ones((2, 64))}, r"shape \[batch, tokens, 64\]"),
        ({"inputs_embeds": np.ones((2, 4, 64), int)}, "must be floats"),
        ({"inputs_embeds": np.ones((2, 3, 64)), "token_ids": IDS}, r"shape \[2, 4, 64\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(**arguments)
