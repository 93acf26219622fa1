"""GPTQ and AWQ, against files written here from known integers."""

import json

import numpy as np
import pytest

from checkpoints_convert import CheckpointError, UnsupportedError

DOWN = "model.layers.0.mlp.down_proj"
UP = "model.layers.0.mlp.up_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
AWQ_ORDERS = {4: (0, 2, 4, 6, 1, 3, 5, 7), 8: (0, 2, 1, 3)}


def pack(values, bits, order=None):
    """Along the last axis. Field `i` of a word holds its column `order[i]`."""
    per_word = 32 // bits
    values = np.pad(values, ((0, 0), (0, -values.shape[1] % per_word))).astype(np.int64)
    words = sum(values[:, column::per_word] << (bits * i) for i, column in enumerate(order or range(per_word)))
    return words.astype(np.uint32).view(np.int32)


def store(draft, rng, path, config):
    """Replace a weight with random codes, and return the matrix that they stand for."""
    rows, columns = draft.tensors.pop(f"{path}.weight").shape
    bits, is_awq = config["bits"], config["quant_method"] == "awq"
    groups = np.arange(columns) // (columns if config["group_size"] == -1 else config["group_size"])
    groups = rng.permutation(groups) if config.get("desc_act") else groups
    one = int(not is_awq and config.get("checkpoint_format") != "gptq_v2")
    codes, zeros = rng.integers(0, 2**bits, (columns, rows)), rng.integers(0, 2**bits, (groups.max() + 1, rows))
    zeros[0, :2] = 0, 2**bits - 1
    if config.get("sym"):
        zeros[:] = 2 ** (bits - 1) - one
    scales = rng.uniform(0.01, 1, zeros.shape).astype(np.float16)
    if is_awq:
        stored = {"qweight": pack(codes, bits, AWQ_ORDERS[bits]), "qzeros": pack(zeros, bits, AWQ_ORDERS[bits])}
    else:
        stored = {"qweight": pack(codes.T, bits).T, "qzeros": pack(zeros, bits), "g_idx": groups.astype(np.int32)}
    draft.tensors |= {f"{path}.{name}": tensor for name, tensor in (stored | {"scales": scales}).items()}
    return ((codes - zeros[groups] - one) * scales[groups].astype(np.float64)).T


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "config",
    [
        GPTQ,
        GPTQ | {"sym": True, "desc_act": True},
        GPTQ | {"desc_act": True, "checkpoint_format": "gptq_v2"},
        GPTQ | {"group_size": -1, "desc_act": True},
        AWQ,
    ],
)
def test_weights_are_exact(llama, rng, config, bits):
    config = llama.config["quantization_config"] = config | {"bits": bits}
    expected = {path: store(llama, rng, path, config) for path in (DOWN, UP)}
    for path, matrix in expected.items():
        weight = llama.read(f"{path}.weight")
        np.testing.assert_array_equal(weight.dequantize(), matrix)
        assert (weight.zero_point is None) == config.get("sym", False)
        assert weight.scale[0].values.dtype == "float16"


@pytest.mark.parametrize(
    ("config", "file", "contents"),
    [
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 32, "damp_percent": 0.1}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "zero_point": True}),
    ],
)
def test_a_side_file_and_a_name_of_its_own(llama, rng, config, file, contents):
    expected = store(llama, rng, UP, config)
    (llama.folder / file).write_text(json.dumps(contents))
    llama.file_name = "model-4bit-32g.safetensors"
    np.testing.assert_array_equal(llama.read(f"{UP}.weight").dequantize(), expected)


def test_gptq_settings_for_single_modules(llama, rng):
    llama.config["quantization_config"] = GPTQ | {"dynamic": {"-:.*gate_proj": {}, r"+:.*\.0\..*up": {"bits": 8}}}
    expected = {UP: store(llama, rng, UP, GPTQ | {"bits": 8}), DOWN: store(llama, rng, DOWN, GPTQ)}
    for path, matrix in expected.items():
        np.testing.assert_array_equal(llama.read(f"{path}.weight").dequantize(), matrix)


def test_gptq_configs_that_would_shift_every_weight(llama, rng):
    store(llama, rng, DOWN, GPTQ | {"sym": True, "checkpoint_format": "gptq_v2"})
    llama.config["quantization_config"] = GPTQ | {"sym": True}
    with pytest.raises(CheckpointError, match="qzeros is off centre"):
        llama.read(f"{DOWN}.weight")
    del llama.tensors[f"{DOWN}.g_idx"]
    llama.config["quantization_config"] = GPTQ | {"desc_act": True}
    llama.assert_refused(CheckpointError, "no tensor .*g_idx")


@pytest.mark.parametrize(
    ("config", "key", "value"),
    [
        (GPTQ, "bits", 3),
        (GPTQ, "checkpoint_format", "marlin"),
        (GPTQ, "is_marlin_format", True),
        (AWQ, "version", "gemv"),
        (AWQ, "backend", "llm-awq"),
    ],
)
def test_other_layouts_are_refused(llama, config, key, value):
    llama.config["quantization_config"] = config | {key: value}
    llama.assert_refused(UnsupportedError, f"{key} is {value!r}")
