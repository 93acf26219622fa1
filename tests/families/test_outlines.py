"""Programs compile from a model's outline while its weights are read, so the two must be the same pytree."""

import json
import pickle
import shutil
from pathlib import Path

import jax
import pytest
from safetensors.numpy import load_file, save_file

from checkpoints_convert import GenerationDefaults, load_checkpoint
from pallas_kernels import Target
from qjax.engine.capacity import Capacity
from qjax.engine.programs import Programs
from qjax.weights import ModelOptions, build_model, outline_model, saving
from tests.families.test_family_parity import NAMES, source

DATA = Path(__file__).parents[1] / "data"
HOPPER = {"backend": Target.H100, "dtype": "bfloat16"}
FILES = sorted(
    {
        f"{folder}/{case['path']}"
        for folder in ("zoo", "producers")
        for case in json.loads((DATA / folder / "index.json").read_text())
    }
)
QUICK = [
    ("zoo/gguf-qwen2-q4_k_m/model.gguf", HOPPER),
    ("saved-v1/model", {}),
    ("gemma2", {}),
    ("mixtral-fp8-static", {"tensor_parallel_size": 2}),
]
OTHERS = [
    *((name, {}) for name in (*FILES, *NAMES, "saved-v2/qwen2-moe")),
    ("zoo/base-opt", {"quantization": "w4a16", "kv_cache_dtype": "fp8"}),
    ("zoo/fp8-block", HOPPER),
    ("qwen3-moe-stacked", {"quantization": "w8a16", **HOPPER}),
    ("producers/gptq-act-order", {"tensor_parallel_size": 2}),
]


def types(model):
    return [(leaf.shape, leaf.dtype, leaf.sharding.shard_shape(leaf.shape)) for leaf in jax.tree.leaves(model)]


def first_program(model):
    programs = Programs(model, Capacity(model.pools, (8,) * len(model.pools), 128, 2))
    return programs._recipe(programs.names[0])


@pytest.mark.parametrize(
    ("name", "options"),
    [*QUICK, *(pytest.param(*each, marks=pytest.mark.slow) for each in OTHERS if each not in QUICK)],
)
def test_an_outline_is_the_models_pytree(tmp_path, name, options):
    options = ModelOptions(**options)
    if options.model_devices > len(jax.devices()):
        pytest.skip("needs two devices")
    assert_outlined(load_checkpoint(DATA / name if "/" in name else source(name, tmp_path)), options)


def test_projections_whose_column_orders_differ_stay_apart_in_an_outline(tmp_path):
    folder = shutil.copytree(DATA / "producers/gptq-act-order", tmp_path / "gptq")
    tensors, name = load_file(folder / "model.safetensors"), "model.layers.0.self_attn.k_proj.g_idx"
    save_file(tensors | {name: tensors[name][::-1].copy()}, folder / "model.safetensors")
    model = assert_outlined(load_checkpoint(folder), ModelOptions())
    assert [len(part.parts) for part in (model.layers[0].mixer.expand, model.layers[0].mlp.expand)] == [3, 1]
    saving.save(tmp_path / "saved", model, None, GenerationDefaults())
    assert_outlined(load_checkpoint(tmp_path / "saved"), ModelOptions())


def test_an_outline_leaks_no_tracer(zoo):
    with jax.checking_leaks():
        outline = outline_model(load_checkpoint(zoo / "base-opt"), ModelOptions())
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(outline))


def assert_outlined(checkpoint, options):
    outline, model = outline_model(checkpoint, options), build_model(checkpoint, options)
    assert jax.tree.structure(outline) == jax.tree.structure(model)
    assert types(outline) == types(model)
    early, real = first_program(outline), first_program(model)
    assert (early, hash(early)) == (real, hash(real))
    assert early.key() == real.key() is not None
    assert pickle.loads(pickle.dumps((model.config, model.origins))) == (model.config, model.origins)
    return model
