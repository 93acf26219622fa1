"""One parameter as an entry of the manifest and a few named arrays."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoints_convert.checkpoint import Sparsity, StoredTensor
from checkpoints_convert.files.settings import Settings, is_count, list_of
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES
from checkpoints_convert.formats.saved.arrays import ArrayReader, ArrayWriter
from checkpoints_convert.formats.saved.schemes import read_scheme, read_values, write_values
from pallas_kernels import Grid, QuantizedArray, ceil_div, grid_shape, plane_fields

GRID_DTYPES = (*FLOAT_TYPES, "float8_e4m3fn", "float8_e8m0fnu", "int8", "uint8", "int16", "int32")
GRID_ROLES = ("scale", "zero_point", "offset")


def write_tensor(name: str, tensor: StoredTensor, arrays: ArrayWriter) -> dict[str, Any]:
    """Add a parameter's arrays, and return its entry."""
    weight, sparsity = tensor.read(), tensor.sparsity
    entry: dict[str, Any] = {"source": tensor.source, "shape": list(weight.shape)}
    if sparsity is not None:
        entry["sparsity"] = {"format": sparsity.format, "structure": sparsity.structure}
    if not isinstance(weight, QuantizedArray):
        arrays.add({name: weight})
        return entry

    weight = weight.canonical()
    zero_points = () if weight.zero_point is None else (weight.zero_point,)
    grids = {"scale": weight.scale, "zero_point": zero_points, "offset": weight.offset}
    parts = {f"{name}.codes.{index}": plane for index, plane in enumerate(weight.planes)}
    parts |= {f"{name}.{role}.{index}": grid.values for role in GRID_ROLES for index, grid in enumerate(grids[role])}
    if weight.column_order is not None:
        parts[f"{name}.column_order"] = weight.column_order
    arrays.add(parts)
    entry["packed"] = {
        "scheme": dataclasses.asdict(weight.scheme),
        "values": write_values(weight.encoding),
        **{f"{role}_blocks": [[int(size) for size in grid.block] for grid in grids[role]] for role in GRID_ROLES},
        "scale_divides": weight.scale_divides,
        "column_order": weight.column_order is not None,
    }
    return entry


def read_tensor(name: str, entry: Settings, shape: tuple[int, ...], arrays: ArrayReader) -> StoredTensor:
    """Check an entry against the shape that the config calls for. Its arrays are read later."""
    entry.checked("shape", lambda value: value == list(shape), f"{list(shape)} to fit the config")
    sparse = entry.section("sparsity")
    sparsity = Sparsity(sparse.text("format"), sparse.text("structure")) if sparse else None
    assemble: Callable[[dict[str, np.ndarray]], np.ndarray | QuantizedArray]
    if "packed" not in entry:
        arrays.claim(name, shape, FLOAT_TYPES)
        keys, assemble = [name], operator.itemgetter(name)
    elif len(shape) == 2:
        packed = _PackedMatrix(name, entry.section("packed"), (shape[0], shape[1]), arrays)
        keys, assemble = packed.keys, packed.assemble
    else:
        raise entry.invalid("packed", "absent, since only a matrix can be packed")
    outline = assemble(arrays.outline(*keys))
    return StoredTensor(
        entry.text("source"), lambda: assemble(arrays.read(*keys)), sparsity, outline.nbytes, lambda: outline
    )


class _PackedMatrix:
    def __init__(self, name: str, entry: Settings, shape: tuple[int, int], arrays: ArrayReader) -> None:
        self.shape = shape
        self.arrays = arrays
        self.scheme = read_scheme(entry.section("scheme"))
        self.encoding = read_values(entry.section("values"), self.scheme.bits)
        self.scale_divides = entry.flag("scale_divides")
        self.keys: list[str] = []
        self.planes = [
            self._claim(f"{name}.codes.{index}", (shape[0], ceil_div(shape[1] * width, 32)), ("uint32",))
            for index, (_, width) in enumerate(plane_fields(self.scheme.bits))
        ]
        counts = {"scale": range(1 + self.scale_divides, 4), "zero_point": range(2), "offset": range(4)}
        self.grids = {
            role: [
                (self._claim(f"{name}.{role}.{index}", grid_shape(shape, block), GRID_DTYPES), block)
                for index, block in enumerate(_blocks(entry, f"{role}_blocks", counts[role]))
            ]
            for role in GRID_ROLES
        }
        self.order = self._claim(f"{name}.column_order", shape[1:], ("int32",)) if entry.flag("column_order") else None

    def assemble(self, found: dict[str, np.ndarray]) -> QuantizedArray:
        grids = {role: tuple(Grid(found[key], block) for key, block in self.grids[role]) for role in GRID_ROLES}
        return QuantizedArray(
            shape=self.shape,
            scheme=self.scheme,
            encoding=self.encoding,
            planes=tuple(found[key] for key in self.planes),
            scale=grids["scale"],
            zero_point=next(iter(grids["zero_point"]), None),
            offset=grids["offset"],
            column_order=None if self.order is None else found[self.order],
            scale_divides=self.scale_divides,
        )

    def _claim(self, key: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> str:
        self.arrays.claim(key, shape, dtypes)
        self.keys.append(key)
        return key


def _blocks(entry: Settings, key: str, counts: range) -> list[tuple[int, int]]:
    accepts = list_of(list_of(is_count, [2]), counts)
    expected = f"a list of {counts[0]} to {counts[-1]} pairs of positive integers"
    return [(rows, columns) for rows, columns in entry.checked(key, accepts, expected)]
