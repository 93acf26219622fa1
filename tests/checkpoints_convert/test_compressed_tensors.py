"""compressed-tensors, against files written here from known integers."""

import numpy as np
import pytest

from checkpoints_convert import CheckpointError, UnsupportedError
from pallas_kernels import Scheme

DOWN = "model.layers.0.mlp.down_proj"
UP = "model.layers.0.mlp.up_proj"
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
MXFP4 = INT4 | {"type": "float", "scale_dtype": "torch.uint8"}


def pack(values, bits):
    """Offset binary along the last axis, lowest bits first, by way of Python's integers."""
    size = 4 * -(-values.shape[1] * bits // 32)
    numbers = [sum((int(v) + 2 ** (bits - 1)) << (bits * i) for i, v in enumerate(row)) for row in values]
    return np.array([np.frombuffer(number.to_bytes(size, "little"), np.int32) for number in numbers])


def configure(draft, *groups, **top):
    draft.config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": "naive-quantized",
        "config_groups": {f"group_{i}": {"targets": ["Linear"], **group} for i, group in enumerate(groups)},
        **top,
    }


def store(draft, rng, path, arguments, *, packed=False, zeros=None, shuffled=False):
    """Replace a weight with random codes, and return the matrix that they stand for."""
    rows, columns = shape = draft.tensors.pop(f"{path}.weight").shape
    bits, half = arguments["num_bits"], 2 ** (arguments["num_bits"] - 1)
    block = {"tensor": shape, "channel": (1, columns), "group": (1, 32), "block": (48, 32)}[arguments["strategy"]]
    row_blocks, column_blocks = np.arange(rows) // block[0], np.arange(columns) // block[1]
    scale = rng.uniform(0.01, 1, (row_blocks[-1] + 1, column_blocks[-1] + 1)).astype("bfloat16")
    stored = {"weight_scale": scale.reshape(1) if scale.size == 1 else scale}
    if shuffled:
        column_blocks = stored["weight_g_idx"] = rng.permutation(column_blocks).astype(np.int32)
    if arguments["type"] == "float":
        codes = rng.uniform(-448, 448, shape).astype("float8_e4m3fn")
    else:
        codes = rng.integers(-half, half, shape, np.int8)
    stored |= {"weight_packed": pack(codes, bits), "weight_shape": np.array(shape)} if packed else {"weight": codes}
    zero_point = rng.integers(-half, half, scale.shape, np.int8) if zeros else np.zeros(scale.shape)
    if zeros:
        stored["weight_zero_point"] = pack(zero_point.T, bits).T if zeros == "packed" else zero_point
    draft.tensors |= {f"{path}.{name}": tensor for name, tensor in stored.items()}
    spread = np.ix_(row_blocks, column_blocks)
    return (codes.astype(np.float32) - zero_point[spread].astype(np.float32)) * scale[spread].astype(np.float32)


@pytest.mark.parametrize(
    ("path", "arguments", "layout"),
    [
        (DOWN, INT8, {}),
        (DOWN, INT8 | {"strategy": "tensor"}, {}),
        (DOWN, INT8 | {"type": "float"}, {}),
        (DOWN, INT8 | {"type": "float", "strategy": "block", "block_structure": [48, 32]}, {}),
        (DOWN, INT8 | {"type": "float", "strategy": "block", "block_structure": "48x32"}, {}),
        (DOWN, INT8, {"packed": True}),
        (DOWN, INT4, {}),
        (DOWN, INT4 | {"actorder": "static"}, {"packed": True}),
        (DOWN, INT4 | {"actorder": "group"}, {"packed": True, "shuffled": True}),
        (DOWN, INT4 | {"num_bits": 8, "actorder": True}, {"packed": True, "shuffled": True}),
        (DOWN, INT4 | {"symmetric": False, "actorder": "group"}, {"packed": True, "zeros": "packed", "shuffled": True}),
        (UP, INT4 | {"symmetric": False}, {"packed": True, "zeros": "packed"}),
        (UP, INT4 | {"symmetric": False}, {"packed": True, "zeros": "plain"}),
        (UP, INT4 | {"symmetric": False}, {"packed": True}),
        (UP, INT8 | {"symmetric": False}, {"packed": True, "zeros": "packed"}),
        (UP, INT8 | {"symmetric": False}, {"zeros": "plain"}),
    ],
)
def test_weights_are_exact(llama, rng, path, arguments, layout):
    configure(llama, {"weights": arguments})
    expected = store(llama, rng, path, arguments, **layout)
    weight = llama.read(f"{path}.weight")
    np.testing.assert_array_equal(weight.dequantize(), expected)
    assert (weight.scheme.bits, weight.scheme.strategy) == (arguments["num_bits"], arguments["strategy"])
    assert weight.scale[0].values.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("arguments", "stored", "scheme", "zero_point"),
    [
        ({}, {"input_scale": 0.5}, Scheme(8, "int", "tensor"), None),
        ({}, {"input_scale": 0.5, "input_zero_point": 0}, Scheme(8, "int", "tensor"), None),
        (
            {"symmetric": False},
            {"input_scale": 0.5, "input_zero_point": -7},
            Scheme(8, "int", "tensor", symmetric=False),
            -7,
        ),
        ({"symmetric": False}, {"input_scale": 0.5}, Scheme(8, "int", "tensor", symmetric=False), 0),
        ({"dynamic": True}, {}, Scheme(8, "int", "tensor", dynamic=True), None),
        ({"dynamic": True, "strategy": "token"}, {}, Scheme(8, "int", "token", dynamic=True), None),
        ({"dynamic": True, "type": "float", "group_size": 32}, {}, Scheme(8, "float", "group", 32, dynamic=True), None),
    ],
)
def test_inputs(llama, rng, arguments, stored, scheme, zero_point):
    configure(llama, {"weights": INT8, "input_activations": {"num_bits": 8, **arguments}})
    store(llama, rng, DOWN, INT8)
    for name, value in stored.items():
        llama.tensors[f"{DOWN}.{name}"] = np.array([value], np.float16 if name == "input_scale" else np.int8)
    [(path, inputs)] = llama.load().input_schemes.items()
    assert (path, inputs.scheme, inputs.scale, inputs.zero_point) == (
        DOWN,
        scheme,
        stored.get("input_scale"),
        zero_point,
    )


