"""The stored format: the permanent version-1 folder, and what damage to it gives."""

import concurrent.futures
import dataclasses
import json
import shutil
import types
from pathlib import Path

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest

import qjax
from checkpoints_convert import (
    CheckpointError,
    GenerationDefaults,
    UnsupportedError,
    load_checkpoint,
    load_tokenizer,
    read_config,
)
from checkpoints_convert.checkpoint import Sparsity
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.formats.common.generation import read_generation, write_generation
from pallas_kernels import Encoding, InputQuantizer, QuantizedArray, Scheme
from qjax.weights import ModelOptions, build_model

UP = "model.layers.0.mlp.up_proj.weight"
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def version_1(zoo):
    return zoo.parent / "saved-v1" / "model"


@pytest.fixture
def folder(version_1, tmp_path):
    return shutil.copytree(version_1, tmp_path / "model")


def manifest_of(folder):
    return json.loads((folder / "qjax.json").read_text())


def test_version_1_gives_the_logits_of_an_independent_model(version_1):
    expected = np.load(version_1.parent / "expected.npz")
    with qjax.load(version_1, dtype="float32") as llm:
        logits = jax.jit(type(llm.model).__call__)(llm.model, expected["token_ids"][None])
        np.testing.assert_allclose(logits[0], expected["logits"], atol=1e-4)
        assert llm.summary().layers["model.layers.1.self_attn.o_proj"].sparsity == Sparsity("dense", "unstructured")
        assert llm.tokenizer.apply_chat_template([{"role": "user", "content": "a b"}])["input_ids"] == [1, 3, 4, 31]
    assert load_checkpoint(version_1).generation == GenerationDefaults((2, 29), temperature=0.7, top_k=5)


def test_version_1_of_a_post_norm_opt_gives_the_logits_of_transformers(version_1):
    """The release of version 1 saved it from data/opt-legacy.bin."""
    data, checkpoint = Path(__file__).parent / "data", load_checkpoint(version_1.parent / "opt")
    assert checkpoint.config == dataclasses.replace(
        read_config(json.loads((data / "opt-config.json").read_text())), dtype="float16"
    )
    expected, model = np.load(data / "opt-expected.npz"), build_model(checkpoint, ModelOptions(dtype="float32"))
    np.testing.assert_allclose(
        jax.jit(type(model).__call__)(model, expected["input_ids"]), expected["logits"], atol=1e-4
    )


