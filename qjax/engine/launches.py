"""Work that has been handed to the device, and what comes back from it."""

import concurrent.futures
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, UInt32

from qjax.engine import steps
from qjax.engine.lines import Line
from qjax.engine.request import Request
from qjax.engine.scheduler import Slot, Span, Work

Masks = Callable[[list[Request]], UInt32[np.ndarray, "rows words"]]


class Wanted(NamedTuple):
    """The rows of a launch's logits: first a single token's or a chunk's last for each span, or all of a scored chunk.

    Attributes:
        slots: The slot that each chooses a token for. None if it only tells whether the logits are finite, or scores.
        steps: How many tokens that slot's completion has before it.
    """

    slots: list[Slot | None]
    steps: list[int]
    forced: list[int]
    num_top: int


@dataclasses.dataclass
class Launch:
    """A step that the device may still be working on. It has no `report` until its tokens are being chosen."""

    work: Work
    wanted: Wanted
    branch: int
    forward: concurrent.futures.Future[Any] | None = None  # if another thread launches it
    report: Array | np.ndarray | None = None
    first_step: int = 0  # those before it have been read already

    def choices(self) -> Any:
        """Waits for the step. A `Choice` of host arrays, with the steps in front."""
        return steps.read_choice(np.asarray(self.report)[self.first_step :, : len(self.wanted.slots)].copy())

    def guide(self, line: Line, masks: Masks, read: Callable[["Launch"], None], gives_way: Callable[[], bool]) -> Any:
        """Sees a guided run through, and gives its results. It has all steps but the last `read` as they come."""
        assert self.forward is not None
        (shape, spans, *_), index = self.work, 0
        while live := [span for span in spans if not span.slot.request.done]:
            may_stop = (index + 1) % shape.steps == 0
            stops = may_stop and (gives_way() or any(start + index + 1 >= stop for _, start, stop in live))
            line.answer(masks([span.slot.request for span in spans]), stops)
            if not index:
                line.listen(self.forward)  # The first step has nothing to tell.
            if stops:
                break
            report = line.listen(self.forward).reshape(1, shape.tokens, -1)
            read(Launch(self._step(index), self.wanted, self.branch, report=report))
            index += 1
        line.close()
        self.work, self.first_step = self._step(index), shape.steps - 1
        return self.forward.result()

    def _step(self, index: int) -> Work:
        def own(span: Span) -> Span:
            return Span(span.slot, min(span.start + index, span.stop), min(span.start + index + 1, span.stop))

        return self.work._replace(singles=list(map(own, self.work.singles)))
