"""How one token's matmul is shared among blocks, of which each multiprocessor gets one."""

import dataclasses
import itertools

from pallas_kernels.arrays import ceil_div
from pallas_kernels.matmul.word_layout import STEP

WARPGROUPS = 4
# Whoever reads the result reads every split of it.
MOST_SPLITS = 2
# Each tile of a block keeps its sums in shared memory until the end.
MOST_TILES = 32
MOST_STAGES = 2


@dataclasses.dataclass(frozen=True)
class Plan:
    """A block takes `tiles` tiles of 64 weight rows over `steps` steps of K, which its warpgroups divide."""

    tiles: int
    steps: int
    splits: int
    stages: int

    @classmethod
    def choices(cls, tiles: int, steps: int, multiprocessors: int) -> list["Plan"]:
        """The quickest first."""

        def split_in(splits: int, stages: int) -> "Plan":
            share = ceil_div(steps, splits)
            splits = ceil_div(steps, share)
            return cls(min(ceil_div(tiles, multiprocessors // splits), MOST_TILES), share, splits, stages)

        def cost(plan: "Plan") -> tuple[bool, int]:
            waves = ceil_div(ceil_div(tiles, plan.tiles) * plan.splits, multiprocessors)
            return plan.stages == 1, waves * plan.tiles * plan.steps_each

        counts = itertools.product(range(1, MOST_SPLITS + 1), range(MOST_STAGES, 0, -1))
        return sorted(itertools.starmap(split_in, counts), key=cost)

    @property
    def steps_each(self) -> int:
        return ceil_div(self.steps, WARPGROUPS)


def chunk_for(width: int) -> int:
    """The columns that a warpgroup loads at once: four for each thread, or else two."""
    return 2 * STEP if width % (2 * STEP) == 0 else STEP