def test_overlapping_groups_are_ranked_and_then_settled_by_the_tensors(llama, rng):
    dynamic = {"dynamic": True, "strategy": "token"}
    configure(
        llama,
        {"weights": INT8},
        {"weights": INT4, "targets": ["re:.*up_proj", "Embedding"], "format": "pack-quantized"},
        {"weights": INT8, "input_activations": dynamic, "targets": [DOWN]},
        format="mixed-precision",
    )
    for group in llama.config["quantization_config"]["config_groups"].values():
        group.setdefault("format", "int-quantized")
    plan = {DOWN: INT8, UP: INT4, "model.layers.1.mlp.up_proj": INT8, "model.embed_tokens": INT4, "lm_head": INT8}
    expected = {path: store(llama, rng, path, scheme, packed=scheme is INT4) for path, scheme in plan.items()}
    checkpoint = llama.load()
    for path, matrix in expected.items():
        np.testing.assert_array_equal(checkpoint.tensors[f"{path}.weight"].read().dequantize(), matrix)
    assert list(checkpoint.input_schemes) == [DOWN]


def test_an_ignored_module_cannot_be_quantized(llama, rng):
    store(llama, rng, DOWN, INT8)
    configure(llama, {"weights": INT8}, ignore=["model.layers.0.mlp.down", "re:down_proj"])
    llama.config["compression_config"] = llama.config.pop("quantization_config")
    assert llama.load().tensors[f"{DOWN}.weight"].source == "int-quantized"
    configure(llama, {"weights": INT8}, ignore=["re:.*down"])
    llama.assert_refused(CheckpointError, "down_proj.weight is quantized, but the config ignores it")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("weight_g_idx", None, "no tensor .*weight_g_idx"),
        ("weight_g_idx", np.zeros(90, np.int32), "groups of 32"),
        ("weight_shape", np.array([64, 96]), r"weight_shape is \[64, 96\]"),
        ("weight_scale", np.ones((64, 2), np.float16), r"weight_scale has shape \[64, 2\]"),
        ("weight_scale", np.full((64, 3), np.inf, np.float16), "infinite scale"),
        ("weight_zero_point", np.ones((64, 3), np.int8), "symmetric"),
    ],
)
def test_inconsistent_tensors(llama, rng, name, tensor, message):
    configure(llama, {"weights": INT4 | {"actorder": "group"}})
    store(llama, rng, DOWN, INT4, packed=True, shuffled=True)
    llama.tensors = {key: t for key, t in (llama.tensors | {f"{DOWN}.{name}": tensor}).items() if t is not None}
    with pytest.raises(CheckpointError, match=message):
        llama.read(f"{DOWN}.weight")