def as_documented(name, entry, arrays):
    """A packed matrix, worked out from docs/saving.md alone."""
    (rows, columns), packed = entry["shape"], entry["packed"]
    codes, lowest, column = 0, 0, np.arange(columns)
    for index, width in enumerate(width for width in (8, 4, 2, 1) if packed["scheme"]["bits"] & width):
        words = arrays[f"{name}.codes.{index}"].astype(np.int64)[:, column * width // 32]
        codes, lowest = codes + (((words >> (column * width % 32)) % 2**width) << lowest), lowest + width
    match packed["values"]:
        case {"kind": "integer", "bias": bias}:
            values = codes - bias
        case {"kind": "table", "table": table}:
            values = np.array(table)[codes]
        case {"kind": kind}:
            values = codes.astype(np.uint8).view(getattr(ml_dtypes, f"float8_{kind}"))

    def grids(role):
        return [
            arrays[f"{name}.{role}.{index}"].astype(np.float32)[np.ix_(np.arange(rows) // height, column // width)]
            for index, (height, width) in enumerate(packed[f"{role}_blocks"])
        ]

    scale, offset = grids("scale"), grids("offset")
    scale = np.prod(scale[1:], axis=0) / scale[0] if packed["scale_divides"] else np.prod(scale, axis=0)
    matrix = scale * (values.astype(np.float32) - sum(grids("zero_point"))) + (np.prod(offset, axis=0) if offset else 0)
    if packed["column_order"]:
        matrix[:, arrays[f"{name}.column_order"]] = matrix.copy()
    return matrix


def test_plain_orbax_and_the_documented_layout_give_the_same_weights(version_1):
    manifest, tensors = manifest_of(version_1), load_checkpoint(version_1).tensors
    arrays = ocp.PyTreeCheckpointer().restore(version_1 / manifest["data"] / "arrays-00000")
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        weights = dict(zip(tensors, threads.map(lambda tensor: tensor.read(), tensors.values()), strict=True))
    packed = {name: weight for name, weight in weights.items() if isinstance(weight, QuantizedArray)}
    dense = jax.jit(lambda packed: {name: weight.dequantize() for name, weight in packed.items()})(packed)
    for name, entry in manifest["tensors"].items():
        assert tensors[name].nbytes == weights[name].nbytes
        if "packed" in entry:
            np.testing.assert_allclose(dense[name], as_documented(name, entry, arrays), atol=1e-6)
        else:
            np.testing.assert_array_equal(weights[name], arrays[name])


def test_the_format_has_a_place_for_every_field(version_1):
    """A new field needs a stored spelling, and a new format version if it changes the arithmetic."""

    def fields(cls):
        return {field.name for field in dataclasses.fields(cls) if field.compare}

    manifest = manifest_of(version_1)
    later = GenerationDefaults((2,), 0.5, 3, 0.9, 0.1, 1.1, {"min_length": 4}, ("num_beams=2",), ("top_h=1",))
    written = json.loads(json.dumps(write_generation(later)))
    assert fields(GenerationDefaults) == written.keys() >= manifest["generation"].keys()
    assert read_generation(Settings(written, "qjax.json")) == later
    assert fields(InputQuantizer) == manifest["inputs"][QUERY].keys()
    assert fields(Scheme) == manifest["inputs"][QUERY]["scheme"].keys()
    assert fields(Encoding) == {"bias", "table", "fp8", "fnuz"}
    stored = {"shape", "scheme", "encoding", "planes", "scale", "zero_point", "offset", "column_order", "scale_divides"}
    assert fields(QuantizedArray) == stored | {"layout"}


def test_a_newer_version_is_refused(folder):
    (folder / "qjax.json").write_text(json.dumps({"format": "qjax", "version": 4}))
    for load in (load_checkpoint, load_tokenizer):
        with pytest.raises(UnsupportedError, match=r"version 4.*upgrade qjax"):
            load(folder)


@pytest.mark.parametrize(
    ("keys", "value", "named"),
    [
        (["version"], "one", "version"),
        (["data"], "../elsewhere", "data folder"),
        (["config", "num_hidden_layers"], 3, "model.layers.2"),
        (["config", "num_hidden_layers"], 10**12, "at most 4096"),
        (["config", "num_key_value_heads"], 3, "qjax.json: .* cannot share 3"),
        (["config", "num_hidden_layers"], 1, "no place"),
        (["config", "intermediate_size"], 128, "shape"),
        (["config", "rope_frequencies"], [1.0], "rope_frequencies"),
        (["modules", "qkv"], ["q"], "qkv"),
        (["kv_scales", "k"], [[0.0], [1.0]], "kv_scales.k"),
        (["inputs", QUERY, "scale"], None, "scale"),
        (["inputs", "model.norm"], {}, "model.norm"),
        (["tensors", UP], None, "up_proj"),
        (["tensors", "model.layers.1.self_attn.v_proj.bias"], None, "no tensor uses"),
        (["tensors", UP, "packed", "offset_blocks"], [], "no tensor uses"),
        (["tensors", UP, "packed", "scale_blocks"], [[1, 0]], "scale_blocks"),
        (["tensors", UP, "packed", "scheme", "bits"], 9, "bits"),
        (["arrays", f"{UP}.codes.1"], None, "codes.1"),
        (["arrays", f"{UP}.scale.0", "dtype"], "object", "dtype"),
        (["arrays", f"{UP}.scale.0", "dtype"], "bfloat16", "does not match"),
        (["arrays", f"{UP}.codes.0", "shard"], "arrays-00007", "arrays-00007"),
    ],
)
def test_a_damaged_manifest_is_named(folder, keys, value, named):
    manifest = parent = manifest_of(folder)
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] = value
    if value is None:
        del parent[keys[-1]]
    (folder / "qjax.json").write_text(json.dumps(manifest))
    with pytest.raises(CheckpointError, match=named):
        load_checkpoint(folder).tensors[UP].read()


def test_any_missing_or_halved_file_is_an_error(folder):
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        whole = path.read_bytes()
        for damage in ("remove", "halve")[: 1 if path.suffix == ".jinja" else 2]:  # users may edit their template
            path.unlink() if damage == "remove" else path.write_bytes(whole[: len(whole) // 2])
            with pytest.raises(CheckpointError):
                load_tokenizer(folder) if path.parent.name == "tokenizer" else load_checkpoint(folder)
        path.write_bytes(whole)


def test_one_changed_bit_of_a_weight_is_an_error(folder):
    codes = load_checkpoint(folder).tensors[UP].read().planes[0].tobytes()
    (path,) = (path for path in folder.rglob("*") if path.is_file() and codes in path.read_bytes())
    path.write_bytes(path.read_bytes().replace(codes, bytes([codes[0] ^ 1]) + codes[1:]))
    with pytest.raises(CheckpointError, match=f"{UP}.*checksum"):
        qjax.load(folder)


def test_a_hub_repository_loads_through_the_caches_links(version_1, tmp_path, monkeypatch):
    names = [path.relative_to(version_1).as_posix() for path in version_1.rglob("*") if path.is_file()]

    def download(repo_id, name, **options):
        if not (link := tmp_path / name).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(version_1 / name)
        return str(link)

    info = types.SimpleNamespace(siblings=[types.SimpleNamespace(rfilename=name, size=None) for name in names])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *args, **options: info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    remote, local = (load_checkpoint(source).tensors[UP].read() for source in ("someone/saved", version_1))
    np.testing.assert_array_equal(remote.planes[0], local.planes[0])
    assert load_tokenizer("someone/saved").chat_template == load_tokenizer(version_1).chat_template
