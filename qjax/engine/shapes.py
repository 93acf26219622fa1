"""The few shapes that steps are padded to. Each compiles the whole model, so padding is traded against their number."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from pallas_kernels import PAGE_SIZE, STRIP, pages_for, round_up
from qjax.model.banks import Room

# Reading the weights for one more step costs about as much as so many tokens. Less, if decoding reads them anyway.
_STEP_TOKENS, _SHARED_STEP_TOKENS = 192, 64
# The next launch cannot overlap a guided run, so those are long.
MOST_GUIDED_STEPS = 64


class Shape(NamedTuple):
    """One compiled program. It takes so many `tokens`, and gives logits for the `wanted` of them.

    Attributes:
        steps: More than 1 is a run, in which the program chooses tokens by itself and feeds them back.
        pages: The width of its tables, if they are narrower than the longest context.
        room: That of its banks, if some of its tokens have adapters.
        drafts: Each step is a round, in which every token is followed by so many.
        is_guided: A run that asks the host for each step's masks, and makes its `steps` again until told to stop.
    """

    tokens: int
    wanted: int
    has_chunks: bool = False
    steps: int = 1
    pages: int | None = None
    room: Room | None = None
    drafts: int = 0
    is_guided: bool = False

    @property
    def chooses(self) -> bool:
        """Whether it chooses tokens by itself."""
        return self.steps > 1 or self.drafts > 0

    def __str__(self) -> str:
        if self.room is not None:
            return f"{self._replace(room=None)}, with adapters"
        if self.has_chunks:
            return f"a step of {self.tokens} tokens"
        context = f", context {self.pages * PAGE_SIZE}" if self.pages else ""
        drafts = f", {self.drafts} drafts" if self.drafts else ""
        steps = ", with constraints" if self.is_guided else f", {self.steps} steps" if self.steps > 1 else ""
        return f"decoding, batch {self.tokens}{context}{drafts}{steps}"


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What suits a kind of device.

    Attributes:
        batches: Of single steps of decoding. Larger ones double, as larger `chunks` do.
        runs: Batches that are launched `run_steps` at a time, since a launch takes the host as long as such a step.
        lone_steps: In place of that for a batch of one.
        guided: The same for batches with constraints.
        streaming: The most tokens in a step while someone watches a completion that is in it.
        choices: The batches for which the sampler is compiled.
        lone_pages: Narrower tables for a sequence that decodes alone, each with programs of its own.
        row_cost: What each further token adds to the time of a lone one's step, as a share of that.
    """

    batches: tuple[int, ...]
    chunks: tuple[int, ...]
    streaming: int
    scoring: int
    choices: tuple[int, ...]
    runs: tuple[int, ...] = ()
    guided: tuple[int, ...] = ()
    run_steps: int = 4
    lone_steps: int | None = None
    lone_pages: tuple[int, ...] = ()
    row_cost: float = 0.3


HOST_SIZES = Sizes(batches=(1, 4, 16), chunks=(64, 128, 256, 512), streaming=256, scoring=128, choices=(1, 8))
ACCELERATOR_SIZES = Sizes(
    batches=(1, 32, 256),
    chunks=(128, 256, 512, 1024, 2048, 4096),
    streaming=512,
    scoring=256,
    choices=(8, 32, 128),
    runs=(1, 8, 32, 64, 128),
    guided=(1, 32),
    row_cost=0.02,
)
SMALL_CARD_SIZES = dataclasses.replace(ACCELERATOR_SIZES, chunks=(128, 256, 512))


class Shapes:
    """Every shape for at most so many `sequences`, of up to `context` tokens each."""

    def __init__(self, sizes: Sizes, sequences: int, context: int) -> None:
        def up_to(listed: Sequence[int], most: int) -> list[int]:
            return [size for size in listed if size < most] + [most]

        def doubled(listed: Sequence[int], least: int) -> Sequence[int]:
            return listed if listed[-1] >= least else doubled([*listed, 2 * listed[-1]], least)

        singles = round_up(sequences, STRIP)
        chunks = doubled(sizes.chunks, 2 * singles)
        largest = next(
            (size for size in chunks if size >= sequences * pages_for(context) * PAGE_SIZE + singles), chunks[-1]
        )
        self._streaming = sizes.streaming
        self.batches = [Shape(size, size) for size in up_to(doubled(sizes.batches, sequences), sequences)]
        runs, guided = (up_to(each, min(sequences, each[-1])) if each else [] for each in (sizes.runs, sizes.guided))
        self.runs = [Shape(size, size, steps=(size == 1 and sizes.lone_steps) or sizes.run_steps) for size in runs]
        self.guided = [Shape(size, size, steps=sizes.run_steps, is_guided=True) for size in guided]
        self.mixed = [Shape(size, min(size, sequences), True) for size in up_to(chunks, largest)]
        self.scoring = Shape(sizes.scoring, sizes.scoring, True)
        self._lone_pages = [pages for pages in sizes.lone_pages if pages < pages_for(context)]
        self.choices = tuple(up_to(sizes.choices, sequences))

    @property
    def all(self) -> list[Shape]:
        """All but those that only long lists of log-probabilities need. Those of a first answer come first."""
        first = self.mixed[0], self.to_decode(1, 1, may_run=True)
        masked = [
            *self.guided,
            *(each for each in self.batches if all(each.tokens > run.tokens for run in self.guided)),
        ]
        lone = [shape._replace(pages=n) for shape in (*self.runs[:1], masked[0]) for n in self._lone_pages]
        return list(dict.fromkeys([*first, *self.mixed, *self.runs, self.scoring, *reversed(masked), *lone]))

    def to_decode(self, count: int, cached: int, *, may_run: bool, has_masks: bool = False) -> Shape:
        """For so many sequences, of which the first has so many tokens `cached`."""
        runs = [] if not may_run else self.guided if has_masks else self.runs
        shape = next(shape for shape in [*runs, *self.batches] if shape.tokens >= count)
        needed = pages_for(cached + (MOST_GUIDED_STEPS if shape.is_guided else shape.steps))
        narrow = (pages for pages in self._lone_pages if count == 1 and pages >= needed)
        return shape._replace(pages=next(narrow, None))

    def to_prefill(self, singles: int, pending: int, *, is_watched: bool) -> Shape:
        """The next of the steps that soonest take `pending` tokens of chunks, each beside so many single tokens."""
        taken = round_up(singles, STRIP)
        most = max(self._streaming, 2 * taken) if is_watched else self.mixed[-1].tokens
        roomy = [shape for shape in self.mixed if shape.tokens > taken]
        shapes = {shape.tokens - taken: shape for shape in roomy if shape.tokens <= most or shape is roomy[0]}
        if pending >= max(shapes):
            return shapes[max(shapes)]
        return shapes[_cheapest(pending, tuple(shapes), _SHARED_STEP_TOKENS if singles else _STEP_TOKENS)[1]]


@functools.lru_cache(maxsize=4096)
def _cheapest(tokens: int, rooms: tuple[int, ...], overhead: int) -> tuple[int, int]:
    """The least cost of steps with room for these tokens, and the largest room that they can start with."""
    if tokens <= 0:
        return 0, 0
    options = ((room + overhead + _cheapest(tokens - room, rooms, overhead)[0], room) for room in reversed(rooms))
    return min(options, key=lambda option: option[0])
