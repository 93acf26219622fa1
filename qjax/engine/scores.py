"""The probabilities that the engine gives to the tokens of a text."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Float32, Int32

from qjax.engine.engine import Engine
from qjax.engine.request import ScoringRequest
from qjax.weights.banks import HostAdapter


@dataclasses.dataclass(frozen=True, eq=False)
class Score:
    """Entry `i` of each array is for `token_ids[i + 1]`, since nothing predicts the first token.

    Attributes:
        logprobs: The natural logarithm of each token's probability, given those before it.
        top_ids: The `top_k` likeliest tokens at each place, best first.
        perplexity: `exp(-mean(logprobs))`.
    """

    token_ids: list[int]
    logprobs: Float32[np.ndarray, " T-1"]
    top_ids: Int32[np.ndarray, "T-1 top_k"]
    top_logprobs: Float32[np.ndarray, "T-1 top_k"]
    perplexity: float


def score_all(
    engine: Engine, batch: Sequence[list[int]], top_k: int, adapters: Sequence[HostAdapter | None] | None = None
) -> list[Score]:
    """Scores in the engine's own cache, taking turns with whatever it is generating."""
    pairs = zip(batch, adapters or [None] * len(batch), strict=True)
    requests = [ScoringRequest(prompt_token_ids=token_ids, top_k=top_k, adapter=each) for token_ids, each in pairs]
    engine.run(requests)
    results = [(request.prompt_token_ids, *request.scores()) for request in requests]
    return [Score(ids, logprobs, top_ids, top, perplexity(logprobs)) for ids, logprobs, top_ids, top in results]


def perplexity(logprobs: Float[np.ndarray, " T"]) -> float:
    if np.isnan(logprobs).any():
        raise ValueError(
            "The logits are not finite. In float16 the activations may overflow: load the model with "
            "dtype='bfloat16'. Otherwise look for NaN or infinity in its weights and scales."
        )
    with np.errstate(over="ignore"):
        return float(np.exp(-logprobs.mean(dtype=np.float64)))
