"""Asks a step's constraints which tokens they allow, while the device works out the logits."""

import concurrent.futures
from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt32

from qjax.engine.request import Request

# A grammar's mask takes from microseconds to milliseconds, without the GIL. Waking a thread costs as much as a few.
_MOST_THREADS, _MASKS_FOR_A_THREAD = 8, 4
_threads = concurrent.futures.ThreadPoolExecutor(_MOST_THREADS - 1, thread_name_prefix="qjax-masks")


def allowed_tokens(
    requests: Sequence[Request | None], shape: tuple[int, int], num_tokens: int
) -> UInt32[np.ndarray, "rows words"]:
    """A request whose constraint fails ends, and the others go on."""
    allowed, errors = np.full(shape, 2**32 - 1, np.uint32), []
    rows = [
        (row, each, each.constraint) for row, each in enumerate(requests) if each and each.constraint and not each.done
    ]
    unclaimed = iter(rows)

    def fill() -> None:
        for row, request, constraint in unclaimed:
            try:
                allowed[row] = _checked_mask(constraint.allowed(), shape[1], num_tokens)
            except Exception as error:
                errors.append((request, error))

    others = [_threads.submit(fill) for _ in range(min(len(rows) // _MASKS_FOR_A_THREAD, _MOST_THREADS) - 1)]
    try:
        fill()
    finally:
        concurrent.futures.wait([each for each in others if not each.cancel()])
    for request, error in errors:
        request.fail(f"The constraint on this completion failed: {error!r}")
    return allowed


def _checked_mask(mask: UInt32[np.ndarray, " words"], num_words: int, num_tokens: int) -> UInt32[np.ndarray, " words"]:
    if mask.shape != (num_words,) or mask.dtype != np.uint32:
        raise ValueError(f"allowed() must give uint32[{num_words}], not {mask.dtype}{list(mask.shape)}")
    whole, rest = divmod(num_tokens, 32)
    if not (mask[:whole].any() or (rest and int(mask[whole]) % 2**rest)):
        raise ValueError("no token is allowed")
    return mask
