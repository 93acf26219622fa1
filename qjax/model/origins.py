"""Where each of a checkpoint's tensors lies in a model, and what fusing, cutting and laying it out would lose."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
from flax import nnx

from checkpoints_convert import Sparsity, StoredTensor, spec
from pallas_kernels import QuantizedArray, Scheme
from qjax.model.linear import Weight

Place = tuple[str | int, ...]


@dataclasses.dataclass(frozen=True)
class Origin:
    """`scheme` is None for float weights.

    Attributes:
        source: Its stored form, such as "Q4_K".
        blocks: Those of its grids.
        dtypes: That of float weights, or those of the factors of the scale.
        no_kernel: Why it is not on a kernel, if it is not.
        place: The attributes and indices that lead from the model to what holds it.
        index: Which of that holder's tensors it is.
    """

    tensor: spec.Tensor
    source: str
    sparsity: Sparsity | None
    scheme: Scheme | None
    blocks: tuple[tuple[int, int], ...]
    nbytes: int
    dtypes: tuple[np.dtype, ...]
    no_kernel: str | None = None
    place: Place = ()
    index: int = 0

    @classmethod
    def of(cls, tensor: spec.Tensor, weight: Weight, stored: StoredTensor, source: str) -> "Origin":
        if not isinstance(weight, QuantizedArray):
            return cls(tensor, source, stored.sparsity, None, (), weight.size * weight.dtype.itemsize, (weight.dtype,))
        blocks = tuple(grid.block for grid in weight.grids)
        dtypes = tuple(grid.values.dtype for grid in weight.scale)
        return cls(tensor, source, stored.sparsity, weight.scheme, blocks, weight.nbytes, dtypes)

    def holder(self, model: object) -> Any:
        def enter(node: Any, key: str | int) -> Any:
            return node[key] if isinstance(key, int) else getattr(node, key)

        return functools.reduce(enter, self.place, model)


class Loaded(Protocol):
    """A module that knows where each of its checkpoint's tensors lies."""

    config: Any
    dtype: np.dtype
    origins: tuple[Origin, ...]


def places_in(node: object, place: Place = ()) -> Iterator[tuple[int, Place]]:
    """The `id` and place of all that a module holds, so that no module need list its tensors."""
    yield id(node), place
    if isinstance(node, nnx.List | tuple):
        for index, child in enumerate(node):
            yield from places_in(child, (*place, index))
    elif isinstance(node, nnx.Module):
        for name, child in vars(node).items():
            yield from places_in(child, (*place, name))
