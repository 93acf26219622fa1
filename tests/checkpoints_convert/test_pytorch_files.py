"""Pickled weights, from files that PyTorch wrote (see data/README.md)."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from checkpoints_convert import CheckpointError, UnsupportedError, load_checkpoint
from checkpoints_convert.files.pytorch_files import map_tensors
from checkpoints_convert.files.weight_file import WeightFile
from qjax.loading import from_checkpoint

DATA = Path(__file__).parent / "data"


def read(path):
    return {tensor.name: tensor.array() for tensor in map_tensors(WeightFile.local(path))}


@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_views_and_types(layout):
    base = np.arange(24, dtype=np.float32).reshape(4, 6)
    expected = {"whole": base, "transposed": base.T, "sliced": base[1:3, 2::2], "scalar": np.array(base[2, 3])}
    expected |= {"parameter": base.astype("float16"), "empty": base[:0]}
    expected |= {dtype: base.astype(dtype) for dtype in ("bfloat16", "int64")}
    if layout == "zip":
        expected["float8_e4m3fn"] = base.astype("float8_e4m3fn")[1:]
    tensors = read(DATA / f"views-{layout}.bin")
    assert tensors.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)


def test_post_norm_opt_with_projected_embeddings(tmp_path):
    shutil.copy(DATA / "opt-config.json", tmp_path / "config.json")
    shard = Path(shutil.copy(DATA / "opt-legacy.bin", tmp_path / "pytorch_model-00001-of-00001.bin"))
    index = {"weight_map": dict.fromkeys(read(shard), shard.name)}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    checkpoint, expected = load_checkpoint(tmp_path), np.load(DATA / "opt-expected.npz")
    assert checkpoint.config.tie_word_embeddings
    with from_checkpoint(checkpoint, None, dtype="float32", kv_cache_bytes=2**20) as llm:
        np.testing.assert_allclose(llm.model(expected["input_ids"]), expected["logits"], atol=1e-4)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.mkdir, (self.path,)


@pytest.mark.parametrize("zipped", [False, True])
def test_nothing_in_a_pickle_is_run(tmp_path, zipped):
    path, data = tmp_path / "pytorch_model.bin", pickle.dumps({"weight": MakesFolder(tmp_path / "made")}, 2)
    path.write_bytes(data)
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("archive/data.pkl", data)
    with pytest.raises(UnsupportedError, match="takes only tensors from a pickle"):
        read(path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02Nr\xff\xff\xff\x7f.",  # a memo index of 2^31
        b"\x80\x04\x8e" + (2**40).to_bytes(8, "little"),  # a terabyte of bytes
        (DATA / "views-legacy.bin").read_bytes()[:-1],
        (DATA / "views-zip.bin").read_bytes()[:-100],
    ],
    ids=["memo", "length", "legacy", "zip"],
)
def test_damaged_files_are_named(tmp_path, data):
    (tmp_path / "pytorch_model.bin").write_bytes(data)
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin is truncated"):
        read(tmp_path / "pytorch_model.bin")


@pytest.mark.filterwarnings("ignore:.*invalid.*escape sequence")
@pytest.mark.parametrize("layout", ["zip", "legacy"])
def test_a_corrupt_file_raises_nothing_but_checkpoint_errors(tmp_path, rng, layout):
    original, refused = (DATA / f"views-{layout}.bin").read_bytes(), 0
    for trial in range(400):
        data, path = bytearray(original), tmp_path / f"{trial}.bin"
        data[rng.integers(len(data))] = rng.integers(256)
        path.write_bytes(data)
        try:
            read(path)
        except CheckpointError:
            refused += 1
    assert refused > 100
