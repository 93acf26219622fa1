"""What `quantization=` means for each tensor. Only the last test reads weights."""

import json

import numpy as np
import pytest

import qjax
from checkpoints_convert import load_checkpoint, read_config
from pallas_kernels import Scheme, quantize
from qjax.cli.flags import Load
from qjax.weights import ModelOptions, build_model
from qjax.weights.export import unfused_tensors
from tests.families import tiny_models as tiny

TIED, UNTIED = (read_config(tiny.MISTRAL | {"tie_word_embeddings": tied}) for tied in (True, False))
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INT8, TOKENS = Scheme(8, "int", "channel"), Scheme(8, "int", "token", dynamic=True)


def roundings(quantization, config=UNTIED):
    return ModelOptions(quantization=quantization).roundings(config)


def names(quantization, config=UNTIED):
    return {key: each.name for key, each in roundings(quantization, config).items()}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("w4a16", (Scheme(4, "int", "group", 128), None, True)),
        ("w5a16-asym-g32", (Scheme(5, "int", "group", 32, symmetric=False), None, True)),
        ("w8a8-static-minmax", (INT8, Scheme(8, "int", "tensor"), False)),
        ("fp8_block-static", (Scheme(8, "float", "block", block_size=(128, 128)), Scheme(8, "float", "tensor"), True)),
        (INT8, (INT8, None, True)),
        ((INT8, TOKENS), (INT8, TOKENS, True)),
    ],
    ids=str,
)
def test_one_choice_covers_the_layers_but_not_the_ends(choice, expected):
    found = roundings(choice)
    assert {each[1:] for each in found.values()} == {expected}
    assert len(found) == 14 and all(key.endswith("_proj.weight") for key in found)


def test_the_last_pattern_to_match_decides():
    found = names({"*": "w4a16", "down_proj": "w6a16", "layers.0.*": None, "0.mlp.up_proj": "fp8", "lm_head": "w8a16"})
    second = {f"model.layers.1.self_attn.{role}_proj.weight": "w4a16" for role in "qkvo"}
    second |= {f"model.layers.1.mlp.{role}_proj.weight": "w4a16" for role in ("gate", "up")}
    others = {"model.layers.1.mlp.down_proj.weight": "w6a16", "model.layers.0.mlp.up_proj.weight": "fp8", HEAD: "w8a16"}
    assert found == second | others


def test_tied_embeddings_go_by_either_name():
    both = {"embed_tokens": "w8a16", "lm_head": "w8a16"}
    assert names(both) == {TABLE: "w8a16", HEAD: "w8a16"}
    assert names(both, TIED) == names({"lm_head": "w8a16"}, TIED) == {TABLE: "w8a16"}
    with pytest.raises(ValueError, match="one matrix"):
        roundings(both | {"lm_head": "w6a16"}, TIED)


def test_routers_and_other_delicate_layers_have_to_be_named():
    config = read_config(tiny.QWEN3_5_MOE)
    last_parts = {key.split(".")[-2] for key in roundings({"layers.*": "w4a16"}, config)}
    assert last_parts >= {"in_proj_qkv", "up_proj"} and not last_parts & {"gate", "shared_expert_gate", "in_proj_a"}
    assert names({"0.mlp.gate": "w8a16"}, config) == {"model.layers.0.mlp.gate.weight": "w8a16"}


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ("awq", "one of 'ptpc_fp8'"),
        ("w4a16-g0", "one of"),
        (4, "one of"),
        ("w4a16-g32-g64", "twice"),
        ("w4a16-static", "does not round its inputs"),
        ("fp8-asym", "must be symmetric"),
        (TOKENS, "stored scales"),
        ((INT8, INT8), "static one for the 'tensor'"),
        ({1: "w4a16"}, "layer patterns"),
        ({"*": {"bitz": 4}}, r"quantization\['\*'\].*bitz"),
        ({"proj": "w4a16"}, r"matches no layer. This model has model.embed_tokens, model.layers.\*.self_attn.q_proj"),
        ({"down_proj": "w8a16", "*": "w4a16"}, "'down_proj' has no effect"),
        ({"embed_tokens": "w8a8"}, "no inputs"),
    ],
    ids=str,
)
def test_mistakes_are_refused(quantization, message):
    with pytest.raises(ValueError, match=message):
        roundings(quantization)


def test_static_scales_are_refused_without_calibration_before_any_file_is_opened():
    with pytest.raises(ValueError, match="need calibration="):
        qjax.load("no/such/folder", quantization={"up_proj": "fp8-static"})


def test_the_command_line_says_the_same():
    pair = [{"bits": 8}, {"strategy": "token", "dynamic": True}]
    given = Load(
        quantization=json.dumps({"*": "w4a16", "q_proj": None, "o_proj": pair, "lm_head": {"bits": 8}})
    ).given()
    expected = {"*": "w4a16", "q_proj": None, "o_proj": (INT8, TOKENS), "lm_head": INT8}
    assert roundings(given["quantization"]) == roundings(expected)
    with pytest.raises(ValueError, match="must be JSON"):
        Load(quantization="{'*': 'w4a16'}").given()


@pytest.mark.slow
def test_each_tensor_is_loaded_by_its_own_scheme(tmp_path):
    checkpoint = load_checkpoint(tiny.write_case(tmp_path, tiny.Case(tiny.MISTRAL | tiny.ONE_LAYER)))
    schemes = {TABLE: INT8, "model.layers.0.self_attn.k_proj.weight": Scheme(5, "int", "group", 32)}
    model = build_model(checkpoint, ModelOptions(quantization={"embed_tokens": INT8, "k_proj": "w5a16-g32"}))
    for name, tensor in unfused_tensors(model).items():
        got, stored = tensor.read(), checkpoint.tensors[name].read()
        if name in schemes:
            got, stored = got.dequantize(), quantize(stored, schemes[name]).dequantize()
        np.testing.assert_array_equal(got, stored)
