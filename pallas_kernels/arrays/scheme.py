"""How a tensor is quantized, in the words that checkpoints use."""

import dataclasses
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np

NumberType = Literal["int", "float"]
Strategy = Literal["tensor", "channel", "group", "block", "token"]


@dataclasses.dataclass(frozen=True)
class Scheme:
    """The codes' type and the part of a matrix that shares one scale.

    Attributes:
        bits: 1 to 8 for integers. Floats are 8-bit e4m3 or 4-bit e2m1.
        type: "int" or "float".
        strategy: One scale per "tensor", per row ("channel" for weights, "token" for activations),
            per `group_size` columns of a row ("group"), or per `block_size` rows by columns ("block").
        symmetric: False if there is a zero point or an offset.
        dynamic: True if the scale is computed from each input, not stored.
    """

    bits: int = 8
    type: NumberType = "int"
    strategy: Strategy = "channel"
    group_size: int | None = None
    block_size: tuple[int, int] | None = None
    symmetric: bool = True
    dynamic: bool = False

    def __post_init__(self) -> None:
        if self.type not in get_args(NumberType):
            raise ValueError(f"type must be 'int' or 'float', not {self.type!r}")
        if self.strategy not in get_args(Strategy):
            raise ValueError(f"strategy must be one of {get_args(Strategy)}, not {self.strategy!r}")
        if any(flag not in (True, False) for flag in (self.symmetric, self.dynamic)):
            raise ValueError(f"symmetric and dynamic must be True or False, not {self.symmetric!r}, {self.dynamic!r}")
        if not is_positive_integer(self.bits) or self.bits not in (range(1, 9) if self.type == "int" else (4, 8)):
            raise ValueError(
                f"bits must be 1 to 8 for 'int' and 4 or 8 for 'float', not {self.bits!r} for {self.type!r}"
            )
        if self.type == "float" and not self.symmetric:
            raise ValueError("a 'float' scheme has no zero point, so it must be symmetric")
        self._check_sizes("group", None if self.group_size is None else (self.group_size,), count=1)
        self._check_sizes("block", self.block_size, count=2)
        if self.block_size is not None:
            object.__setattr__(self, "block_size", tuple(self.block_size))  # a list would not hash

    def _check_sizes(self, strategy: str, sizes: tuple[int, ...] | None, count: int) -> None:
        name = f"{strategy}_size"
        if (sizes is None) == (self.strategy == strategy):
            raise ValueError(
                f"{name} is needed by strategy {strategy!r} and by no other; "
                f"got strategy={self.strategy!r} and {name}={getattr(self, name)!r}"
            )
        if sizes is not None and (np.shape(sizes) != (count,) or not all(is_positive_integer(n) for n in sizes)):
            expected = "a positive integer" if count == 1 else "two positive integers"
            raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")

    @property
    def dtype(self) -> np.dtype:
        """The type that holds one unpacked code."""
        if self.type == "int":
            return np.dtype(np.int8)
        return np.dtype(jnp.float8_e4m3fn if self.bits == 8 else jnp.float4_e2m1fn)

    @property
    def code_range(self) -> tuple[int, int]:
        """The least and the greatest code."""
        if self.type == "int":
            return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1
        return (-448, 448) if self.bits == 8 else (-6, 6)

    def block(self, shape: tuple[int, int]) -> tuple[int, int]:
        """The rows and columns that one scale covers in a matrix of this shape."""
        if self.block_size is not None:
            return self.block_size
        return shape if self.strategy == "tensor" else (1, self.group_size or shape[1])


def is_positive_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and bool(value > 0)
