"""The tensors of a checkpoint's files, and an account of which have been used."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterable

import ml_dtypes  # noqa: F401 (teaches numpy the names "bfloat16" and "float8_e4m3fn")
import numpy as np
from jaxtyping import UInt8
from numpy.typing import ArrayLike

from checkpoints_convert.errors import CheckpointError, UnsupportedError, some_of

FLOAT_TYPES = ("float32", "float16", "bfloat16")


@dataclasses.dataclass(frozen=True, eq=False)
class RawTensor:
    """Memory-mapped bytes, and what the header says they are.

    Attributes:
        dtype: A numpy name or a GGUF block type.
        data: None if only the header was read.
        decode: Computes the values, where they are not simply `data` in row order.
    """

    name: str
    file: str
    dtype: str
    shape: tuple[int, ...]
    data: UInt8[np.ndarray, " bytes"] | None = dataclasses.field(repr=False)
    decode: Callable[[], np.ndarray] | None = None

    def __str__(self) -> str:
        return f"{self.file}: {self.name}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def derive(self, dtype: str, shape: tuple[int, ...], decode: Callable[[], np.ndarray]) -> "RawTensor":
        """Another form of this tensor, computed only when it is read. Errors name the stored one."""
        return dataclasses.replace(self, dtype=dtype, shape=shape, decode=decode)

    def entry(self, index: int) -> "RawTensor":
        """One entry along the first axis of a tensor of plain numbers."""
        part = dataclasses.replace(self, shape=self.shape[1:])
        if self.decode is not None:
            return dataclasses.replace(part, decode=lambda: self.array()[index])
        size = part.nbytes
        return part if self.data is None else dataclasses.replace(part, data=self.data[index * size :][:size])

    def outline(self) -> np.ndarray:
        """Zeros of this shape and type, which take no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def array(self) -> np.ndarray:
        """A view of the file where that is possible. Old writers leave data unaligned, which needs a copy."""
        assert self.data is not None
        if self.decode is not None:
            return self.decode().reshape(self.shape)
        return np.require(self.data.view(self.dtype).reshape(self.shape), requirements="A")

    def array_or(self, assumed: ArrayLike) -> np.ndarray:
        """For the few values that are checked on opening. An inspection of remote headers takes them on trust."""
        return np.full(self.shape, assumed) if self.data is None else self.array()


class TensorPool:
    """Hands out tensors with their type and shape checked, and finds those that nobody asked for."""

    def __init__(self, label: str, tensors: Iterable[RawTensor]) -> None:
        self.label = label
        self._tensors: dict[str, RawTensor] = {}
        for tensor in tensors:
            if tensor.name in self._tensors:
                raise CheckpointError(f"{tensor} is stored twice; it is also in {self._tensors[tensor.name].file}")
            self._tensors[tensor.name] = tensor
        self._unused = set(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def names(self) -> Collection[str]:
        return self._tensors.keys()

    @property
    def unused(self) -> Collection[str]:
        return self._unused

    def peek(self, name: str) -> RawTensor:
        if name not in self._tensors:
            raise CheckpointError(f"{self.label} has no tensor {name}, which its config calls for")
        return self._tensors[name]

    def put(self, name: str, tensor: RawTensor) -> None:
        """Add a tensor that is derived from those taken."""
        self._tensors[name] = dataclasses.replace(tensor, name=name)

    def spelling(self, *names: str) -> str:
        """The first of these names that is stored, or the first of all if none is."""
        return next((name for name in names if name in self), names[0])

    def take(self, name: str, shape: tuple[int, ...], dtypes: Collection[str] = FLOAT_TYPES) -> RawTensor:
        """The tensor, given exactly this shape. Writers differ on axes of size one, so those are ignored."""
        tensor = self.peek(name)
        if tensor.dtype not in dtypes:
            raise UnsupportedError(f"{tensor} is {tensor.dtype}, where qjax reads only {', '.join(dtypes)}")
        if squeezed(tensor.shape) != squeezed(shape):
            raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, but the config calls for {list(shape)}")
        self._unused.discard(name)
        return dataclasses.replace(tensor, shape=shape)

    def skip(self, pattern: str) -> None:
        """Account for the tensors whose whole name matches, without using them."""
        self._unused = {name for name in self._unused if not re.fullmatch(pattern, name)}

    def check_all_used(self) -> None:
        if self._unused:
            raise CheckpointError(f"{self.label} has tensors that its config does not explain: {some_of(self._unused)}")


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
