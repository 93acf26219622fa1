"""Quantized layers as compressed-tensors stores them. Bits are rearranged, and nothing is rounded again."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int32, UInt8

from checkpoints_convert.formats.common.bit_fields import join_stream
from checkpoints_convert.formats.common.row_chunks import by_rows
from checkpoints_convert.formats.common.stored_codes import NVFP4_INPUTS
from pallas_kernels import (
    Encoding,
    Grid,
    InputQuantizer,
    QuantizedArray,
    ceil_div,
    pack_planes,
    product,
    unpack_planes,
)

Arrays = dict[str, np.ndarray]
Keys = dict[str, Any]
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NVFP4 = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}


class Layer(NamedTuple):
    """Its entry of `config_groups` but for the targets, and a function that gives its tensors by their last names."""

    group: Keys
    arrays: Callable[[], Arrays]


def compressed(weight: QuantizedArray, inputs: InputQuantizer | None, *, is_embedding: bool, divisor: int) -> Layer:
    """Raises `ValueError` with what the format lacks. transformers takes embeddings only with a byte for each code.

    The format has no partial groups, so scales are repeated over groups that divide `divisor`, as the width must.
    """
    weight = _in_column_order(weight)
    scheme = weight.scheme
    if weight.offset:
        raise ValueError("offsets that are not whole codes")
    if dataclasses.replace(weight.encoding, bias=Encoding.of(scheme).bias) != Encoding.of(scheme):
        raise ValueError("e4m3fnuz codes" if weight.encoding.fnuz else "codes that index a table")
    if scheme.type == "float" and scheme.bits == 4:
        if is_embedding:
            raise ValueError("embeddings of 4-bit floats that transformers reads")
        storage, weights, numbers = _fp4_scales(weight)
    else:
        is_packed = not is_embedding and (scheme.bits < 8 or inputs is None)
        storage, weights, numbers = _plain_scales(weight, is_packed, divisor)
    rounding, input_numbers = (None, {}) if inputs is None else _inputs(inputs, weight.shape[1])
    weights |= {"num_bits": scheme.bits, "type": scheme.type, "symmetric": "weight_zero_point" not in numbers}
    group = {"format": storage, "weights": weights | {"dynamic": False}, "input_activations": rounding}
    return Layer(group, lambda: _codes(weight, storage) | numbers | input_numbers)


def quantization_config(groups: Mapping[str, Keys], floats: Collection[str], embeddings: Collection[str]) -> Keys:
    """From each quantized module's group, by its path. `floats` are the linear layers that are not quantized."""
    members: dict[str, list[str]] = {}
    for path, group in groups.items():
        members.setdefault(json.dumps([group, path in embeddings]), []).append(path)
    linear = [paths for paths in members.values() if paths[0] not in embeddings]
    # vLLM would match a fused layer by its class before its parts' names, so the class serves only alone.
    experts = sum(".experts." in path for path in (*groups, *floats))
    entries = [
        {"targets": ["Linear"] if [paths] == linear else _targets(paths, experts), **groups[paths[0]]}
        for paths in sorted(members.values(), key=lambda paths: paths[0] in embeddings)
    ]
    formats = {entry["format"] for entry in entries} or {"dense"}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": entry for index, entry in enumerate(entries)},
        "ignore": _targets(floats, experts),
    }


def cache_scheme(by_head: bool) -> Keys:
    strategy = "attn_head" if by_head else "tensor"
    return {"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": True, "dynamic": False}


def _targets(paths: Collection[str], all_experts: int) -> list[str]:
    """Experts go by a pattern, which is how transformers finds their group."""
    experts = [re.split(r"(?<=\.experts\.)\d+", path) for path in paths if ".experts." in path]
    some = "|".join(dict.fromkeys(r"\d+".join(map(re.escape, parts)) for parts in experts))
    pattern = r"re:.*\.experts\..*" if len(experts) == all_experts else f"re:({some})$"
    return [path for path in paths if ".experts." not in path] + [pattern] * bool(experts)


