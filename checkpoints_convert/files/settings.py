"""Checked access to the keys of a config file or of GGUF metadata."""

import contextlib
import dataclasses
import math
import reprlib
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from typing import Any

from checkpoints_convert.errors import CheckpointError, UnsupportedError

REQUIRED: Any = object()


@dataclasses.dataclass(frozen=True)
class Settings:
    """A mapping whose errors name the file and the key. A null value counts as absent."""

    values: Mapping[str, Any]
    file: str
    prefix: str = ""

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def over(self, defaults: Mapping[str, Any]) -> "Settings":
        """With `defaults` for the keys that are left out. An explicit null stays."""
        return dataclasses.replace(self, values={**defaults, **self.values})

    def updated(self, changes: Mapping[str, Any]) -> "Settings":
        return dataclasses.replace(self, values={**self.values, **changes})

    def filled_from(self, other: "Settings") -> "Settings":
        """With the values of `other` for the keys that are left out or null."""
        stated = {key: value for key, value in self.values.items() if value is not None}
        return dataclasses.replace(self, values={**other.values, **stated})

    def checked(self, key: str, accepts: Callable[[Any], bool], expected: str, default: Any = REQUIRED) -> Any:
        if key not in self:
            if default is REQUIRED:
                raise CheckpointError(f"{self.file} has no {self.prefix}{key}")
            return default
        if not accepts(self.values[key]):
            raise self.invalid(key, expected)
        return self.values[key]

    def count(self, key: str, default: Any = REQUIRED) -> int:
        return self.checked(key, is_count, "a positive integer", default)

    def count_or_0(self, key: str) -> int:
        return self.count(key) if self.get(key) else 0

    def positive(self, key: str, default: Any = REQUIRED) -> float:
        return self.checked(key, is_positive, "a finite, positive number", default)

    def unless_zero(self, key: str) -> float | None:
        return self.positive(key) if self.get(key) else None

    def flag(self, key: str, default: Any = REQUIRED) -> bool:
        return self.checked(key, lambda value: isinstance(value, bool), "true or false", default)

    def text(self, key: str, default: Any = REQUIRED) -> str:
        return self.checked(key, lambda value: isinstance(value, str), "a string", default)

    def texts(self, key: str, default: Any = REQUIRED) -> list[str]:
        return self.checked(key, list_of(lambda entry: isinstance(entry, str)), "a list of strings", default)

    def pair(self, key: str, default: Any = REQUIRED) -> tuple[int, int]:
        sizes = self.checked(key, list_of(is_count, [2]), "two positive integers", default)
        return sizes and tuple(sizes)

    def choice(self, key: str, options: tuple[Any, ...], default: Any = REQUIRED) -> Any:
        """A value that qjax can run. Any other is taken to be sound, but unsupported."""
        value = self.checked(key, lambda _: True, "", default)
        if value not in options:
            raise self.unsupported(key, f"qjax supports only {', '.join(map(repr, options))}")
        return value

    def refuse_changed(self, neutral_values: Mapping[str, Any]) -> None:
        for key, neutral in neutral_values.items():
            if self.get(key) not in (None, neutral):
                raise self.unsupported(key, "this changes the model's arithmetic in a way that qjax does not implement")

    def refuse_unknown(self, known: Collection[str], allowed: Mapping[str, tuple[Any, ...]] | None = None) -> None:
        """Every key that says anything must be `known`, or have one of its `allowed` values."""
        for key, value in self.values.items():
            if allowed and key in allowed and key in self:
                self.choice(key, allowed[key])
            elif key not in known and value not in (None, {}, []):
                raise self.unsupported(key, "qjax does not implement this key, which may change the arithmetic")

    def section(self, key: str) -> "Settings":
        """The object under `key`, empty if there is none."""
        values = self.checked(key, lambda value: isinstance(value, dict), "an object", {})
        return Settings(values, self.file, f"{self.prefix}{key}.")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """For making a value that checks itself from these keys."""
        try:
            yield
        except ValueError as error:
            place = f"in {self.prefix.rstrip('.')}, " if self.prefix else ""
            raise CheckpointError(f"{self.file}: {place}{error}") from error

    def invalid(self, key: str, expected: str) -> CheckpointError:
        return CheckpointError(f"{self._found(key)}, but must be {expected}")

    def unsupported(self, key: str, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{self._found(key)}; {reason}")

    def _found(self, key: str) -> str:
        return f"{self.file}: {self.prefix}{key} is {reprlib.repr(self.get(key))}"


def is_integer(value: Any) -> bool:
    """JSON's integers have no limit, but beyond 64 bits they would overflow later."""
    return isinstance(value, int) and not isinstance(value, bool) and value.bit_length() <= 64


def is_number(value: Any) -> bool:
    return is_integer(value) or (isinstance(value, float) and math.isfinite(value))


def is_index(value: Any) -> bool:
    return is_integer(value) and value >= 0


def is_count(value: Any) -> bool:
    return is_integer(value) and value > 0


def is_positive(value: Any) -> bool:
    return is_number(value) and value > 0


def list_of(accepts: Callable[[Any], bool], lengths: Container[int] = range(2**62)) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and len(value) in lengths and all(map(accepts, value))
