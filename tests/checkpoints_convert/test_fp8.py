"""`quant_method: "fp8"` and its relatives, against plain numpy."""

import numpy as np
import pytest

from checkpoints_convert import CheckpointError, UnsupportedError
from pallas_kernels import Scheme

DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture
def fp8(llama):
    """One layer is quantized and no skip list mentions the rest, as happens in published files."""
    llama.config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    llama.tensors[f"{DOWN}.weight"] = llama.tensors[f"{DOWN}.weight"].astype("float8_e4m3fn")
    llama.tensors[f"{DOWN}.weight_scale"] = np.array(0.3, np.float32)
    return llama


def test_per_tensor_weights_with_dynamic_inputs(fp8):
    checkpoint = fp8.load()
    weight = checkpoint.tensors[f"{DOWN}.weight"].read()
    assert weight.scheme == Scheme(8, "float", "tensor")
    np.testing.assert_array_equal(
        weight.dequantize(), fp8.tensors[f"{DOWN}.weight"].astype(np.float32) * np.float32(0.3)
    )
    assert {path: inputs.scheme for path, inputs in checkpoint.input_schemes.items()} == {
        DOWN: Scheme(8, "float", "tensor", dynamic=True)
    }


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_blocks_with_partial_edges(fp8, rng, dtype):
    fp8.config["quantization_config"]["weight_block_size"] = [48, 32]
    del fp8.tensors[f"{DOWN}.weight_scale"]
    scale = fp8.tensors[f"{DOWN}.weight_scale_inv"] = rng.uniform(0.1, 1, (2, 3)).astype(dtype)
    checkpoint = fp8.load()
    weight = checkpoint.tensors[f"{DOWN}.weight"].read()
    spread = np.kron(scale.astype(np.float32), np.ones((48, 32), np.float32))[:64, :90]
    np.testing.assert_array_equal(weight.dequantize(), fp8.tensors[f"{DOWN}.weight"].astype(np.float32) * spread)
    assert weight.scale[0].values.dtype == dtype
    assert checkpoint.input_schemes[DOWN].scheme == Scheme(8, "float", "group", group_size=32, dynamic=True)


@pytest.mark.parametrize("spelling", ["input_scale", "activation_scale"])
def test_static_inputs(fp8, spelling):
    fp8.config["quantization_config"]["activation_scheme"] = "static"
    fp8.assert_refused(CheckpointError, f"no tensor {DOWN}.input_scale")
    fp8.tensors[f"{DOWN}.{spelling}"] = np.array([0.25], "bfloat16")
    inputs = fp8.load().input_schemes[DOWN]
    assert inputs.scheme == Scheme(8, "float", "tensor")
    np.testing.assert_array_equal(inputs.scale, np.array(0.25, np.float32), strict=True)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_ministrals_static_release(fp8, dtype):
    """Its scales have no dimensions, and its skip list spells modules unlike their tensors."""
    skipped = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    fp8.config["quantization_config"] |= {"activation_scheme": "static", "weight_block_size": None}
    fp8.config["quantization_config"] |= {"dequantize": False, "modules_to_not_convert": skipped}
    del fp8.tensors[f"{DOWN}.weight_scale"]
    fp8.tensors[f"{DOWN}.weight_scale_inv"], fp8.tensors[f"{DOWN}.activation_scale"] = np.array([0.375, 0.25], dtype)
    weight, inputs = fp8.read(f"{DOWN}.weight"), fp8.load().input_schemes[DOWN]
    np.testing.assert_array_equal(weight.dequantize(), fp8.tensors[f"{DOWN}.weight"].astype(np.float32) * 0.375)
    assert (weight.scheme, inputs.scheme, inputs.scale) == (*[Scheme(8, "float", "tensor")] * 2, 0.25)


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_an_input_scale_must_be_finite_and_positive(fp8, scale):
    fp8.config["quantization_config"]["activation_scheme"] = "static"
    fp8.tensors[f"{DOWN}.input_scale"] = np.array(scale, np.float32)
    fp8.assert_refused(CheckpointError, "input_scale holds .* finite and positive")


def test_a_weight_scale_must_be_there_and_finite(fp8):
    fp8.tensors[f"{DOWN}.weight_scale"] = np.array(np.nan, np.float32)
    with pytest.raises(CheckpointError, match="weight_scale holds a NaN"):
        fp8.read(f"{DOWN}.weight")
    del fp8.tensors[f"{DOWN}.weight_scale"]
    fp8.assert_refused(CheckpointError, f"no tensor {DOWN}.weight_scale")


def test_other_floats_are_refused(fp8):
    fp8.tensors[f"{DOWN}.weight"] = fp8.tensors[f"{DOWN}.weight"].view("float8_e5m2")
    fp8.assert_refused(UnsupportedError, "float8_e5m2")


def test_fnuz_keeps_all_its_numbers(fp8):
    codes = np.resize(np.delete(np.arange(256, dtype=np.uint8), 0x80), (64, 90)).view("float8_e4m3fnuz")
    fp8.tensors[f"{DOWN}.weight"] = codes
    np.testing.assert_array_equal(fp8.read(f"{DOWN}.weight").dequantize(), codes.astype(np.float32) * np.float32(0.3))


def test_power_of_two_scales(fp8):
    fp8.config["quantization_config"] |= {"weight_block_size": [64, 45], "scale_fmt": "ue8m0"}
    fp8.tensors[f"{DOWN}.weight_scale"] = np.array([[120, 129]], np.uint8).view("float8_e8m0fnu")
    expected = fp8.tensors[f"{DOWN}.weight"].astype(np.float32) * np.repeat([2**-7, 4], 45)
    np.testing.assert_array_equal(fp8.read(f"{DOWN}.weight").dequantize(), expected)
    assert fp8.load().input_schemes[DOWN].power_of_two


def test_scales_that_divide_with_inputs_left_alone(fp8):
    fp8.config["quantization_config"] = {"quant_method": "fp8", "weight_scale_semantics": "inverse"}
    del fp8.tensors[f"{DOWN}.weight_scale"]
    divisors = fp8.tensors[f"{DOWN}.weight_scale_inv"] = np.arange(1, 65, dtype=np.float32)
    expected = fp8.tensors[f"{DOWN}.weight"].astype(np.float32) / divisors[:, None]
    np.testing.assert_allclose(fp8.read(f"{DOWN}.weight").dequantize(), expected, rtol=2e-7)
    assert not fp8.load().input_schemes
    for divisors[3] in (0, np.inf):
        with pytest.raises(CheckpointError, match="weight_scale_inv holds a NaN or infinite scale"):
            fp8.read(f"{DOWN}.weight")


def test_fbgemm(fp8, rng):
    fp8.config["quantization_config"] = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 900}
    scale = fp8.tensors[f"{DOWN}.weight_scale"] = rng.uniform(0.1, 1, (64, 1)).astype(np.float32)
    expected = fp8.tensors[f"{DOWN}.weight"].astype(np.float32) * scale
    np.testing.assert_array_equal(fp8.read(f"{DOWN}.weight").dequantize(), expected)
    inputs = fp8.load().input_schemes[DOWN]
    assert (inputs.scheme, inputs.max_magnitude) == (Scheme(8, "float", "token", dynamic=True), 900)


def test_a_skip_list_entry_that_is_only_a_prefix(fp8):
    fp8.config["quantization_config"]["modules_to_not_convert"] = ["model.layers.0.mlp.down", "mlp.down"]
    assert fp8.load().tensors[f"{DOWN}.weight"].source == "fp8"
