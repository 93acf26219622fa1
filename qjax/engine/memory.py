"""How much memory is free, and how much of it a KV cache may take."""

import contextlib
import dataclasses
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from checkpoints_convert import ModelConfig, spec
from qjax.engine.shapes import ACCELERATOR_SIZES, HOST_SIZES, SMALL_CARD_SIZES, Sizes

_HOST_MAX_NUM_SEQS, _ACCELERATOR_MAX_NUM_SEQS = 32, 256
# By default the cache leaves most of an accelerator to a second model and the user's own arrays.
_DEFAULT_SHARE_OF_FREE = 0.25
# Even on request it leaves some for the activations.
MAX_SHARE_OF_FREE = 0.9
# Where the usual steps would take more of what is free, they are made smaller.
_MOST_SHARE_FOR_STEPS = 1 / 3
_DEFAULT_HOST_BYTES = 512 * 2**20
# The host's memory is shared with every other program, so even a server takes only part of it.
_SERVING_SHARE_OF_HOST = 0.25
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclasses.dataclass(frozen=True)
class Memory:
    """A device's room for a cache: the bytes that it takes by default, and the most that it may be asked to."""

    default_bytes: int
    max_bytes: int
    default_max_num_seqs: int
    sizes: Sizes = HOST_SIZES

    @classmethod
    def of(cls, free: int, config: ModelConfig, *, on_host: bool, take_free: bool) -> "Memory":
        """`free` is what the weights leave. With `take_free`, nothing else is going to need it."""
        most = int(free * MAX_SHARE_OF_FREE)
        if on_host:
            share = int(free * _SERVING_SHARE_OF_HOST) if take_free else 0
            return cls(max(_DEFAULT_HOST_BYTES, _rounded_down(share)), most, _HOST_MAX_NUM_SEQS)
        sizes, sequences = ACCELERATOR_SIZES, _ACCELERATOR_MAX_NUM_SEQS
        if (for_steps := _step_bytes(config, sizes, sequences)) > free * _MOST_SHARE_FOR_STEPS:
            sizes, sequences = SMALL_CARD_SIZES, _HOST_MAX_NUM_SEQS
            # Without kernels the head is widened, which outweighs so small a step.
            for_steps = _step_bytes(config, sizes, sequences) + 2 * config.vocab_size * config.hidden_size
        default = min(most, free - for_steps) if take_free else int(free * _DEFAULT_SHARE_OF_FREE)
        return cls(_rounded_down(default), max(most, free - 2 * for_steps), sequences, sizes)


def free_bytes(devices: Sequence[jax.Device]) -> int:
    """The least that any of these local devices has free. Devices that report nothing share the host's memory."""
    reports = [device.memory_stats() or {} for device in devices]
    if all(stats.get("bytes_limit") for stats in reports):
        return min(stats["bytes_limit"] - stats["bytes_in_use"] for stats in reports)
    return _free_host_bytes() // len(devices)


def _rounded_down(nbytes: int) -> int:
    """To one of 16 sizes in each doubling. Steps are compiled for the cache's size, and free memory varies by run."""
    unit = 1 << max(nbytes.bit_length() - 5, 0)
    return nbytes // unit * unit


def _step_bytes(config: ModelConfig, sizes: Sizes, sequences: int) -> int:
    """An estimate of what the largest steps need for a layer's activations and for the sampler's tables."""
    dense = 3 * config.intermediate_size + 6 * config.hidden_size
    # Each chosen expert gets a copy of the token, and partly filled tiles may double that.
    routed = 2 * config.num_experts_per_tok * (3 * config.moe_intermediate_size + 3 * config.hidden_size)
    # Each head of a delta net has a few rows for a token, and a step may gather every sequence's matrix.
    deltas = [layer.mixer for layer in config.layers if isinstance(layer.mixer, spec.Delta)]
    recurrent = max((each.value_heads * (each.key_size + 64) * each.value_size // 8 for each in deltas), default=0)
    # Latent attention's queries and outputs are as wide as the latent, for every head.
    latent = max(
        (3 * m.heads * m.head_size for m in config.attention.values() if isinstance(m, spec.Latent)), default=0
    )
    activations = sizes.chunks[-1] * (dense + routed + recurrent + latent) * 4
    return activations + 8 * sequences * config.vocab_size * 4


def _free_host_bytes() -> int:
    """What Linux could give without swapping, within a container's limit. Elsewhere, all the memory that there is."""
    limits = [sys.maxsize if sys.platform == "win32" else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        limits += [1024 * int(kib) for kib in re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # "max" means no limit
            limits.append(int(Path(path).read_text()))
    return min(limits)
