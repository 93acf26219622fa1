"""Cache scales, from tensors and from `kv_cache_scales.json`."""

import dataclasses
import json

import numpy as np
import pytest

from checkpoints_convert import CheckpointError
from checkpoints_convert.formats.hf.kv_scales import read_kv_scales_file


def store(draft, values):
    """Layer 1's scales are twice layer 0's."""
    for layer in range(2):
        for name, value in values.items():
            draft.tensors[f"model.layers.{layer}.self_attn.{name}"] = np.array(
                np.multiply(value, layer + 1), np.float16
            )


@pytest.mark.parametrize(
    ("stored", "k", "v"),
    [
        ({"k_scale": 1, "v_scale": 3, "q_scale": 9, "prob_output_scale": 9}, [1, 1], [3, 3]),
        ({"kv_scale": 3}, [3, 3], [3, 3]),
        ({"k_proj.output_scale": [1], "v_proj.output_scale": [3]}, [1, 1], [3, 3]),
        ({"k_proj.k_scale": 1, "v_proj.v_scale": 3}, [1, 1], [3, 3]),
        ({"k_scale": [[[1]], [[2]]], "v_scale": [[[3]], [[4]]]}, [1, 2], [3, 4]),
    ],
)
def test_every_spelling(llama, stored, k, v):
    store(llama, stored)
    scales = llama.load().kv_scales
    np.testing.assert_array_equal(scales.k, np.outer([1, 2], k).astype(np.float32), strict=True)
    np.testing.assert_array_equal(scales.v, np.outer([1, 2], v).astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({}, "has no model.layers.0.self_attn.k_scale"),
        ({"k_scale": 1}, "has no model.layers.0.self_attn.v_scale"),
        ({"k_scale": 1, "v_scale": 0}, "v_scale holds 0.0"),
        ({"kv_scale": np.nan}, "kv_scale holds nan"),
        ({"kv_scale": [1, 2, 3]}, r"shape \[3\]"),
        ({"kv_scale": 1, "k_zero_point": 1}, "k_zero_point is not zero"),
    ],
)
def test_bad_stored_scales(llama, stored, message):
    llama.config["quantization_config"] = {"quant_method": "fp8", "kv_cache_scheme": "static"}
    store(llama, stored)
    llama.assert_refused(CheckpointError, message)


def write_file(folder, ranks, model_type="llama", dtype="float8_e4m3fn"):
    factors = {rank: dict(enumerate(scales)) for rank, scales in enumerate(ranks)}
    path = folder / "kv_cache_scales.json"
    path.write_text(json.dumps({"model_type": model_type, "kv_cache": {"dtype": dtype, "scaling_factor": factors}}))
    return path


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([[1, 2]], [[1, 1], [2, 2]]),
        ([[1, 2], [3, 4]], [[1, 3], [2, 4]]),
        ([[1, 2], [1.5, 2], [3, 4], [3, 4]], [[1.5, 3], [2, 4]]),
    ],
)
def test_each_rank_covers_its_heads(llama, ranks, expected):
    scales = read_kv_scales_file(write_file(llama.folder, ranks), llama.load().config)
    for part in (scales.k, scales.v):
        np.testing.assert_array_equal(part, np.array(expected, np.float32), strict=True)


@pytest.mark.parametrize(
    ("ranks", "keys", "message"),
    [
        ([], {}, "scaling_factor"),
        ([[1]], {}, "lists 1 layers; the model has 2"),
        ([[1, 2]] * 3, {}, "3 ranks"),
        ([[1, 0]], {}, "scaling_factor.0.1 is 0"),
        ([[1, 1e-60]], {}, "range of float32"),
        ([[1, 2]], {"model_type": "opt"}, "model_type is 'opt'"),
        ([[1, 2]], {"dtype": "float8_e5m2"}, "float8_e5m2"),
    ],
)
def test_bad_files(llama, ranks, keys, message):
    with pytest.raises(CheckpointError, match=message):
        read_kv_scales_file(write_file(llama.folder, ranks, **keys), llama.load().config)


def test_a_published_file(llama, shared):
    path = shared / "public-configs" / "llama-2-7b-fp8-kv" / "kv_cache_scales.json"
    config = llama.load().config
    scales = read_kv_scales_file(path, dataclasses.replace(config, layers=config.layers[:1] * 32))
    assert scales.k[11, 1] == np.float32(json.loads(path.read_text())["kv_cache"]["scaling_factor"]["0"]["11"])
