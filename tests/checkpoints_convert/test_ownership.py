"""What has been read stays as it is, whatever then happens to its file."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert import load_checkpoint
from checkpoints_convert.files.ownership import owned
from checkpoints_convert.files.weight_file import WeightFile
from checkpoints_convert.formats.peft import read_adapter

TESTS = Path(__file__).parent.parent


def copy_of(source, folder):
    if source.is_file():
        return Path(shutil.copyfile(source, folder / source.name))
    return shutil.copytree(source, folder / "model", copy_function=shutil.copyfile)


def assert_outlives_its_files(arrays, folder):
    leaves = jax.tree.leaves(arrays)
    before = [np.asarray(leaf).tobytes() for leaf in leaves]
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("r+b") as file:
            file.write(b"\x55" * path.stat().st_size)
    assert leaves
    assert not [leaf.shape for leaf, old in zip(leaves, before, strict=True) if np.asarray(leaf).tobytes() != old]


@pytest.mark.parametrize(
    "source",
    [
        "data/zoo/base-opt",
        "data/zoo/ct-kv-scales-matter",
        "data/zoo/ct-marlin24-channel",
        "data/zoo/ct-w4a16-group128",
        "data/zoo/fp8-block",
        "data/zoo/gguf-llama-split",
        "data/zoo/gguf-llama3-q8_0",
        "families/data/phi3.gguf",
        "families/data/mixtral.gguf",
        pytest.param("data/saved-v1/model", marks=pytest.mark.slow),
    ],
)
def test_a_checkpoints_arrays(source, tmp_path):
    checkpoint = load_checkpoint(copy_of(TESTS / source, tmp_path))
    cache = checkpoint.kv_scales and vars(checkpoint.kv_scales)
    assert_outlives_its_files((checkpoint.params, dict(checkpoint.input_schemes), cache), tmp_path)


def test_pickled_weights(tmp_path):
    shutil.copyfile(TESTS / "checkpoints_convert/data/opt-config.json", tmp_path / "config.json")
    shutil.copyfile(TESTS / "checkpoints_convert/data/opt-legacy.bin", tmp_path / "pytorch_model.bin")
    assert_outlives_its_files(load_checkpoint(tmp_path).params, tmp_path)


def test_an_adapter(tmp_path):
    changes = read_adapter(copy_of(TESTS / "data/peft-opt", tmp_path)).changes
    assert_outlives_its_files([(change.a, change.b) for change in changes.values()], tmp_path)


def test_a_loaded_model(llama):
    """JAX on a CPU adopts aligned memory, so the file's tensors are put where it would."""
    llama.config["intermediate_size"] = 64
    llama.tensors = {name: t[:64, :64] if ".mlp." in name else t for name, t in llama.tensors.items()}
    path = llama.write() / llama.file_name
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end] + b" " * (-end % 64)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    with qjax.load(llama.folder, tokenizer=TESTS / "data/zoo/base-opt", dtype="bfloat16", kv_cache_bytes=2**20) as llm:
        assert_outlives_its_files(llm.model, llama.folder)


def test_only_views_of_a_file_are_copied_and_only_once(zoo):
    view, converted = WeightFile.local(zoo / "base-opt/model.safetensors").contents[3:4099], np.ones(99)[1:]
    copy, kept = owned((view, converted))
    assert kept is converted and not np.shares_memory(copy, view)
    np.testing.assert_array_equal(copy, view)
    assert jax.device_put(copy, jax.devices("cpu")[0]).unsafe_buffer_pointer() == copy.ctypes.data
