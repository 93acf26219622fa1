"""The few shapes that steps are padded to. Each compiles the whole model, so padding is traded against their number."""

from typing import Literal, NamedTuple

from pallas_kernels.kv_pages import PAGE_SIZE

_MIN_TABLE_WIDTH = 8
# A batch that is running out moves to a smaller shape only when that is this many times smaller.
_SHRINK_FACTOR = 8
# Chunks that follow cached tokens. Their attention gathers the pages, so its cost grows with the table's width.
_LATER_CHUNKS = (64, 256, 1024)
# Chunks so short that reading the weights is most of their cost share a step, if there are enough of them.
PREFILL_ROWS, MIN_PREFILL_ROWS = 8, 5
_WIDEST_SHARED_TABLE = 128
SCORE_CHUNK = 256
# Launching a model's kernels takes the host about as long as an accelerator takes to decode this many sequences.
_LARGEST_RUN_BATCH = 64


class Shape(NamedTuple):
    """One compiled program: `rows` sequences get `length` tokens each, through a table of `width` pages.

    A "prefill" begins its sequences, and a "continue" follows cached tokens. A "decode" of several tokens is a run.
    """

    kind: Literal["prefill", "continue", "decode", "score"]
    rows: int
    length: int
    width: int

    def __str__(self) -> str:
        context = f"context {self.width * PAGE_SIZE}"
        if self.kind == "decode":
            return f"decode, batch {self.rows}, {context}" + (f", {self.length} steps" if self.length > 1 else "")
        size = f"{self.rows} x {self.length} tokens"
        if self.kind == "prefill":
            return f"prefill, {size}"
        return f"{'scoring' if self.kind == 'score' else 'prefill'}, {size}, {context}"


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def prompt_length(length: int, max_model_len: int) -> int:
    """Powers of two from one page up to 1024, then steps of 512, and from 4096 on four steps to each doubling."""
    ceiling = max(PAGE_SIZE, power_of_two(length))
    step = min(ceiling, max(512, ceiling // 8))
    return min(-(-length // step) * step, pages_for(max_model_len) * PAGE_SIZE)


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


def next_chunk(start: int, stop: int, chunk_size: int, max_model_len: int) -> tuple[Shape, int]:
    """The shape that prefills a lone sequence from `start` towards `stop`, and how many tokens it takes."""
    if start == 0:
        length = prompt_length(min(stop, chunk_size), max_model_len)
        return Shape("prefill", 1, length, pages_for(length)), min(length, stop)
    longest = max(PAGE_SIZE, min(2 * (stop - start), chunk_size))
    length = max(length for length in _LATER_CHUNKS if length <= longest)
    count = min(length, stop - start)
    return Shape("continue", 1, length, table_width(start + count, max_model_len)), count


def next_scored_chunk(start: int, stop: int, max_model_len: int) -> tuple[Shape, int]:
    """Scoring pads on the left, so its first chunk is the short one."""
    length = PAGE_SIZE if stop <= PAGE_SIZE else SCORE_CHUNK
    count = (stop - start) % length or length
    return Shape("score", 1, length, table_width(start + count, max_model_len)), count


def can_share(shape: Shape) -> bool:
    """Whether chunks of this shape may be prefilled `PREFILL_ROWS` at a time."""
    if shape.kind == "prefill":
        return shape.length <= 2 * PAGE_SIZE
    return shape.kind == "continue" and shape.length == PAGE_SIZE and shape.width <= _WIDEST_SHARED_TABLE


def worth_reusing(reusable: int, length: int, chunk_size: int) -> bool:
    """A short prefix is not worth moving the bulk of a long first chunk from causal attention to the masked kind."""
    first_chunk = min(length, chunk_size)
    return 2 * reusable >= first_chunk or first_chunk - reusable <= _LATER_CHUNKS[-1]


def run_steps(rows: int, run_length: int) -> int:
    """The most steps that one launch makes for a batch of this size."""
    return run_length if rows <= _LARGEST_RUN_BATCH else 1


def decode_shapes(rows: int, width: int, run_length: int) -> list[Shape]:
    """A single step, and then a run if this batch may have one."""
    return [Shape("decode", rows, length, width) for length in sorted({1, run_steps(rows, run_length)})]


def all_shapes(max_num_seqs: int, chunk_size: int, max_model_len: int, run_length: int = 1) -> list[Shape]:
    """Every shape that a step can have."""
    longest = max_model_len - 1  # The last token is never fed back.
    ends = [*range(PAGE_SIZE, longest, PAGE_SIZE), longest]
    later = _LATER_CHUNKS[-1] // PAGE_SIZE
    spans = [(0, stop) for stop in ends]
    spans += [(start, stop) for index, start in enumerate(ends) for stop in ends[index + 1 : index + 1 + later]]
    shapes = {next_chunk(start, stop, chunk_size, max_model_len)[0] for start, stop in spans}
    if max_num_seqs >= MIN_PREFILL_ROWS:
        shapes |= {shape._replace(rows=PREFILL_ROWS) for shape in shapes if can_share(shape)}
    shapes |= {next_scored_chunk(stop - 1, stop, max_model_len)[0] for stop in ends}
    sizes = {batch_size(rows + 1, max_num_seqs) for rows in range(max_num_seqs)}
    widths = {table_width(stop, max_model_len) for stop in ends}
    shapes |= {shape for size in sizes for width in widths for shape in decode_shapes(size, width, run_length)}
    return sorted(shapes)
