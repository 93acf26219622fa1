"""Plain safetensors: values, shards, tied heads, and files that are damaged or do not fit their config."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from checkpoints_convert import CheckpointError, UnsupportedError, load_checkpoint

UP = "model.layers.1.mlp.up_proj"


def assert_holds(checkpoint, tensors):
    assert set(checkpoint.tensors) == set(tensors)
    for name, expected in tensors.items():
        np.testing.assert_array_equal(checkpoint.tensors[name].read(), expected, strict=True)


def shard(draft):
    (draft.write() / "model.safetensors").unlink()
    weight_map = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(draft.tensors)}
    for file in set(weight_map.values()):
        save_file({name: t for name, t in draft.tensors.items() if weight_map[name] == file}, draft.folder / file)
    (draft.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return draft.folder


def test_tensors_keep_their_values_and_type(llama):
    checkpoint = llama.load()
    assert_holds(checkpoint, llama.tensors)
    assert checkpoint.config.dtype == checkpoint.tensors[f"{UP}.weight"].source == "bfloat16"
    assert checkpoint.kv_scales is None and not checkpoint.input_schemes


def test_a_weight_and_its_scale_may_be_in_different_shards(llama):
    llama.config["quantization_config"] = {"quant_method": "fp8"}
    codes = llama.tensors.pop(f"{UP}.weight").astype("float8_e4m3fn")
    llama.tensors |= {f"{UP}.weight": codes, f"{UP}.weight_scale": np.array(0.5, np.float32)}
    weight = load_checkpoint(shard(llama)).tensors[f"{UP}.weight"].read()
    np.testing.assert_array_equal(weight.dequantize(), codes.astype(np.float32) / 2)


def test_a_missing_shard_is_named(llama):
    assert_holds(load_checkpoint(shard(llama)), llama.tensors)
    (llama.folder / "part-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"has no file part-1\.safetensors"):
        load_checkpoint(llama.folder)


def test_a_missing_index_is_named(llama):
    (shard(llama) / "model.safetensors.index.json").unlink()
    with pytest.raises(CheckpointError, match=r"no model\.safetensors\.index\.json"):
        load_checkpoint(llama.folder)


def test_an_index_cannot_point_outside_its_folder(llama):
    inner = llama.write() / "inner"
    inner.mkdir()
    shutil.copy(llama.folder / "config.json", inner)
    (inner / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": "../model.safetensors"}}))
    with pytest.raises(CheckpointError, match=r"has no file \.\./model"):
        load_checkpoint(inner)


@pytest.mark.parametrize("stored", [["model.embed_tokens"], ["lm_head"], ["model.embed_tokens", "lm_head"]])
def test_a_tied_matrix_may_have_either_name(llama, stored):
    llama.config["tie_word_embeddings"] = True
    del llama.tensors["lm_head.weight"]
    expected = dict(llama.tensors)
    matrix = llama.tensors.pop("model.embed_tokens.weight")
    llama.tensors |= {f"{name}.weight": matrix for name in stored}
    assert_holds(llama.load(), expected)


def test_a_head_that_differs_is_not_tied(llama):
    llama.config["tie_word_embeddings"] = True
    checkpoint = llama.load()
    assert not checkpoint.config.tie_word_embeddings
    assert_holds(checkpoint, llama.tensors)


@pytest.mark.parametrize("row", [1, 1001])
def test_a_head_that_differs_in_one_number_is_not_tied(llama, rng, row):
    llama.config |= {"tie_word_embeddings": True, "vocab_size": 1002}
    table = rng.normal(size=(1002, 64)).astype(llama.tensors["lm_head.weight"].dtype)
    llama.tensors |= {"model.embed_tokens.weight": table, "lm_head.weight": table.copy()}
    llama.tensors["lm_head.weight"][row, -1] += 1
    assert_holds(llama.load(), llama.tensors)


def test_opt_names_are_normalised(zoo, tmp_path):
    tensors = load_file(zoo / "base-opt" / "model.safetensors")
    shutil.copy(zoo / "base-opt" / "config.json", tmp_path)
    save_file({name.removeprefix("model."): t for name, t in tensors.items()}, tmp_path / "model.safetensors")
    checkpoint = load_checkpoint(tmp_path)
    assert_holds(checkpoint, tensors)
    assert (checkpoint.config.names["layers"], checkpoint.config.names["up"]) == ("model.decoder.layers", "fc1")


def test_stored_biases_are_used_and_rotary_buffers_are_skipped(llama):
    llama.tensors[f"{UP}.bias"] = np.ones(90, np.float32)
    expected = dict(llama.tensors)
    llama.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float32)
    assert_holds(llama.load(), expected)


def test_a_promised_bias_must_be_stored(llama):
    llama.config["attention_bias"] = True
    llama.assert_refused(CheckpointError, "no tensor model.layers.0.self_attn.q_proj.bias")


@pytest.mark.parametrize(
    ("name", "tensor", "error", "message"),
    [
        (f"{UP}.weight", None, CheckpointError, f"no tensor {UP}.weight"),
        (f"{UP}.weight", np.ones((64, 90), np.float16), CheckpointError, r"shape \[64, 90\].*\[90, 64\]"),
        (f"{UP}.weight", np.ones((90, 64), "float8_e4m3fn"), UnsupportedError, "is float8_e4m3fn"),
        (f"{UP}.lora_A", np.ones(3, np.float16), CheckpointError, f"does not explain: {UP}.lora_A"),
        ("model.norm.bias", np.ones(64, np.float16), CheckpointError, "does not explain: model.norm.bias"),
    ],
)
def test_every_tensor_is_accounted_for(llama, name, tensor, error, message):
    llama.tensors = {key: t for key, t in (llama.tensors | {name: tensor}).items() if t is not None}
    llama.assert_refused(error, message)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "truncated"),
        ("model.safetensors", lambda data: data[:20], "truncated"),
        ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "damaged"),
        ("model.safetensors", lambda data: b"", "empty"),
        (
            "model.safetensors",
            lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
            "git lfs pull",
        ),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("config.json", lambda data: b"[]", "JSON object"),
    ],
)
def test_damaged_files_are_named(llama, file, damage, message):
    path = llama.write() / file
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CheckpointError, match=f"{file}.*{message}"):
        load_checkpoint(llama.folder)


def test_json_may_have_a_byte_order_mark(llama):
    (llama.write() / "config.json").write_text(json.dumps(llama.config, indent=1), "utf-8-sig", newline="\r\n")
    assert load_checkpoint(llama.folder).config.hidden_size == 64


def test_other_kinds_of_file_are_refused(llama):
    (llama.write() / "model.safetensors").rename(llama.folder / "tf_model.h5")
    with pytest.raises(UnsupportedError, match=r"tf_model\.h5"):
        load_checkpoint(llama.folder)


def test_transformers_is_imported_late_and_quietly(zoo):
    script = (
        "import sys, checkpoints_convert as c; c.load_checkpoint(sys.argv[1]); "
        "assert 'transformers' not in sys.modules; c.load_tokenizer(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, zoo / "base-opt"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=zoo.parents[2])
    assert "PyTorch" not in result.stderr
