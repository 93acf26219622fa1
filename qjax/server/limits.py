"""What one request, or one client, may ask of the server."""

import dataclasses

MAX_N = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 16
MAX_STOP_LENGTH = 256
MAX_FIELDS = 256
# Of a field's name, as errors and the log show it, and of a namespace of tools.
MAX_NAME_LENGTH = 100
MAX_ADAPTER_NAME_LENGTH = 256
MAX_PATH_LENGTH = 4096
MAX_LOGGED_NAMES = 256
MAX_DETOKENIZED = 2**17
PING_SECONDS = 15.0
MAX_UNREAD_TOKENS = 2**18
MAX_CONNECTIONS = 4096
MIN_BYTES_PER_SECOND = 16 * 2**10
# The bodies in the server may add up to this many of the largest. One of `SMALL_BODY_BYTES` is let in even so.
MAX_HELD_BODIES = 64
SMALL_BODY_BYTES = 64 * 2**10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits that have flags.

    Attributes:
        max_answer_entries: The echoed tokens and the log-probabilities in one answer, over all its choices.
        max_queue_length: Completions that may be in the server besides the `max_num_seqs` that can run.
        stall_timeout: Seconds that a client has for its headers, may lag with its body, or may read nothing.
        drain_timeout: Seconds that requests have to finish once the server is told to stop.
    """

    max_body_bytes: int = 4 * 2**20
    max_answer_entries: int = 2_000_000
    max_queue_length: int = 1024
    stall_timeout: float = 30.0
    drain_timeout: float = 30.0