@pytest.mark.parametrize(
    ("group", "top", "message"),
    [
        ({"weights": INT4 | {"symmetric": False}}, {"format": "marlin-24"}, "symmetric is False"),
        ({}, {"format": "mxfp6-pack-quantized"}, "mxfp6"),
        ({"weights": MXFP4}, {"format": "mxfp4-pack-quantized", "version": "0.13.0"}, "four times too small"),
        ({"weights": MXFP4 | {"group_size": 16}}, {"format": "mxfp4-pack-quantized"}, "group_size is 16"),
        ({"weights": MXFP4}, {"format": "mxfp8-quantized"}, "num_bits is 4"),
        ({"input_activations": MXFP4}, {}, "input_activations.dynamic"),
        ({"input_activations": MXFP4 | {"dynamic": True, "num_bits": 6}}, {}, "num_bits is 6"),
        ({"input_activations": MXFP4 | {"dynamic": True, "scale_dtype": None}}, {}, "num_bits is 4"),
        ({"format": "nvfp4-pack-quantized"}, {}, "type is 'int'"),
        ({}, {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ({}, {"transform_config": {"config_groups": {"R1": {}}}}, "rotations"),
        ({}, {"kv_cache_scheme": {"type": "int"}}, "kv_cache_scheme.type"),
        ({"weights": INT4 | {"num_bits": 9}}, {}, "num_bits is 9"),
        ({"weights": INT4 | {"type": "float"}}, {}, "num_bits is 4"),
        ({"input_activations": {"num_bits": 4}}, {}, "input_activations.num_bits"),
        ({"input_activations": {"strategy": "token"}}, {}, "input_activations.strategy"),
        ({"output_activations": {"num_bits": 8}}, {}, "output_activations"),
    ],
)
def test_other_schemes_are_refused(llama, group, top, message):
    configure(llama, {"weights": INT4, **group}, **top)
    llama.assert_refused(UnsupportedError, message)


@pytest.mark.parametrize(
    ("arguments", "layout"),
    [
        (INT8, {}),
        (INT8 | {"type": "float"}, {}),
        (INT4 | {"symmetric": False, "actorder": "group"}, {"zeros": "plain", "shuffled": True}),
    ],
)
def test_dense_weights_are_read_only_if_they_lie_on_their_grid(llama, rng, arguments, layout):
    configure(llama, {"weights": arguments}, format="dense")
    expected = store(llama, rng, DOWN, arguments, **layout)
    llama.tensors[f"{DOWN}.weight"] = expected.astype("bfloat16")
    np.testing.assert_array_equal(llama.read(f"{DOWN}.weight").dequantize(), expected)
    llama.tensors[f"{DOWN}.weight"][-1, -1] = 1e-6
    with pytest.raises(UnsupportedError, match="never rounded"):
        llama.read(f"{DOWN}.weight")


def test_nvfp4(llama, rng):
    fp4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    configure(llama, {"weights": fp4, "input_activations": fp4 | {"dynamic": "local"}}, format="nvfp4-pack-quantized")
    nibbles = rng.integers(0, 16, llama.tensors.pop(f"{UP}.weight").shape, np.uint8)
    scale = rng.uniform(0, 448, (90, 4)).astype("float8_e4m3fn")
    llama.tensors |= {
        f"{UP}.weight_packed": nibbles[:, ::2] + 16 * nibbles[:, 1::2],
        f"{UP}.weight_scale": scale,
        f"{UP}.weight_global_scale": np.array([3000], np.float32),
        f"{UP}.input_global_scale": np.array([70], np.float32),
    }
    expected = nibbles.view("float4_e2m1fn").astype(np.float32) * (scale.astype(np.float32) / 3000).repeat(16, axis=1)
    np.testing.assert_allclose(llama.read(f"{UP}.weight").dequantize(), expected, rtol=3e-7)
    inputs = llama.load().input_schemes[UP]
    assert (inputs.scheme, inputs.scale) == (Scheme(4, "float", "group", 16, dynamic=True), 70)
    llama.tensors[f"{UP}.weight_global_scale"][0] = 0
    with pytest.raises(CheckpointError, match="weight_global_scale holds 0"):
        llama.read(f"{UP}.weight")


@pytest.mark.parametrize(("bits", "format"), [(4, "mxfp4-pack-quantized"), (8, "mxfp8-quantized")])
def test_mx_formats(llama, rng, bits, format):
    """The last group of a row is partial."""
    arguments = MXFP4 | {"num_bits": bits}
    configure(llama, {"weights": arguments, "input_activations": arguments | {"dynamic": True}}, format=format)
    scheme, exponents = Scheme(bits, "float", "group", 32), rng.integers(2, 240, (64, 3), np.uint8)
    codes = rng.uniform(*scheme.code_range, llama.tensors.pop(f"{DOWN}.weight").shape).astype(scheme.dtype)
    nibbles = codes.view(np.uint8)
    stored = {"weight": codes} if bits == 8 else {"weight_packed": nibbles[:, ::2] + 16 * nibbles[:, 1::2]}
    llama.tensors |= {f"{DOWN}.{name}": tensor for name, tensor in (stored | {"weight_scale": exponents}).items()}
    weight, inputs = llama.read(f"{DOWN}.weight"), llama.load().input_schemes[DOWN]
    expected = np.ldexp(codes.astype(np.float32), exponents.astype(int).repeat(32, axis=1)[:, :90] - 127)
    np.testing.assert_array_equal(weight.dequantize(), expected)
    assert (weight.scheme, weight.scale[0].values.dtype) == (scheme, "bfloat16")
    assert (inputs.scheme, inputs.power_of_two) == (Scheme(bits, "float", "group", 32, dynamic=True), "mx")
    exponents[0, 0] = 255
    with pytest.raises(CheckpointError, match="weight_scale holds a NaN"):
        llama.read(f"{DOWN}.weight")
