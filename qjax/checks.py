"""Checks of arguments. Each returns the value as a plain Python type, or raises a ValueError that names the option."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def refusal(name: str, expected: str, value: object) -> ValueError:
    return ValueError(f"{name} must be {expected}, got {reprlib.repr(value)}.")


def plain(value: Any) -> Any:
    """NumPy and JAX arrays and scalars as Python lists and numbers. Anything else is returned as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def flag(name: str, value: object) -> bool:
    if not isinstance(plain(value), bool):
        raise refusal(name, "True or False", value)
    return bool(value)


def integer(name: str, value: Any, *, minimum: int | None = None) -> int:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int):
        raise refusal(name, "an integer", value)
    if minimum is not None and value < minimum:
        raise refusal(name, f"at least {minimum}", value)
    return value


def optional_integer(name: str, value: object, *, minimum: int) -> int | None:
    return None if value is None else integer(name, value, minimum=minimum)


def number(
    name: str, value: Any, *, above: float = -math.inf, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) <= _FLOAT32_MAX:
        raise refusal(name, "a finite number", value)
    result = float(value)
    if result <= above:
        raise refusal(name, f"above {above}", value)
    if result < minimum:
        raise refusal(name, f"at least {minimum}", value)
    if result > maximum:
        raise refusal(name, f"at most {maximum}", value)
    return result


def token_ids(name: str, values: Any, vocab_size: int) -> list[int]:
    values = plain(values)
    if not (is_list(values) or isinstance(values, set | frozenset)):
        raise refusal(name, "a list of token ids", values)
    ids = [value if type(value) is int else integer(f"Each token id in {name}", value) for value in values]
    for token_id in ids:
        if not 0 <= token_id < vocab_size:
            raise ValueError(f"Token id {token_id} in {name} is out of range: ids run from 0 to {vocab_size - 1}.")
    return ids
