"""The few shapes that steps are padded to. Each compiles the whole model, so padding is traded against their number."""

from pallas_kernels.kv_pages import PAGE_SIZE

_MIN_TABLE_WIDTH = 8
# A batch that is running out moves to a smaller shape only when that is this many times smaller.
_SHRINK_FACTOR = 8


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def prompt_length(length: int, max_model_len: int, model_context: int) -> int:
    """Powers of two from one page up to 1024, then steps of 512, and from 4096 on four steps to each doubling."""
    ceiling = max(PAGE_SIZE, power_of_two(length))
    step = min(ceiling, max(512, ceiling // 8))
    return min(-(-length // step) * step, pages_for(max_model_len) * PAGE_SIZE, model_context)


def table_width(length: int, max_model_len: int) -> int:
    """8, 32, 128... pages."""
    width = _MIN_TABLE_WIDTH
    while width < pages_for(length):
        width *= 4
    return min(width, pages_for(max_model_len))


def batch_size(num_rows: int, max_num_seqs: int, current: int = 0) -> int:
    """A power of two, or the `current` size of a running batch for as long as that is worth keeping."""
    needed = min(power_of_two(num_rows), max_num_seqs)
    return current if needed <= current < needed * _SHRINK_FACTOR else needed