def transformers_expands(experts: list[Keys | None]) -> bool:
    """From each expert's group. It does that with code of its own, which knows fewer schemes than the format has."""
    if (first := experts[0]) is None or any(each is None or each["weights"] != first["weights"] for each in experts):
        return False
    if first["format"] == "float-quantized":
        return first["weights"]["strategy"] in ("tensor", "channel")
    return first["format"] in ("pack-quantized", "mxfp4-pack-quantized") and first["weights"]["symmetric"]


def _in_column_order(w: QuantizedArray) -> QuantizedArray:
    """Columns can go back to their places if they were moved only with their whole groups."""
    if w.column_order is None:
        return w
    places = np.argsort(w.column_order)

    def moved(grid: Grid) -> Grid:
        groups = places // grid.block[1]
        if not np.array_equal(groups[:: grid.block[1]].repeat(grid.block[1])[: len(groups)], groups):
            raise ValueError("act-order")
        return Grid(grid.values[:, groups[:: grid.block[1]]], grid.block)

    def gather(rows: slice) -> Any:
        return pack_planes(_unsigned(w, rows)[:, places], w.scheme.bits)

    return w.map_grids(moved, planes=by_rows(gather, *w.shape), column_order=None)


def _plain_scales(w: QuantizedArray, is_packed: bool, divisor: int) -> tuple[str, Keys, Arrays]:
    scheme = w.scheme
    block, (scale, zeros) = _on_one_grid(w, divisor)
    if block == (1, w.shape[1]) and not scheme.group_size:
        weights: Keys = {"strategy": "channel"}
    elif block == w.shape and not scheme.group_size:
        weights, scale, zeros = {"strategy": "tensor"}, scale.reshape(1), zeros.reshape(1)
    elif block[0] == 1:
        weights = {"strategy": "group", "group_size": block[1]}
    else:
        weights = {"strategy": "block", "block_structure": list(block)}
    if scheme.type == "float":
        if block == (1, 32) and (exponents := _exactly(scale, "float8_e8m0fnu")) is not None:
            return "mxfp8-quantized", dict(_MX), {"weight_scale": exponents.view(np.uint8)}
        return "float-quantized", weights, {"weight_scale": scale}
    numbers = {"weight_scale": scale}
    if zeros.any() or not scheme.symmetric:
        low, high = scheme.code_range
        if not low <= zeros.min() <= zeros.max() <= high:
            raise ValueError("zero points beyond the range of the codes")
        numbers["weight_zero_point"] = zeros.astype(np.int8)
        if is_packed and weights["strategy"] in ("channel", "group"):  # like the codes, but down the rows
            numbers["weight_zero_point"] = _words((zeros - low).astype(np.uint8).T, scheme.bits).T
    return "pack-quantized" if is_packed else "int-quantized", weights, numbers


def _on_one_grid(w: QuantizedArray, divisor: int) -> tuple[tuple[int, int], list[np.ndarray]]:
    """The scales and the signed zero points, by the scheme's own blocks if they fit those."""
    rows, columns = (math.gcd(*(grid.block[axis] for grid in w.grids)) for axis in (0, 1))
    fine = min(rows, w.shape[0]), min(columns, w.shape[1])
    scale = product(w.scale, w.shape, fine, w.scale_divides).astype(
        w.scale[0].values.dtype if len(w.scale) == 1 else np.float32
    )
    zeros = np.zeros(scale.shape, np.int16) if w.zero_point is None else product((w.zero_point,), w.shape, fine)
    grids = [Grid(scale, fine), Grid(zeros + (w.encoding.bias - Encoding.of(w.scheme).bias), fine)]
    # Stacking and fusing repeat the numbers of a tall block.
    coarse = [grid.coarsen(w.scheme.block(w.shape)) for grid in grids]
    if all(np.array_equal(a.refine(w.shape, fine).values, b.values) for a, b in zip(coarse, grids, strict=True)):
        grids = coarse
    rows, columns = grids[0].block
    if rows == 1:
        columns = math.gcd(columns, divisor)
    return (rows, columns), [np.asarray(grid.refine(w.shape, (rows, columns)).values) for grid in grids]


