"""How weights and inputs are rounded, to and from the manifest."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from checkpoints_convert.files.settings import REQUIRED, Settings, is_integer, is_number, is_positive, list_of
from pallas_kernels import Encoding, InputQuantizer, Scheme

FP8_VALUES = {"e4m3fn": Encoding(fp8=True), "e4m3fnuz": Encoding(fp8=True, fnuz=True)}


def read_scheme(entry: Settings) -> Scheme:
    with entry.blamed():
        return Scheme(
            bits=entry.count("bits"),
            type=entry.choice("type", ("int", "float")),
            strategy=entry.choice("strategy", ("tensor", "channel", "group", "block", "token")),
            group_size=entry.count("group_size", None),
            block_size=entry.pair("block_size", None),
            symmetric=entry.flag("symmetric"),
            dynamic=entry.flag("dynamic"),
        )


def write_values(encoding: Encoding) -> dict[str, Any]:
    if encoding.table is not None:
        return {"kind": "table", "table": [float(value) for value in encoding.table]}
    if encoding.fp8:
        return {"kind": "e4m3fnuz" if encoding.fnuz else "e4m3fn"}
    return {"kind": "integer", "bias": int(encoding.bias)}


def read_values(entry: Settings, bits: int) -> Encoding:
    kind = entry.choice("kind", ("integer", "table", *(FP8_VALUES if bits == 8 else ())))
    if kind == "table":
        is_table = list_of(is_number, range(1, 2**bits + 1))
        return Encoding(table=tuple(entry.checked("table", is_table, f"a list of up to {2**bits} numbers")))
    if kind == "integer":
        return Encoding(bias=entry.checked("bias", lambda n: is_integer(n) and 0 <= n < 2**bits, "one of the codes"))
    return FP8_VALUES[kind]


def write_inputs(inputs: InputQuantizer) -> dict[str, Any]:
    return {
        "scheme": dataclasses.asdict(inputs.scheme),
        # JSON's doubles hold a float32 exactly.
        "scale": None if inputs.scale is None else np.asarray(inputs.scale, np.float32).tolist(),
        "zero_point": None if inputs.zero_point is None else np.asarray(inputs.zero_point, np.int32).tolist(),
        "max_magnitude": inputs.max_magnitude,
        "power_of_two": inputs.power_of_two,
    }


def read_inputs(entry: Settings, experts: int | None) -> InputQuantizer:
    """A stack of `experts` has a list wherever one matrix has a number."""

    def numbers(key: str, accepts: Callable[[Any], bool], expected: str, default: Any) -> Any:
        if experts is not None:
            accepts, expected = list_of(accepts, [experts]), f"a list with {expected} for each of {experts} experts"
        return entry.checked(key, accepts, expected, default)

    scheme = read_scheme(entry.section("scheme"))
    scale = numbers("scale", is_positive, "a finite, positive number", None if scheme.dynamic else REQUIRED)
    zero_point = numbers("zero_point", lambda n: is_integer(n) and abs(n) < 2**31, "an int32", None)
    return InputQuantizer(
        scheme,
        scale=None if scale is None else np.array(scale, np.float32),
        zero_point=None if zero_point is None else np.array(zero_point, np.int32),
        max_magnitude=entry.positive("max_magnitude", None),
        power_of_two=entry.choice("power_of_two", (False, True, "mx")),
    )
