"""What the device can read in a second, and how much of its memory has been used."""

import sys
import time

import jax
import jax.numpy as jnp

# Bytes per second that a well-written kernel reads, which is less than the data sheet says.
KNOWN_BANDWIDTHS = {"NVIDIA H100 80GB HBM3": 3.1e12}
# Far more than any cache holds.
_PROBE_BYTES = {"cpu": 2**28}
_ACCELERATOR_PROBE_BYTES = 2**30


def read_bandwidth(device: jax.Device) -> float:
    """Bytes per second. Measuring it allocates a buffer, so read `peak_memory` first."""
    if device.device_kind in KNOWN_BANDWIDTHS:
        return KNOWN_BANDWIDTHS[device.device_kind]
    nbytes, reads = _PROBE_BYTES.get(device.platform, _ACCELERATOR_PROBE_BYTES), 8
    words = jnp.ones((1024, nbytes // 4096), jnp.int32, device=device)
    read = jax.jit(lambda words: words.sum(axis=1))

    def seconds() -> float:
        start = time.perf_counter()
        jax.block_until_ready([read(words) for _ in range(reads)])
        return time.perf_counter() - start

    return nbytes * reads / min(seconds() for _ in range(3))


def peak_memory(device: jax.Device) -> int:
    """The most bytes in use at once since the process began. On a CPU that is the whole process."""
    if stats := device.memory_stats():
        return stats["peak_bytes_in_use"]
    import resource  # Windows has none, and can still import this module.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
