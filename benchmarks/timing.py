"""Wall-clock timing for the kernel benchmarks, so that launch gaps count."""

import statistics
import time
from collections.abc import Callable

import jax


def seconds_each(
    launch: Callable[[], object], calls: int, wait: Callable[[object], object] = jax.block_until_ready
) -> float:
    """The median, over five rounds, of the time for each of `calls` launches in a row."""
    wait(launch())
    rounds = []
    for _ in range(5):
        start = time.perf_counter()
        for _ in range(calls):
            result = launch()
        wait(result)
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds)


def print_machine() -> None:
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
