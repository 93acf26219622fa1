"""Which part of a matrix a device holds under tensor parallelism."""

import dataclasses
import itertools
from typing import Any

import numpy as np
from jaxtyping import Int32

from checkpoints_convert import ModelConfig, spec
from pallas_kernels import QuantizedArray, ceil_div, concatenate_rows, slice_columns, slice_rows, take_rows

Order = Int32[np.ndarray, " size"]


def possible_counts(config: ModelConfig) -> list[int]:
    cuts = {tensor.cut for tensor in spec.tensors(config)}
    most = config.num_attention_heads or max(cut.pieces or 1 for cut in cuts)
    return [n for n in range(1, most + 1) if all(cut.allows(n) for cut in cuts)]


@dataclasses.dataclass(frozen=True)
class Shard:
    """Device `index` of `count` along the mesh's tensor `axis`. One device is the trivial case.

    Attributes:
        sections: The sizes of the runs of rows that are each shared out by themselves, if there are several.
    """

    index: int = 0
    count: int = 1
    sections: tuple[int, ...] = ()
    axis: str | None = None

    @property
    def axis_name(self) -> str | None:
        return self.axis if self.count > 1 else None

    def under(self, cut: spec.Cut) -> "Shard":
        """With more devices than there are parts, such as KV heads, neighbours hold the same one."""
        copies = self.count // cut.parts(self.count)
        return Shard(self.index // copies, self.count // copies, cut.sections)

    def indices(self, size: int, order: Order | None = None) -> Int32[np.ndarray, " share"]:
        """This device's run of `order`, or of 0 to `size`. Where the count does not divide, the last one repeats."""
        run = np.minimum(np.concatenate([np.arange(*each, dtype=np.int32) for each in self._runs(size)]), size - 1)
        return run if order is None else np.asarray(order, np.int32)[run]

    def rows(self, matrix: Any, order: Order | None = None) -> Any:
        """The rows that `indices` lists, of a `QuantizedArray` or of any array, such as a bias."""
        size = matrix.shape[0]
        if order is None and self.count == 1:
            return matrix
        if not isinstance(matrix, QuantizedArray):
            return matrix[self.indices(size, order)]
        if order is None:
            return concatenate_rows([slice_rows(matrix, *each) for each in self._runs(size)])
        return take_rows(matrix, self.indices(size, order))

    def experts(self, stack: Any, count: int) -> Any:
        """This device's run of a stack's `count` experts. Any past the last are filler, which no router chooses."""
        if self.count == 1:
            return stack
        start, stop = (bound * (stack.shape[0] // count) for bound in self._bounds(count))
        if isinstance(stack, QuantizedArray):
            return slice_rows(stack, start, stop)
        return stack[np.minimum(np.arange(start, stop), len(stack) - 1)]

    def columns(self, matrix: Any) -> Any:
        """This device's run of the columns as they are stored: with act-order, `indices` says which those are."""
        if self.count == 1:
            return matrix
        start, stop = self._bounds(matrix.shape[1])
        if not isinstance(matrix, QuantizedArray):
            return matrix[:, start:stop]
        return slice_columns(dataclasses.replace(matrix, column_order=None), start, stop)

    def _runs(self, size: int) -> list[tuple[int, int]]:
        edges = itertools.accumulate(self.sections or (size,), initial=0)
        return [self._bounds(stop - start, start) for start, stop in itertools.pairwise(edges)]

    def _bounds(self, size: int, start: int = 0) -> tuple[int, int]:
        share = ceil_div(size, self.count)
        return start + share * self.index, start + share * (self.index + 1)
