"""GGUF tensors and metadata, against the `gguf` package."""

import dataclasses
import struct

import gguf
import numpy as np
import pytest

from checkpoints_convert import CheckpointError, UnsupportedError, load_checkpoint

TYPES = [kind.name for kind in gguf.quants._type_traits if kind.name != "BF16"]
# Bits a weight in memory, for the types that have no packing as small as their file's.
GROWN = {"Q2_K": 3.125, "Q3_K": 3.5625, "TQ1_0": 2.0625, "MXFP4": 4.5}
GROWN |= dict.fromkeys(["IQ1_S", "IQ2_XXS", "IQ3_XXS", "IQ3_S"], 4.3125)
GROWN |= dict.fromkeys(["IQ1_M", "IQ2_XS", "IQ2_S"], 4.5625)


def random_blocks(rng, shape, name):
    """Every bit is random, except in blocks whose scales would not be finite, or so small that XLA drops them."""
    kind = gguf.GGMLQuantizationType[name]
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count = shape[0] * shape[1] // values
    blocks = rng.integers(0, 256, (2 * count, size), np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = blocks[:, 0].clip(2, 254)
    if name == "NVFP4":
        blocks[:, :4] = blocks[:, :4].clip(0, 254)
    with np.errstate(invalid="ignore", over="ignore"):
        finite = np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)
    return blocks[finite][:count].reshape(shape[0], -1), kind


def as_llama_cpp_stores(matrix, heads):
    return matrix.reshape(heads, 2, -1, *matrix.shape[1:]).swapaxes(1, 2).reshape(matrix.shape)


@pytest.mark.parametrize("name", TYPES)
def test_block_types_are_exact_and_stay_small(llama_gguf, rng, name):
    data, kind = llama_gguf.tensors["blk.0.ffn_down.weight"] = random_blocks(rng, (256, 512), name)
    tensor = llama_gguf.load().tensors["model.layers.0.mlp.down_proj.weight"]
    weight = tensor.read()
    np.testing.assert_array_equal(weight.dequantize(), gguf.dequantize(data, kind))
    assert tensor.source == name
    assert tensor.nbytes == weight.nbytes <= (GROWN[name] * 256 * 512 / 8 if name in GROWN else 1.03 * data.nbytes)


def test_nvfp4_has_a_scale_for_the_whole_matrix(llama_gguf, rng):
    data, kind = llama_gguf.tensors["blk.0.ffn_down.weight"] = random_blocks(rng, (256, 512), "NVFP4")
    llama_gguf.tensors |= {f"blk.0.ffn_down.{name}": np.full(1, 0.25, np.float32) for name in ("scale", "input_scale")}
    weight = llama_gguf.read("model.layers.0.mlp.down_proj.weight")
    np.testing.assert_array_equal(weight.dequantize(), gguf.dequantize(data, kind) / 4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_floats_keep_their_type(llama_gguf, dtype):
    matrix = llama_gguf.tensors["token_embd.weight"].astype(dtype)
    kind = gguf.GGMLQuantizationType["F16" if dtype == "float16" else "BF16"]
    llama_gguf.tensors["token_embd.weight"] = matrix.view(np.uint8), kind
    np.testing.assert_array_equal(llama_gguf.read("model.embed_tokens.weight"), matrix, strict=True)


def test_llama_rows_return_to_the_hugging_face_order(llama_gguf, rng):
    query, kind = random_blocks(rng, (256, 256), "Q4_K")
    key, bias = llama_gguf.tensors["blk.0.attn_k.weight"], np.arange(128, dtype=np.float32)
    llama_gguf.tensors |= {
        "blk.0.attn_q.weight": (as_llama_cpp_stores(query, 4), kind),
        "blk.0.attn_k.weight": as_llama_cpp_stores(key, 2),
        "blk.0.attn_k.bias": as_llama_cpp_stores(bias, 2),
    }
    attention = llama_gguf.load().params["model"]["layers"]["0"]["self_attn"]
    np.testing.assert_array_equal(attention["q_proj"]["weight"].dequantize(), gguf.dequantize(query, kind))
    np.testing.assert_array_equal(attention["k_proj"]["weight"], key)
    np.testing.assert_array_equal(attention["k_proj"]["bias"], bias)
    np.testing.assert_array_equal(attention["v_proj"]["weight"], llama_gguf.tensors["blk.0.attn_v.weight"])


def test_qwen3_has_head_norms_and_unpermuted_rows(llama_gguf):
    config = {key.replace("llama.", "qwen3."): value for key, value in llama_gguf.config.items()}
    norms = {f"blk.0.attn_{part}_norm.weight": np.full(64, i, np.float32) for i, part in enumerate("qk")}
    draft = dataclasses.replace(llama_gguf, config=config | {"general.architecture": "qwen3"})
    draft.tensors |= norms
    attention = draft.load().params["model"]["layers"]["0"]["self_attn"]
    np.testing.assert_array_equal(attention["q_proj"]["weight"], draft.tensors["blk.0.attn_q.weight"])
    np.testing.assert_array_equal(attention["k_norm"]["weight"], norms["blk.0.attn_k_norm.weight"])


def test_config_and_end_tokens(llama_gguf):
    divisors = np.linspace(1, 8, 32, dtype=np.float32)
    llama_gguf.tensors["rope_freqs.weight"] = divisors
    llama_gguf.config |= {"llama.rope.freq_base": 500.0, "llama.rope.scaling.type": "linear"}
    llama_gguf.config |= {"llama.rope.scaling.factor": 2.0, "llama.expert_count": 0, "tokenizer.ggml.eot_token_id": 5}
    checkpoint = llama_gguf.load()
    config = checkpoint.config
    assert (config.vocab_size, config.head_dim, config.tie_word_embeddings, config.dtype) == (11, 64, True, None)
    np.testing.assert_allclose(config.layers[0].mixer.rope.frequencies, 500 ** (-np.arange(32) / 32) / 2 / divisors)
    assert checkpoint.generation.eos_token_ids == (2, 5, 8)


YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}


