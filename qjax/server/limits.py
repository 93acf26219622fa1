"""What one request, or one client, may ask of the server."""

import dataclasses

MAX_N = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits that have flags.

    Attributes:
        max_queue_length: Completions that may be in the server besides the `max_num_seqs` that can run.
        stall_timeout: Seconds for which a client may send nothing of its body, or read nothing of its answer.
    """

    max_body_bytes: int = 4 * 2**20
    max_queue_length: int = 1024
    stall_timeout: float = 30.0
