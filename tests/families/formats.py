"""Writers of safetensors formats. Each gives a matrix's tensors, and the float32 values that they stand for."""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

E4M3 = ml_dtypes.float8_e4m3fn
GROUP = 32


def rounded(weight, block, largest, dtype):
    """Codes, a float16-exact scale for each block, and their product."""
    rows, columns = (range(0, size, step) for size, step in zip(weight.shape, block, strict=True))
    peaks = np.array([[np.abs(weight[r : r + block[0], c : c + block[1]]).max() for c in columns] for r in rows])
    scale = (peaks / largest).astype(np.float16).astype(np.float32)
    spread = np.kron(scale, np.ones(block, np.float32))[: weight.shape[0], : weight.shape[1]]
    codes = np.clip(weight / spread, -largest, largest)
    codes = (codes if dtype == E4M3 else np.rint(codes)).astype(dtype)
    return codes, scale, codes.astype(np.float32) * spread


def nibbles(values, order=range(8)):
    """Eight values of each row in a word, from its lowest bits up."""
    fields = values.astype(np.uint32).reshape(len(values), -1, 8)[..., list(order)]
    return (fields << np.arange(0, 32, 4, dtype=np.uint32)).sum(-1, dtype=np.uint32).view(np.int32)


def input_scale(name):
    """It differs from expert to expert, but is the same for the matrices that share an input."""
    shared = name.replace(".w3.", ".w1.").replace("up_proj", "gate_proj")
    return np.float32(0.02 + zlib.crc32(shared.encode()) % 100 / 5000)


def floats(weight, name):
    return {"weight": weight.astype(ml_dtypes.bfloat16)}, weight


def fp8_block(weight, name):
    codes, scale, values = rounded(weight, (128, 128), 448, E4M3)
    return {"weight": codes, "weight_scale_inv": scale}, values


def fp8_static(weight, name):
    codes, scale, values = rounded(weight, weight.shape, 448, E4M3)
    return {"weight": codes, "weight_scale": scale.reshape(()), "input_scale": input_scale(name)}, values


def w8a8(weight, name):
    codes, scale, values = rounded(weight, (1, weight.shape[1]), 127, np.int8)
    return {"weight": codes, "weight_scale": scale}, values


def w4a16(weight, name):
    codes, scale, values = rounded(weight, (1, GROUP), 7, np.int8)
    return {"weight_packed": nibbles(codes + 8), "weight_scale": scale, "weight_shape": np.array(weight.shape)}, values


def gptq(weight, name):
    codes, scale, values = rounded(weight, (1, GROUP), 7, np.int8)
    groups = {"scales": scale.T.astype(np.float16), "g_idx": np.arange(weight.shape[1], dtype=np.int32) // GROUP}
    return {"qweight": nibbles(codes + 8).T, "qzeros": nibbles(np.full(scale.T.shape, 7)), **groups}, values


def awq(weight, name):
    codes, scale, values = rounded(weight, (1, GROUP), 7, np.int8)
    packed, zeros = nibbles(codes.T + 8, (0, 2, 4, 6, 1, 3, 5, 7)), nibbles(np.full(scale.T.shape, 8))
    return {"qweight": packed, "qzeros": zeros, "scales": scale.T.astype(np.float16)}, values


class Format(NamedTuple):
    write: Callable
    config: dict


def method(name, **keys):
    return {"quantization_config": {"quant_method": name, **keys}}


def compressed_tensors(storage, **arguments):
    groups = {"group_0": {"targets": ["Linear"], **arguments}}
    return method("compressed-tensors", format=storage, config_groups=groups, ignore=["lm_head", "re:.*gate$"])


INT8_TOKENS = {"num_bits": 8, "strategy": "token", "dynamic": True}
FORMATS = {
    "float": Format(floats, {}),
    "fp8-block": Format(fp8_block, method("fp8", weight_block_size=[128, 128])),
    "fp8-static": Format(fp8_static, method("fp8", activation_scheme="static")),
    "w8a8": Format(
        w8a8, compressed_tensors("int-quantized", weights={"strategy": "channel"}, input_activations=INT8_TOKENS)
    ),
    "w4a16": Format(w4a16, compressed_tensors("pack-quantized", weights={"num_bits": 4, "group_size": GROUP})),
    "gptq": Format(gptq, method("gptq", bits=4, group_size=GROUP, sym=True, desc_act=False)),
    "awq": Format(awq, method("awq", bits=4, group_size=GROUP, version="gemm", zero_point=True)),
}
