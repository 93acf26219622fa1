"""How many drafts the next steps verify, from how many were accepted. It reads no clock, so that hosts plan alike."""

import array
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int32

from qjax.drafting.drafter import nbytes
from qjax.engine.request import Request
from qjax.engine.shapes import Shape, Sizes
from qjax.model import Decoder

MOST_DRAFTS = 15
LONGEST_HISTORY = 32768
_BATCHES, _MOST_ROWS = (1, 4, 16), 64
# Each further row of a mixture meets more experts.
_EXPERT_ROW_COST = 0.1
# However dear drafts seem, they go on while this share is accepted.
_ENOUGH_ACCEPTED = 0.5
_LEAST_GAIN = 1.05
# How much of a sequence's record is left after each round.
_MEMORY = 0.7
# Drafts are tried again once the text's last so many tokens have stood before, or else after so many tokens.
_LEAST_MATCH, _LEAST_REST = 4, 16
# They grow by these factors with each try in a row that gained fewer tokens than it is worth.
_MATCH_GROWTH, _REST_GROWTH, _WORTH_A_TRY = 4, 8, 8
# A try ends after so many rounds, if none of them has gained a token.
_LONGEST_IN_VAIN = 4


@dataclasses.dataclass
class Outlook:
    """How well drafts do for one request, and when they are worth another try.

    Attributes:
        resting_since: How many tokens it had when drafts were given up. None during a try.
        gained: The drafts accepted in the `rounds` of this try.
    """

    request: Request
    hits: float = 0.0
    misses: float = 0.0
    gained: int = 0
    rounds: int = 0
    failures: int = 0
    resting_since: int | None = -_LEAST_REST
    _text: bytearray = dataclasses.field(default_factory=bytearray)

    def record(self, accepted: int, drafts: int) -> None:
        """After a round that had room for so many `drafts`."""
        self.hits, self.misses = self.hits * _MEMORY + accepted, self.misses * _MEMORY + (accepted < drafts)
        self.gained, self.rounds, self.resting_since = self.gained + accepted, self.rounds + 1, None

    def acceptance(self, *, by_match: bool) -> float:
        """The chance that a draft is accepted, if those before it are."""
        if self.resting_since is not None:
            if by_match:
                text, match = self._tokens(), _LEAST_MATCH * _MATCH_GROWTH ** min(self.failures, 2)
                is_due = text.rfind(text[-4 * match :], 0, len(text) - 4) >= 0
            else:
                is_due = len(self.request.token_ids) - self.resting_since >= _LEAST_REST * _REST_GROWTH**self.failures
            if not is_due:
                return 0.0
            self.hits, self.misses = 4.0, 1.0
        return self.hits / (self.hits + self.misses) if self.gained or self.rounds < _LONGEST_IN_VAIN else 0.0

    def rest(self) -> None:
        if self.resting_since is None:
            self.failures = 0 if self.gained >= _WORTH_A_TRY else self.failures + 1
            self.gained, self.rounds, self.resting_since = 0, 0, len(self.request.token_ids)

    def latest(self, count: int) -> Int32[np.ndarray, " at_most_count"]:
        return np.frombuffer(self._tokens()[-4 * count :], np.int32)

    def _tokens(self) -> bytearray:
        """Four bytes each, which Python searches far more quickly than a list."""
        have, prompt = len(self._text) // 4, self.request.prompt_token_ids
        self._text += array.array("i", prompt[have:] + self.request.token_ids[max(have - len(prompt), 0) :])
        return self._text


@dataclasses.dataclass(frozen=True)
class Drafting:
    """The shapes of rounds, each with its cost in plain steps.

    Attributes:
        is_ready: Whether a shape may be launched. Asking starts its compile.
    """

    costs: dict[Shape, float]
    by_match: bool
    is_ready: Callable[[Shape, Sequence[Request]], bool] = lambda shape, requests: True

    @classmethod
    def of(cls, model: Decoder, count: int | None, sizes: Sizes, sequences: int) -> "Drafting":
        """For a model with its drafter, and at most `count` drafts."""
        drafter = model.drafter
        own, head, both = map(nbytes, (drafter, model.lm_head, model))
        row_cost, costs = sizes.row_cost + _EXPERT_ROW_COST * bool(model.config.num_experts), {}
        for batch in {min(batch, sequences) for batch in _BATCHES}:
            most = min(count or drafter.usual_count, drafter.most_count or MOST_DRAFTS, _MOST_ROWS // batch - 1)
            for drafts in {most, most // 2} - {0}:
                verifying = (1 + row_cost * (batch * (drafts + 1) - 1)) / (1 + row_cost * (batch - 1))
                cost = verifying + drafter.bytes_read(drafts, own, head) / (both - own)
                shape = Shape(batch, batch, steps=sizes.run_steps if sizes.runs else 1, drafts=drafts)
                costs[shape] = min(cost, 1 + _ENOUGH_ACCEPTED * drafts)
        return cls(dict(sorted(costs.items())), drafter.reads_tokens)

    def goes_on(self, outlooks: Sequence[Outlook]) -> bool:
        """Whether to launch more rounds before the last are read. A try in vain thus costs only one launch."""
        return any(each.gained for each in outlooks)

    def shape_for(self, outlooks: Sequence[Outlook]) -> Shape | None:
        """None if plain steps promise more."""
        batch = next((shape.tokens for shape in self.costs if shape.tokens >= len(outlooks)), None)
        if batch is None:
            return None
        chances = [each.acceptance(by_match=self.by_match) for each in outlooks]

        def gain(shape: Shape) -> float:
            tokens = sum(chance**index for chance in chances for index in range(shape.drafts + 1))
            return tokens / len(chances) / self.costs[shape]

        shapes = [shape for shape in self.costs if shape.tokens == batch]
        if gain(best := max(shapes, key=gain)) >= _LEAST_GAIN:
            if not self.by_match and all(each.failures and not each.gained for each in outlooks):
                best = shapes[0]  # Nothing speaks for this try, so it is the cheapest.
            return best if self.is_ready(best, [each.request for each in outlooks]) else None
        for each in outlooks:
            each.rest()
        return None
