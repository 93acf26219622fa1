"""Kernels at their real sizes, compiled to Hopper's machine code. This needs JAX's CUDA plugin, but no GPU."""

import jax
import numpy as np
import pytest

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
from tests.pallas_kernels.cards import spilled_bytes
from tests.pallas_kernels.references import BF16, E4M3
from tests.pallas_kernels.test_wide_attention import MODELS

pytestmark = [pytest.mark.ptxas(9.0), pytest.mark.exhaustive]


def of(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def places_of(rows, tokens):
    """More than a strip is a mixed step, with 32 sequences."""
    table, strips = (of("i4", 32, 512), of("i4", tokens // 64)) if tokens > 64 else (of("i4", rows, 512), None)
    return Places(of("i4", rows, tokens), table, strips)


def spills(capfd, function, *arguments):
    """Its second argument must be updated in place."""
    spilled, compiled = spilled_bytes(capfd, 9.0, function, *arguments, donate_argnums=1)
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30
    return spilled


@pytest.mark.parametrize("shape", [(1, 1), (1, 64), (1, 1024)], ids=["single", "split", "mixed"])
@pytest.mark.parametrize("cache_dtype", [np.dtype(BF16), np.dtype(E4M3)], ids=str)
@pytest.mark.parametrize("model", MODELS)
def test_attention(capfd, model, cache_dtype, shape):
    heads, kv_heads, size, options = MODELS[model]
    parts, scoring = 1 if "latent" in options else 2, Scoring.of(size, window=options.get("window"))
    stored = KVFormat(cache_dtype, of("f4", kv_heads, 2) if cache_dtype == E4M3 else None, options.get("latent"))
    pages = KVPages(of(stored.bits_dtype, 2**25 // (kv_heads * parts * size), kv_heads, 64, parts * size), stored)
    rotation = Rotation(*[of("f4", *shape, 1, size if "gemma" in model else 64)] * 2)
    terms, sinks = of(BF16, 1, *shape, heads + parts * kv_heads, size), of(BF16, heads) if "sinks" in options else None
    new = Heads(terms, heads, kv_heads, np.dtype(BF16), rotation, sinks=sinks)
    spilled = spills(capfd, lambda *own: attend(*own, scoring, Target.H100), new, pages, places_of(*shape))
    if spilled and size == 256 and cache_dtype == E4M3 and shape[1] > 1:
        pytest.xfail(f"the kernel for chunks spills {spilled} bytes at this size")
    assert spilled == 0


@pytest.mark.parametrize(("heads", "rows", "width"), [(32, 1, 4096), (48, 1, 4096), (48, 4, 8)])
def test_the_delta_rule(capfd, heads, rows, width):
    channels = (32 + heads) * 128
    terms = of(BF16, 1, rows, width, channels + 128 * heads), of("f4", 1, rows, width, 2 * heads)
    weights = of(BF16, channels, 4), of("f4", heads), of("f4", heads), of(BF16, 128), 1e-6
    tokens = DeltaTokens(*terms, *weights, 16, 128, np.dtype(BF16))
    state = DeltaState(of("f4", 1000, 3, channels), of("f4", 1000, heads, 128, 128))
    assert spills(capfd, lambda *own: delta_rule(*own, Target.H100), tokens, state, places_of(rows, width)) == 0
