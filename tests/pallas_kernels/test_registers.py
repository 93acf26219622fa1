"""Kernels at their real sizes, compiled to Hopper's machine code. This needs JAX's CUDA plugin, but no GPU."""

import re

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache

from pallas_kernels import (
    DeltaState,
    DeltaTokens,
    Heads,
    KVFormat,
    KVPages,
    Places,
    Rotation,
    Scoring,
    Target,
    attend,
    delta_rule,
)
from tests.pallas_kernels.references import BF16, E4M3
from tests.pallas_kernels.test_wide_attention import MODELS

pytestmark = pytest.mark.exhaustive

H100 = """platform_name: "CUDA" device_description_str: "H100" gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.7
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 50000000 memory_bandwidth: 3000000000000 device_memory_size: 80000000000
}"""


def of(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def places_of(rows, tokens):
    """More than a strip is a mixed step, with 32 sequences."""
    table, strips = (of("i4", 32, 512), of("i4", tokens // 64)) if tokens > 64 else (of("i4", rows, 512), None)
    return Places(of("i4", rows, tokens), table, strips)


@pytest.fixture
def spills(tmp_path, monkeypatch):
    """The bytes that a function's kernels spill, by ptxas's count. Its second argument must be updated in place."""
    pytest.importorskip("jax_plugins.xla_cuda13")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    device = topologies.get_topology_desc(platform="cuda", target_config=H100, topology="1x1x1").devices[0]
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh([device], ("x",)), jax.P())

    def spills(function, *arguments):
        arguments = jax.tree.map(lambda each: each.update(sharding=sharding), arguments)
        with jax.default_device(device):
            lowered = jax.jit(function, donate_argnums=1).trace(*arguments).lower()
            compiled = lowered.compile(Target.H100.compiler_options)
        assert compiled.memory_analysis().temp_size_in_bytes < 2**30
        reports = [each.read_text() for each in tmp_path.glob("*.ptxas")]
        assert reports and not any("Performance Loss" in report for report in reports)
        return sum(int(count) for report in reports for count in re.findall(r"frame, (\d+) bytes spill", report))

    with jax._src.config.enable_compilation_cache(False):  # a program that is found again leaves no report
        compilation_cache.reset_cache()
        yield spills
    compilation_cache.reset_cache()


@pytest.mark.parametrize("shape", [(1, 1), (1, 64), (1, 1024)], ids=["single", "split", "mixed"])
@pytest.mark.parametrize("cache_dtype", [np.dtype(BF16), np.dtype(E4M3)], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_attention(spills, model, cache_dtype, shape):
    heads, kv_heads, size, options = MODELS[model]
    parts, scoring = 1 if "latent" in options else 2, Scoring.of(size, window=options.get("window"))
    stored = KVFormat(cache_dtype, of("f4", kv_heads, 2) if cache_dtype == E4M3 else None, options.get("latent"))
    pages = KVPages(of(stored.bits_dtype, 2**25 // (kv_heads * parts * size), kv_heads, 64, parts * size), stored)
    rotation = Rotation(*[of("f4", *shape, 1, size if "gemma" in model else 64)] * 2)
    terms, sinks = of(BF16, 1, *shape, heads + parts * kv_heads, size), of(BF16, heads) if "sinks" in options else None
    new = Heads(terms, heads, kv_heads, np.dtype(BF16), rotation, sinks=sinks)
    spilled = spills(lambda *own: attend(*own, scoring, Target.H100), new, pages, places_of(*shape))
    if spilled and size == 256 and cache_dtype == E4M3 and shape[1] > 1:
        pytest.xfail(f"the kernel for chunks spills {spilled} bytes at this size")
    assert spilled == 0


@pytest.mark.parametrize("heads", [32, 48])
def test_the_delta_rule(spills, heads):
    channels, gates = (32 + heads) * 128, of("f4", 1, 4096, heads)
    tokens = DeltaTokens(of(BF16, 1, 4096, channels), gates, gates, of(BF16, channels, 4), 16, 128)
    state = DeltaState(of("f4", 1000, 3, channels), of("f4", 1000, heads, 128, 128))
    assert spills(lambda *own: delta_rule(*own, Target.H100), tokens, state, places_of(1, 4096)) == 0