def _fp4_scales(w: QuantizedArray) -> tuple[str, Keys, Arrays]:
    *outer, local = w.scale
    size = local.block[1] if local.block[0] == 1 and w.shape[1] % local.block[1] == 0 else None
    if size == 32 and not outer and (exponents := _exactly(local.values, "float8_e8m0fnu")) is not None:
        return "mxfp4-pack-quantized", dict(_MX), {"weight_scale": exponents.view(np.uint8)}
    factors = np.unique(outer[0].values).astype(np.float32) if outer else np.ones(1, np.float32)
    if size == 16 and len(factors) == 1 and (scale := _exactly(local.values, "float8_e4m3fn")) is not None:
        divisor = factors if w.scale_divides else 1 / factors
        return "nvfp4-pack-quantized", dict(_NVFP4), {"weight_scale": scale, "weight_global_scale": divisor}
    raise ValueError("4-bit floats whose scales are neither NVFP4's nor MXFP4's")


def _exactly(values: Float[Any, "..."], dtype: str) -> np.ndarray | None:
    narrow = np.asarray(values, np.float32).astype(dtype)
    return narrow if np.array_equal(narrow.astype(np.float32), np.asarray(values, np.float32)) else None


def _inputs(inputs: InputQuantizer, width: int) -> tuple[Keys, Arrays]:
    scheme, size = inputs.scheme, inputs.group_size(width)
    keys: Keys = {"num_bits": scheme.bits, "type": scheme.type, "symmetric": scheme.symmetric, "dynamic": True}
    if inputs.max_magnitude is not None:
        raise ValueError("a cap on the inputs' scales")
    if width % size:
        raise ValueError(f"inputs in groups of {size}, which do not divide {width}")
    if inputs.power_of_two == "mx" and size == 32:
        return keys | _MX, {}
    if inputs.power_of_two:
        raise ValueError("inputs' scales that are rounded up to powers of two")
    if scheme == NVFP4_INPUTS and inputs.scale is not None:
        return keys | _NVFP4 | {"dynamic": "local"}, {"input_global_scale": np.full(1, inputs.scale, np.float32)}
    if scheme.bits != 8:
        raise ValueError(f"{scheme.bits}-bit inputs other than NVFP4 and MXFP4")
    if scheme.dynamic:  # qjax takes a tensor's dynamic scale by token too
        by_group = scheme.group_size == size
        return keys | ({"strategy": "group", "group_size": size} if by_group else {"strategy": "token"}), {}
    numbers = {"input_scale": np.full(1, inputs.scale, np.float32)}
    if not scheme.symmetric:
        numbers["input_zero_point"] = np.full(1, 0 if inputs.zero_point is None else inputs.zero_point, np.int8)
    return keys | {"strategy": "tensor", "dynamic": False}, numbers


def _codes(w: QuantizedArray, storage: str) -> Arrays:
    (rows, columns), bits = w.shape, w.scheme.bits
    if storage == "pack-quantized":
        # A single plane is already offset binary, lowest bits first.
        words = w.planes[0] if len(w.planes) == 1 else by_rows(lambda part: _words(_unsigned(w, part), bits), *w.shape)
        return {"weight_packed": np.asarray(words).view(np.int32), "weight_shape": np.array([rows, columns], np.int64)}
    if storage == "int-quantized":
        return {"weight": by_rows(lambda part: _unsigned(w, part) - np.uint8(2 ** (bits - 1)), *w.shape).view(np.int8)}
    stored = np.ascontiguousarray(w.planes[0]).view(np.uint8)[:, : ceil_div(columns * bits, 8)]
    return {"weight_packed": stored} if bits == 4 else {"weight": stored.view("float8_e4m3fn")}


def _unsigned(w: QuantizedArray, rows: slice) -> UInt8[np.ndarray, "N K"]:
    return np.asarray(unpack_planes(tuple(plane[rows] for plane in w.planes), w.scheme.bits, w.shape[1]))


def _words(fields: UInt8[np.ndarray, "N K"], bits: int) -> Int32[np.ndarray, "N words"]:
    return join_stream(fields, bits).view(np.int32)
