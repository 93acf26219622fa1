"""What the decode kernel needs of shared memory."""

from pallas_kernels.arrays.basics import round_up
from pallas_kernels.attention.pages import PAGE_SIZE, KVFormat
from pallas_kernels.target import Target


def room_for_pages(stored: KVFormat, size: int, queries: int, target: Target) -> int:
    """How many pages fit beside a block's queries, its weights, and any widened copy of an fp8 page."""
    widened = PAGE_SIZE * round_up(size, 64) * (stored.dtype.itemsize == 1)
    page = PAGE_SIZE * (size if stored.latent else size + round_up(size, 64)) * stored.dtype.itemsize
    return (target.shared_bytes - 2 * (queries * (size + PAGE_SIZE) + widened)) // page
