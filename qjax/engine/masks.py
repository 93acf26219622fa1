"""Asks a step's constraints which tokens they allow, while the device works out the logits."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, UInt32

from qjax.engine.request import Request


def allowed_tokens(
    requests: Sequence[Request | None], shape: tuple[int, int], num_tokens: int
) -> UInt32[np.ndarray, "rows words"]:
    """A request whose constraint fails ends, and the others go on."""
    live = [
        (row, each, each.constraint) for row, each in enumerate(requests) if each and each.constraint and not each.done
    ]
    if grammars := [grammar for *_, each in live if (grammar := getattr(each, "grammar", None))]:
        grammars[0].work_ahead(grammars)
    allowed = np.full(shape, 2**32 - 1, np.uint32)
    for row, request, constraint in live:
        try:
            allowed[row] = _checked_mask(constraint.allowed(), shape[1])
        except Exception as error:
            request.fail(f"The constraint on this completion failed: {error!r}")
    for row in np.flatnonzero(_are_empty(allowed[: len(requests)], num_tokens)).tolist():
        allowed[row] = 2**32 - 1
        if failed := requests[row]:
            failed.fail("The constraint on this completion failed: no token is allowed.")
    return allowed


def _checked_mask(mask: UInt32[np.ndarray, " words"], num_words: int) -> UInt32[np.ndarray, " words"]:
    if mask.shape != (num_words,) or mask.dtype != np.uint32:
        raise ValueError(f"allowed() must give uint32[{num_words}], not {mask.dtype}{list(mask.shape)}")
    return mask


def _are_empty(masks: UInt32[np.ndarray, "rows words"], num_tokens: int) -> Bool[np.ndarray, " rows"]:
    """NumPy finds a maximum several times sooner than `any`."""
    whole, rest = divmod(num_tokens, 32)
    return (masks[:, :whole].max(axis=1, initial=0) | (masks[:, whole] % 2**rest if rest else 0)) == 0
