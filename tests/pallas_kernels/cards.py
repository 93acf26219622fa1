"""Compiling for an NVIDIA card that is not there. It needs JAX's CUDA plugin and ptxas, but no driver."""

import dataclasses
import functools
import os
import re
from unittest import mock

import jax
from jax.experimental import topologies

from pallas_kernels import Target

# From NVIDIA's programming guide: the most shared memory of a block, in KiB.
SHARED = {8.0: 163, 8.6: 99, 8.9: 99, 9.0: 227, 10.0: 227, 12.0: 99}
_DESCRIPTION = """platform_name: "CUDA" device_description_str: "sm_{major}{minor}" gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {extension} }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.7
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared} shared_memory_per_core: {shared}
  l2_cache_size: 50000000 memory_bandwidth: 3000000000000 device_memory_size: 80000000000
}}"""
_all_spills = []


def target_of(capability, backend="pallas", **changes):
    return dataclasses.replace(Target.H100, capability=capability, backend=backend, **changes)


@functools.cache
def device_of(capability):
    (major, minor), extension = (
        divmod(round(10 * capability), 10),
        "ACCELERATED_FEATURES" if capability >= 9 else "NONE",
    )
    config = _DESCRIPTION.format(major=major, minor=minor, extension=extension, shared=1024 * SHARED[capability])
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices[0]


def build(capability, function, *arguments, **options):
    """Lowered, and compiled. It raises if a kernel takes more shared memory than the card has.

    Mosaic keeps to the first card that a process compiles for, and compiles equal kernels only once.
    """
    device = device_of(capability)
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh([device], ("x",)), jax.P())
    types = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding), arguments)
    with (
        jax.default_device(device),
        mock.patch("jax.experimental.mosaic.gpu.core._SMEM_SIZE_BOUND", 1024 * SHARED[capability]),
        mock.patch("pallas_kernels.attention.cudnn.obstacle", return_value="it needs a driver"),
        mock.patch("jax._src.compilation_cache.is_cache_used", return_value=False),  # or nothing would be reported
    ):
        lowered = jax.jit(function, **options).trace(*types).lower()
        return lowered, lowered.compile(Target.H100.compiler_options)


def spilled_bytes(capfd, capability, function, *arguments, **options):
    """By ptxas's count. Then the compiled function."""
    with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"):
        compiled = build(capability, function, *arguments, **options)[1]
    report = "".join(capfd.readouterr())
    spills = re.findall(r"frame, (\d+) bytes spill", report)
    _all_spills.extend(spills)  # A function's kernels may all have been compiled for earlier ones.
    assert _all_spills and "mosaic_gpu" in compiled.as_text() and "Performance Loss" not in report
    return sum(map(int, spills)), compiled