@pytest.mark.parametrize(("stored", "magnitude"), [(0.8782488562869419, 1), (1.0, 1.1386294), (1.1386294, 1.1386294)])
def test_yarns_attn_factor(llama_gguf, stored, magnitude):
    llama_gguf.config |= YARN | {
        "llama.rope.scaling.yarn_attn_factor": stored,
        "llama.rope.scaling.yarn_ext_factor": 1.0,
    }
    assert llama_gguf.load().config.layers[0].mixer.rope.magnitude == pytest.approx(magnitude)
    llama_gguf.config["llama.rope.scaling.yarn_attn_factor"] = 1.5
    llama_gguf.assert_refused(UnsupportedError, "replaces YaRN's magnitude or multiplies it")


@pytest.mark.parametrize(
    ("keys", "longest"),
    [
        ({"llama.rope.scale_linear": 2.0}, 256),
        (YARN | {"llama.rope.scaling.original_context_length": 100}, 400),
        (YARN | {"llama.rope.scaling.type": "none"}, 128),
    ],
)
def test_scaled_rope_reaches_beyond_the_stated_context(llama_gguf, keys, longest):
    llama_gguf.config |= keys
    config = llama_gguf.load().config
    assert (config.max_position_embeddings, config.longest_context) == (128, longest)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "granite"),
        ("general.type", "adapter"),
        ("llama.expert_shared_count", 1),
        ("llama.rope.scaling.yarn_log_multiplier", 0.5),
        ("llama.rope.dimension_count", 32),
        ("llama.attention.sliding_window", 16),
        ("llama.attention.causal", False),
    ],
)
def test_other_arithmetic_is_refused(llama_gguf, key, value):
    llama_gguf.config[key] = value
    llama_gguf.assert_refused(UnsupportedError, f"{key} is {value!r}")


def test_other_block_types_are_refused(llama_gguf):
    llama_gguf.tensors["blk.0.attn_v.weight"] = np.zeros((128, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K
    llama_gguf.assert_refused(UnsupportedError, "attn_v.weight is Q8_K")


def test_every_tensor_is_accounted_for(llama_gguf):
    llama_gguf.tensors["blk.0.attn_sinks.weight"] = np.ones(4, np.float32)
    llama_gguf.assert_refused(CheckpointError, "does not explain: blk.0.attn_sinks.weight")
    del llama_gguf.tensors["blk.0.ffn_up.weight"]
    llama_gguf.assert_refused(CheckpointError, "no tensor blk.0.ffn_up.weight")


def test_a_nan_scale_is_an_error(llama_gguf, rng):
    data, _ = llama_gguf.tensors["token_embd.weight"] = random_blocks(rng, (11, 256), "Q4_K")
    data[3, 2:4] = 0xFF
    with pytest.raises(CheckpointError, match=r"token_embd\.weight holds a NaN"):
        llama_gguf.read("model.embed_tokens.weight")


@pytest.mark.parametrize("part", [1, 2, 3])
def test_any_part_of_a_split_model_loads_it_all(llama_gguf, part):
    llama_gguf.write(split_max_tensors=6, small_first_shard=True)
    checkpoint = load_checkpoint(llama_gguf.folder / f"model-0000{part}-of-00003.gguf")
    for ours, theirs in [("model.embed_tokens", "token_embd"), ("model.layers.0.mlp.down_proj", "blk.0.ffn_down")]:
        np.testing.assert_array_equal(
            checkpoint.tensors[f"{ours}.weight"].read(), llama_gguf.tensors[f"{theirs}.weight"]
        )


def test_a_missing_or_renamed_part_is_named(llama_gguf):
    folder = llama_gguf.write(split_max_tensors=6).parent
    renamed = (folder / "model-00002-of-00002.gguf").rename(folder / "other.gguf")
    with pytest.raises(CheckpointError, match=r"no file model-00002-of-00002\.gguf"):
        load_checkpoint(folder / "model-00001-of-00002.gguf")
    with pytest.raises(CheckpointError, match="must keep names"):
        load_checkpoint(renamed)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-64], "is truncated: blk.0.ffn_down.weight"),
        (lambda data: data[:300], "truncated or damaged header"),
        (lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:], "truncated or damaged header"),
        (lambda data: data[:4] + struct.pack(">I", 3) + data[8:], "little-endian"),
        (lambda data: b"<html>" + data, "not a GGUF file"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_damaged_files_are_named(llama_gguf, damage, message):
    path = llama_gguf.write()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(path)


def test_a_huge_count_in_a_huge_file_is_not_believed(tmp_path):
    key = struct.pack("<Q1sIIQ", 1, b"k", gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING, 2**26)
    with (tmp_path / "model.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + key)
        file.truncate(2**30)
    with pytest.raises(CheckpointError, match="damaged header"):
        load_checkpoint(tmp_path)


def test_a_corrupt_header_raises_nothing_but_checkpoint_errors(llama_gguf, rng):
    path = llama_gguf.write()
    original, header_bytes, refused = path.read_bytes(), gguf.GGUFReader(path).data_offset, 0
    for trial in range(150):
        data = bytearray(original)
        data[rng.integers(header_bytes)] = rng.choice([0, 1, 9, 255])
        copy = path.with_name(f"{trial}.gguf")
        copy.write_bytes(data)
        try:
            load_checkpoint(copy)
        except CheckpointError:
            refused += 1
        copy.unlink()
    assert refused > 50
