"""Asks a step's constraints which tokens they allow, while the device works out the logits."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt32

from qjax.engine.request import Request


def allowed_tokens(
    requests: Sequence[Request | None], shape: tuple[int, int], num_tokens: int
) -> UInt32[np.ndarray, "rows words"]:
    """A request whose constraint fails ends, and the others go on."""
    allowed = np.full(shape, 2**32 - 1, np.uint32)
    constraints = [each.constraint for each in requests if each and not each.done]
    if grammars := [grammar for each in constraints if (grammar := getattr(each, "grammar", None))]:
        grammars[0].work_ahead(grammars)
    for row, request in enumerate(requests):
        if request and request.constraint and not request.done:
            try:
                allowed[row] = _checked_mask(request.constraint.allowed(), shape[1], num_tokens)
            except Exception as error:
                request.fail(f"The constraint on this completion failed: {error!r}")
    return allowed


def _checked_mask(mask: UInt32[np.ndarray, " words"], num_words: int, num_tokens: int) -> UInt32[np.ndarray, " words"]:
    if mask.shape != (num_words,) or mask.dtype != np.uint32:
        raise ValueError(f"allowed() must give uint32[{num_words}], not {mask.dtype}{list(mask.shape)}")
    whole, rest = divmod(num_tokens, 32)
    if not (mask[:whole].any() or (rest and int(mask[whole]) % 2**rest)):
        raise ValueError("no token is allowed")
    return mask
