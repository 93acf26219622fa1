"""Seeded random tests: rearrangements against one field at a time, and readers against corrupted files."""

import copy
import json
import shutil

import numpy as np
import pytest

from checkpoints_convert import CheckpointError, load_checkpoint
from checkpoints_convert.formats.common.bit_fields import in_column_order, split_fields, transpose_fields
from checkpoints_convert.formats.common.row_chunks import by_rows

ODD_VALUES = [None, True, 0, -1, 3, 2**70, 0.5, float("nan"), "", "re:(", [], [[]], ["x"], {}, {"x": {}}]


def fields_of(array, width):
    bits = np.unpackbits(array.view(np.uint8), axis=-1, bitorder="little")
    return bits.reshape(*array.shape[:-1], -1, width) @ (1 << np.arange(width))


@pytest.mark.parametrize("width", [1, 2, 4])
def test_fields_reach_their_columns(rng, width):
    for _ in range(30):
        blocks, runs, run = *rng.integers(1, 6, 2), 8 * int(rng.integers(1, 9))
        packed = rng.integers(0, 256, (blocks, runs * run), np.uint8)
        np.testing.assert_array_equal(split_fields(packed, width), fields_of(packed, width))
        expected = fields_of(packed, width).reshape(blocks, runs, run, -1).swapaxes(2, 3).reshape(blocks, -1)
        np.testing.assert_array_equal(fields_of(in_column_order(packed, width=width, run=run), width), expected)


@pytest.mark.parametrize("width", [4, 8])
def test_fields_are_transposed(rng, width):
    for tiles, columns in rng.integers(1, 9, (30, 2)):
        words = rng.integers(0, 2**32, (tiles, 32 // width, columns), np.uint32)
        expected = fields_of(words[..., None], width).swapaxes(1, 3)
        np.testing.assert_array_equal(fields_of(transpose_fields(words)[..., None], width), expected)


def test_chunks_cover_every_row_once(rng):
    for rows, row_bytes, multiple in rng.integers(1, (200, 3000, 20), (50, 3)):
        joined = by_rows(lambda chunk: np.arange(chunk.start, chunk.stop), rows, row_bytes, multiple)
        np.testing.assert_array_equal(joined, np.arange(rows))


def places_in(tree):
    for key, value in tree.items():
        yield tree, key
        if isinstance(value, dict):
            yield from places_in(value)


def opens_and_reads(folder):
    try:
        for name, tensor in load_checkpoint(folder).tensors.items():
            if ".0.mlp." in name:
                tensor.read()
    except CheckpointError:
        return False
    return True


@pytest.mark.parametrize("name", ["base-opt", "ct-kv-scales-matter", "ct-marlin24-channel", "fp8-block"])
def test_an_odd_config_raises_nothing_but_checkpoint_errors(zoo, tmp_path, rng, name):
    shutil.copy(zoo / name / "model.safetensors", tmp_path)
    original, opened = json.loads((zoo / name / "config.json").read_text()), []
    for _ in range(150):
        config = copy.deepcopy(original)
        places = list(places_in(config))
        holder, key = places[rng.integers(len(places))]
        holder[key] = ODD_VALUES[rng.integers(len(ODD_VALUES))]
        (tmp_path / "config.json").write_text(json.dumps(config))
        opened.append(opens_and_reads(tmp_path))
    assert any(opened) and not all(opened)


def test_a_corrupt_safetensors_header_raises_nothing_but_checkpoint_errors(zoo, tmp_path, rng):
    shutil.copy(zoo / "ct-w4a16-group128" / "config.json", tmp_path)
    original, path = (zoo / "ct-w4a16-group128" / "model.safetensors").read_bytes(), tmp_path / "model.safetensors"
    for _ in range(150):
        data = bytearray(original)
        data[rng.integers(8 + int.from_bytes(data[:8], "little"))] = rng.choice(list(b'019-,"[}x\0\xff'))
        path.write_bytes(data)
        opens_and_reads(tmp_path)
        path.unlink()
