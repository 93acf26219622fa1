"""What a checkpoint said of a linear layer, which fusing, cutting and laying it out would lose."""

import dataclasses

from checkpoints_convert import Sparsity, StoredTensor
from pallas_kernels import QuantizedArray, Scheme
from qjax.model.linear import Weight


@dataclasses.dataclass(frozen=True)
class Origin:
    """`scheme` is None for float weights.

    Attributes:
        source: Its stored form, such as "Q4_K".
        blocks: Those of its grids.
        no_kernel: Why it is not on a kernel, if it is not.
    """

    source: str
    sparsity: Sparsity | None
    scheme: Scheme | None
    blocks: tuple[tuple[int, int], ...]
    shape: tuple[int, ...]
    nbytes: int
    no_kernel: str | None = None

    @classmethod
    def of(cls, weight: Weight, stored: StoredTensor, source: str) -> "Origin":
        if not isinstance(weight, QuantizedArray):
            return cls(source, stored.sparsity, None, (), weight.shape, weight.size * weight.dtype.itemsize)
        blocks = tuple(grid.block for grid in weight.grids)
        return cls(source, stored.sparsity, weight.scheme, blocks, weight.shape, weight.nbytes)
