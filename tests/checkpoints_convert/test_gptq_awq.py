"""GPTQ and AWQ, against files written here from known integers."""

import json

import numpy as np
import pytest

from checkpoints_convert import CheckpointError

DOWN = "model.layers.0.mlp.down_proj"
UP = "model.layers.0.mlp.up_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
AWQ_ORDERS = {4: (0, 2, 4, 6, 1, 3, 5, 7), 8: (0, 2, 1, 3)}


def pack(values, bits, order=None):
    """Along the last axis, as one stream of bits. Field `i` of a word holds its column `order[i]`."""
    values = np.pad(values, ((0, 0), (0, -values.shape[1] % (32 if bits == 3 else 32 // bits))))
    if order:
        values = values.reshape(len(values), -1, len(order))[..., order].reshape(len(values), -1)
    stream = ((values[..., None] >> np.arange(bits)) & 1).reshape(len(values), -1)
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32)


def store(draft, rng, path, config):
    """Replace a weight with random codes, and return the matrix that they stand for."""
    rows, columns = draft.tensors.pop(f"{path}.weight").shape
    bits = config["bits"]
    groups = np.arange(columns) // (columns if config["group_size"] == -1 else config["group_size"])
    groups = rng.permutation(groups) if config.get("desc_act") else groups
    codes, zeros = rng.integers(0, 2**bits, (columns, rows)), rng.integers(0, 2**bits, (groups.max() + 1, rows))
    zeros[0, :19] = 0, 2**bits - 1, 0, 1, 1, 2, *[0] * 13
    if config.get("sym"):
        zeros[:] = 2 ** (bits - 1)
    scales = rng.uniform(0.01, 1, zeros.shape).astype(np.float16)
    if config["quant_method"] == "awq":
        stored = {"qweight": pack(codes, bits, AWQ_ORDERS[bits]), "qzeros": pack(zeros, bits, AWQ_ORDERS[bits])}
    else:
        stored = {"qweight": pack(codes.T, bits).T, "qzeros": pack(zeros, bits), "g_idx": groups.astype(np.int32)}
        if config.get("checkpoint_format") != "gptq_v2":  # less one, by the word except at 3 bits, as GPTQModel does
            by_word = stored["qzeros"] - pack(np.ones((1, 32), int), bits)[0, 0]
            stored["qzeros"] = pack((zeros - 1) % 8, 3) if bits == 3 else by_word
    draft.tensors |= {f"{path}.{name}": tensor for name, tensor in (stored | {"scales": scales}).items()}
    return ((codes - zeros[groups]) * scales[groups].astype(np.float64)).T


def assert_reads_as(draft, expected):
    for path, matrix in expected.items():
        np.testing.assert_array_equal(draft.read(f"{path}.weight").dequantize(), matrix)


GPTQ_VARIANTS = [
    {},
    {"sym": True, "desc_act": True},
    {"desc_act": True, "checkpoint_format": "gptq_v2"},
    {"group_size": -1, "desc_act": True},
]


@pytest.mark.parametrize(
    "config",
    [GPTQ | variant | {"bits": bits} for variant in GPTQ_VARIANTS for bits in (2, 3, 4, 8)] + [AWQ, AWQ | {"bits": 8}],
)
def test_weights_are_exact(llama, rng, config):
    llama.config["quantization_config"] = config
    assert_reads_as(llama, {path: store(llama, rng, path, config) for path in (DOWN, UP)})
    weight = llama.read(f"{UP}.weight")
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


@pytest.mark.parametrize("config", [GPTQ, AWQ])
def test_settings_for_single_modules(llama, rng, config):
    llama.config["quantization_config"] = config | {"dynamic": {"-:.*gate_proj": {}, r"+:.*\.0\..*up": {"bits": 8}}}
    assert_reads_as(llama, {UP: store(llama, rng, UP, config | {"bits": 8}), DOWN: store(llama, rng, DOWN, config)})


@pytest.mark.parametrize(
    ("packing", "layout"),
    [
        ("auto_round:auto_gptq", GPTQ),
        ("auto_round", GPTQ | {"checkpoint_format": "gptq_v2"}),
        ("auto_round:gptqmodel", GPTQ | {"checkpoint_format": "gptq_v2"}),
        ("auto_round:auto_awq", AWQ),
    ],
)
def test_auto_round_takes_a_path_before_a_pattern(llama, rng, packing, layout):
    rules = {"0.mlp": {"group_size": 16}, ".*mlp.*": {"group_size": 8}, UP: {"group_size": -1, "bits": None}}
    rules["model.layers.1.mlp.up_proj"] = {"bits": 16, "data_type": "float"}
    changes = {"quant_method": "auto-round", "packing_format": packing, "extra_config": rules}
    llama.config["quantization_config"] = GPTQ | changes
    sizes = {UP: -1, DOWN: 16, "model.layers.1.mlp.down_proj": 8, "model.layers.1.self_attn.o_proj": 32}
    assert_reads_as(llama, {path: store(llama, rng, path, layout | {"group_size": n}) for path, n in sizes.items()})


def test_a_side_file_adds_to_the_config_but_may_not_contradict_it(llama, rng):
    second = GPTQ | {"checkpoint_format": "gptq_v2"}
    expected, side = {UP: store(llama, rng, UP, second)}, llama.folder / "quantize_config.json"
    side.write_text(json.dumps(second))
    llama.config["quantization_config"] = GPTQ
    assert_reads_as(llama, expected)
    llama.config["quantization_config"] = GPTQ | {"checkpoint_format": "gptq"}
    llama.assert_refused(CheckpointError, "checkpoint_format is 'gptq', but .*'gptq_v2' as in quantize_config.json")


def test_gptq_configs_that_would_shift_every_weight(llama, rng):
    store(llama, rng, DOWN, GPTQ | {"sym": True, "checkpoint_format": "gptq_v2"})
    llama.config["quantization_config"] = GPTQ | {"sym": True}
    with pytest.raises(CheckpointError, match="qzeros is off centre"):
        llama.read(f"{DOWN}.weight")
    del llama.tensors[f"{DOWN}.g_idx"]
    llama.config["quantization_config"] = GPTQ | {"desc_act": True}
    llama.assert_refused(CheckpointError, "no tensor .*g_idx")
