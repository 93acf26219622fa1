"""How the few-row kernels share a matmul among blocks: by weight rows, by tokens and along K."""

import dataclasses
import functools
import operator

from jaxtyping import Array, Shaped

from pallas_kernels.arrays.basics import ceil_div, round_up
from pallas_kernels.target import Target

WEIGHT_ROWS = 64
MOST_TOKENS = 128
# On Hopper. Up to here several streaming blocks share a multiprocessor, and `band_product` is no quicker.
FEW_TOKENS = 64
# A step of a block's activations, for each token, and of its weights at most.
_TOKEN_BYTES, _WEIGHT_BYTES = 512, 24 * 1024


def most_tokens(target: Target) -> int:
    """In a block. On `mma`, whose operands all lie in registers, half as many at most, as two stages have room for."""
    fitting = (target.shared_bytes // 2 - _WEIGHT_BYTES) // _TOKEN_BYTES
    return MOST_TOKENS if target.is_hopper else min(MOST_TOKENS // 2, 1 << fitting.bit_length() - 1)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A block multiplies 64 weight rows by `tokens` activation rows, over one of `splits` runs of steps."""

    tokens: int
    token_tiles: int
    splits: int
    stages: int

    @classmethod
    def of(cls, tokens: int, rows: int, steps: int, target: Target) -> "Plan":
        token_tiles = ceil_div(tokens, most_tokens(target))
        tile = round_up(ceil_div(tokens, token_tiles), 8)
        # Wide token tiles leave shared memory for fewer blocks, and make partial sums dear.
        crowding = tile * (Target.H100.shared_bytes // target.shared_bytes)
        resident = target.multiprocessors * (4 if crowding <= 16 else 2 if crowding <= 64 else 1)
        splits = max(1, min(resident // (token_tiles * rows // WEIGHT_ROWS), steps // 2, 8))
        return cls(tile, token_tiles, splits, stages=min(2, ceil_div(steps, splits)))

    @property
    def padded_tokens(self) -> int:
        return self.tokens * self.token_tiles


def sum_splits(partial: Shaped[Array, "splits M N"], tokens: int, rows: int) -> Shaped[Array, "tokens rows"]:
    """Written as additions, which XLA folds into whatever comes next, where a reduction would be its own launch."""
    return functools.reduce(operator.add, (part[:tokens, :rows] for part in partial))
