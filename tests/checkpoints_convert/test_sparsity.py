"""2:4 formats, against the dense matrices that they were made from. The parity suite has the real producer's files."""

import itertools

import numpy as np
import pytest

from checkpoints_convert import CheckpointError
from checkpoints_convert.checkpoint import Sparsity

UP = "model.layers.0.mlp.up_proj"


def configure(draft, weights=None, storage="naive-quantized", **sparsity):
    draft.config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "format": storage,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}} if weights else None,
        "sparsity_config": {"format": "dense", "sparsity_structure": "2:4", **sparsity},
    }


def two_of_four(rng, shape):
    """The positions kept in each four columns, and the same as a mask."""
    positions = rng.choice(list(itertools.combinations(range(4), 2)), (shape[0], shape[1] // 4))
    return positions, (positions[..., None] == np.arange(4)).any(axis=2).reshape(shape)


def store_bitmask(draft, rng, dtype):
    shape = draft.tensors.pop(f"{UP}.weight").shape
    mask, values = two_of_four(rng, shape)[1], rng.integers(-9, 9, shape).astype(dtype)
    draft.tensors |= {
        f"{UP}.compressed": values[mask].reshape(shape[0], -1),
        f"{UP}.bitmask": np.packbits(mask, axis=1, bitorder="little"),
        f"{UP}.shape": np.array(shape).reshape(2, 1),
    }
    return values.astype(np.float32) * mask


@pytest.mark.parametrize(
    ("dtype", "weights"),
    [("bfloat16", None), ("float32", None), ("int8", {"type": "int"}), ("float8_e4m3fn", {"type": "float"})],
)
def test_bitmask(llama, rng, dtype, weights):
    configure(llama, weights, format="sparse-24-bitmask")
    expected = store_bitmask(llama, rng, dtype)
    if weights:
        llama.tensors[f"{UP}.weight_scale"] = np.ones(1, np.float32)
    weight = llama.read(f"{UP}.weight")
    np.testing.assert_array_equal(weight.dequantize() if weights else weight.astype(np.float32), expected)
    assert llama.load().tensors[f"{UP}.weight"].sparsity == Sparsity("sparse-24-bitmask", "2:4")


def test_a_bitmask_must_keep_two_of_four(llama, rng):
    configure(llama, format="sparse-24-bitmask")
    store_bitmask(llama, rng, "bfloat16")
    llama.tensors[f"{UP}.bitmask"][-1, -1] = 0b0001_0111
    with pytest.raises(CheckpointError, match="bitmask does not keep two of every four"):
        llama.read(f"{UP}.weight")


@pytest.mark.parametrize(("lists", "count"), [({}, 14), ({"targets": ["Linear"], "ignore": ["re:.*mlp"]}, 9)])
def test_dense_sparsity_is_recorded(llama, lists, count):
    configure(llama, **lists)
    found = [tensor.sparsity for tensor in llama.load().tensors.values() if tensor.sparsity]
    assert found == [Sparsity("dense", "2:4")] * count


def marlin_codes(kept, bits):
    """The writer's steps, forward."""
    rows, half = kept.shape
    runs = (kept.T + 2 ** (bits - 1)).reshape(half // 16, 16, rows // 16, 16).swapaxes(1, 2).reshape(-1, 1024)
    order = [
        16 * (2 * (i % 4) + u) + 256 * (i // 8) + 8 * (i // 4 % 2) + 4 * h + t
        for i, t, h, u in itertools.product(range(32), range(4), range(2), (0, 1, 8, 9))
    ]
    fields = runs[:, order].reshape(-1, 32 // bits)[:, (0, 2, 4, 6, 1, 3, 5, 7) if bits == 4 else (0, 2, 1, 3)]
    return (fields << np.arange(0, 32, bits)).sum(axis=1).astype(np.uint32).view(np.int32).reshape(half // 16, -1)


def marlin_meta(positions):
    rows = len(positions)
    words = (positions.reshape(rows, -1, 8) << np.arange(0, 16, 2)).sum(axis=2)
    meta = np.zeros(words.size, np.uint16)
    for (r, c), word in np.ndenumerate(words):
        row = 64 * (r // 64) + 2 * (r % 2) + r % 8 // 4 + 32 * (r % 4 // 2) + 4 * (r % 64 // 8)
        row, column = (row ^ 1, c ^ 1) if (row ^ c) & 1 else (row, c)
        meta[2 * rows * (column // 2) + 2 * row + column % 2] = word
    return meta.view(np.int16).reshape(-1, 2 * rows)


@pytest.mark.parametrize(("bits", "group_size"), [(4, -1), (4, 32), (8, -1), (8, 32)])
def test_marlin_24(llama, rng, bits, group_size):
    configure(llama, {"num_bits": bits, "group_size": group_size}, "marlin-24")
    llama.config["intermediate_size"] = 192
    for name, tensor in llama.tensors.items():
        llama.tensors[name] = np.resize(tensor, [192 if size == 90 else size for size in tensor.shape])
    shape = llama.tensors.pop(f"{UP}.weight").shape
    (positions, mask), codes = two_of_four(rng, shape), rng.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), shape)
    scale = rng.uniform(0.01, 1, (192, 1 if group_size == -1 else 2)).astype(np.float16)
    order = range(8) if group_size == -1 else (0, 4, 1, 5, 2, 6, 3, 7)
    llama.tensors |= {
        f"{UP}.weight_packed": marlin_codes(codes[mask].reshape(192, -1), bits),
        f"{UP}.meta": marlin_meta(positions),
        f"{UP}.scale_packed": scale.T.reshape(-1, 8)[:, order].reshape(-1, 192),
    }
    expected = codes * mask * scale.astype(np.float64).repeat(64 // scale.shape[1], axis=1)
    np.testing.assert_array_equal(llama.read(f"{UP}.weight").dequantize(), expected)
    tensor = llama.load().tensors[f"{UP}.weight"]
    assert (tensor.source, tensor.sparsity) == ("marlin-24", Sparsity("marlin-24", "2:4"))

    llama.tensors[f"{UP}.meta"][0, 0] = 0
    with pytest.raises(CheckpointError, match="meta puts two values in one place"):
        llama.read(f"{UP}.weight")
