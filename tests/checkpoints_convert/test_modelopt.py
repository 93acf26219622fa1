"""ModelOpt's files, changed as its other releases and its published checkpoints differ from them."""

import json
from pathlib import Path

import numpy as np
import pytest

from checkpoints_convert import CheckpointError, load_checkpoint
from checkpoints_convert.files.repository import open_folder
from checkpoints_convert.files.shards import read_tensors
from pallas_kernels import Scheme
from tests.checkpoints_convert.conftest import SafetensorsDraft

PRODUCERS = Path(__file__).parent.parent / "data" / "producers"
LAYER = "model.layers.0"
OUT, EXPERTS = f"{LAYER}.self_attn.o_proj", f"{LAYER}.mlp.experts"


def draft_of(name, folder):
    """With no hf_quant_config.json."""
    tensors = {tensor.name: tensor.array().copy() for tensor in read_tensors(open_folder(PRODUCERS / name))}
    return SafetensorsDraft(folder, json.loads((PRODUCERS / name / "config.json").read_text()), tensors)


@pytest.fixture
def nvfp4(tmp_path):
    return draft_of("modelopt-nvfp4", tmp_path)


@pytest.fixture
def mixed(tmp_path):
    return draft_of("modelopt-mixed", tmp_path)


def contents(checkpoint):
    weights = {name: (each.nbytes, getattr(each.outline(), "scheme", 0)) for name, each in checkpoint.tensors.items()}
    return weights, repr(checkpoint.input_schemes), checkpoint.kv_scales.k.tolist(), checkpoint.kv_scales.v.tolist()


@pytest.mark.parametrize("name", ["modelopt-nvfp4", "modelopt-mixed"])
@pytest.mark.parametrize("kept", [None, (), ("quant_method", "quant_algo")], ids=["config", "side file", "both"])
def test_either_file_is_enough(name, kept, tmp_path):
    draft = draft_of(name, tmp_path)
    if kept is not None:
        draft.config["quantization_config"] = {key: draft.config["quantization_config"][key] for key in kept}
        (tmp_path / "hf_quant_config.json").write_text((PRODUCERS / name / "hf_quant_config.json").read_text())
    assert contents(draft.load()) == contents(load_checkpoint(PRODUCERS / name))


def test_nvfp4_is_exact(nvfp4):
    pairs, scale, outer = (nvfp4.tensors[f"{OUT}.weight{end}"] for end in ("", "_scale", "_scale_2"))
    values = np.stack([pairs & 15, pairs >> 4], -1).reshape(128, 128).view("float4_e2m1fn").astype(np.float32)
    weight = nvfp4.read(f"{OUT}.weight")
    np.testing.assert_array_equal(weight.dequantize(), values * (outer * scale.astype(np.float32)).repeat(16, axis=1))
    assert weight.nbytes == pairs.nbytes + scale.nbytes + 4


def test_each_expert_keeps_its_input_scale(nvfp4):
    for expert in range(4):
        nvfp4.tensors[f"{EXPERTS}.{expert}.down_proj.input_scale"] = np.float32(2.0**-expert)
    (inputs,) = (own for path, own in nvfp4.load().input_schemes.items() if EXPERTS in path and "down" in path)
    assert (inputs.scheme, inputs.scale.tolist()) == (Scheme(4, "float", "group", 16, dynamic=True), [1, 2, 4, 8])


@pytest.mark.parametrize(("name", "value"), [("input_scale", 0), ("weight_scale_2", np.nan)])
def test_a_damaged_scale_is_named(nvfp4, name, value):
    nvfp4.tensors[f"{OUT}.{name}"] = np.float32(value)
    with pytest.raises(CheckpointError, match=f"{name} holds"):
        nvfp4.read(f"{OUT}.weight")


def test_the_cache_has_its_stored_scales_or_else_ones(nvfp4):
    names = [f"{LAYER}.self_attn.{part}_proj.{part}_scale" for part in "kv"]
    scales = nvfp4.load().kv_scales
    assert [scales.k, scales.v] == [nvfp4.tensors[name] for name in names]
    del nvfp4.tensors[names[0]]
    nvfp4.assert_refused(CheckpointError, "k_scale")
    del nvfp4.tensors[names[1]]
    scales = nvfp4.load().kv_scales
    assert scales.k.tolist() == scales.v.tolist() == [[1]]
    del nvfp4.config["quantization_config"]["kv_cache_scheme"]
    assert nvfp4.load().kv_scales is None


def test_each_layer_rounds_its_inputs_by_its_own_algorithm(mixed):
    schemes = {path.removeprefix(LAYER): own for path, own in mixed.load().input_schemes.items()}
    assert {path: (own.scheme.strategy, own.power_of_two) for path, own in schemes.items()} == {
        **{f".self_attn.{part}_proj": ("tensor", False) for part in "qkv"},
        ".self_attn.o_proj": ("token", False),
        **{f".mlp.shared_expert.{part}_proj": ("group", True) for part in ("gate", "up")},
    }


def test_the_list_of_layers_is_followed_where_groups_and_tensors_suggest_more(mixed):
    """As in NVIDIA's Qwen3.6-35B-A3B, whose groups round the inputs of weight-only layers."""
    expected, settings = contents(mixed.load()), mixed.config["quantization_config"]
    for group in settings["config_groups"].values():
        group.setdefault("input_activations", {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16})
    entry = settings["quantized_layers"].pop(EXPERTS) | {"quant_algo": "w4a16_nvfp4"}
    for path in (f"{EXPERTS}.{expert}.{part}_proj" for expert in range(4) for part in ("gate", "up", "down")):
        settings["quantized_layers"][path], mixed.tensors[f"{path}.input_scale"] = entry, np.float32(0.5)
    assert contents(mixed.load()) == expected


def test_a_quantized_layer_must_be_listed(mixed):
    del mixed.config["quantization_config"]["quantized_layers"][OUT]
    mixed.assert_refused(CheckpointError, "o_proj.weight is quantized, but not in quantized_layers")
