"""Each `quantization=`, against `transformers` with the same roundings.

The references fit each scale to the largest value, as "-minmax" does. The search has tests of its own.
"""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from qjax.weights.recipes import QUANTIZATIONS
from tests.parity.matrix import references
from tests.parity.matrix.checks import check_generates
from tests.parity.matrix.sources import SMOLLM2, is_on_hub, load, locate, row

# What summary() says of the weights and the inputs.
SCHEMES = {
    "ptpc_fp8": ("fp8 channel", "fp8 token dynamic"),
    "fp8": ("fp8 tensor", "fp8 token dynamic"),
    "fp8_block": ("fp8 block 128x128", "fp8 group 128 dynamic"),
    "w8a8": ("int8 channel", "int8 token dynamic"),
    "w8a16": ("int8 channel", "None"),
    "w4a16": ("int4 group 128", "None"),
}
DTYPES = ("float32", "bfloat16", "float16")
CACHES = ("model", "fp8_e4m3", "fp8_e5m2")
# Each quantization once, each dtype and cache twice, and no pair of those twice.
SAMPLE = [
    ("ptpc_fp8", "float16", "fp8_e4m3"),
    ("fp8_block", "bfloat16", "fp8_e5m2"),
    ("fp8", "bfloat16", "model"),
    ("w8a8", "float16", "model"),
    ("w8a16", "float32", "fp8_e5m2"),
    ("w4a16", "float32", "fp8_e4m3"),
]


def projections(summary):
    layers = dict(summary.layers)
    assert layers.pop("lm_head").weights is None
    return layers.values()


def schemes_of(summary):
    return {(str(layer.weights), str(layer.inputs)) for layer in projections(summary)}


def test_every_quantization_is_listed():
    """The other widths differ from "w4a16" in their packing alone."""
    assert SCHEMES.keys() == QUANTIZATIONS.keys() - {"w2a16", "w3a16", "w5a16", "w6a16"}


@pytest.mark.parametrize("cache", ["auto", "fp8", "fp8_e4m3"])
@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float16"])
@pytest.mark.parametrize("name", [row("base-opt"), row("facebook/opt-125m")])
def test_ptpc_fp8(name, dtype, cache, teacher_forced):
    source, stored_as = locate(name), "model" if cache == "auto" else "fp8_e4m3"
    if is_on_hub(name):
        reference = references.live(source, max_tokens=16, quantization="ptpc_fp8", cache=stored_as)
    else:
        reference = references.stored(f"opt-ptpc_fp8-{stored_as}")
    with load(source, quantization="ptpc_fp8", dtype=dtype, kv_cache_dtype=cache) as llm:
        summary = llm.summary()
        assert schemes_of(summary) == {SCHEMES["ptpc_fp8"]}
        assert {layer.weights.dtype for layer in projections(summary)} == {np.dtype(jnp.float8_e4m3fn)}
        assert summary.kv_cache_dtype.startswith("fp8") == (cache != "auto")
        assert (summary.k_scales == 1).all() and (summary.v_scales == 1).all()
        teacher_forced(llm, references.completions(reference), references.tolerance(reference, llm))


def combinations(sample):
    rows = [row("base-opt", *each, sampled=each in sample) for each in itertools.product(SCHEMES, DTYPES, CACHES)]
    return pytest.mark.parametrize(("name", "quantization", "dtype", "cache"), rows)


@combinations(SAMPLE)
def test_on_load(name, quantization, dtype, cache, teacher_forced):
    reference = references.stored(f"opt-{quantization}-{cache}")
    with load(locate(name), quantization=f"{quantization}-minmax", dtype=dtype, kv_cache_dtype=cache) as llm:
        summary = llm.summary()
        assert schemes_of(summary) == {SCHEMES[quantization]}
        assert (summary.dtype.name, summary.kv_cache_dtype) == (dtype, dtype if cache == "model" else cache)
        teacher_forced(llm, references.completions(reference), references.tolerance(reference, llm))


@combinations(SAMPLE[:1])
def test_on_load_generates(name, quantization, dtype, cache):
    with load(locate(name), quantization=f"{quantization}-minmax", dtype=dtype, kv_cache_dtype=cache) as llm:
        check_generates(llm, references.completions(references.stored(f"opt-{quantization}-{cache}")))


@pytest.mark.hub
@pytest.mark.parametrize("quantization", [None, *SCHEMES])
def test_smollm2(quantization, teacher_forced):
    reference = references.stored(f"smollm2-{quantization or 'float'}")
    expected = references.completions(reference, max_tokens=32)
    with load(locate(SMOLLM2), quantization=quantization and f"{quantization}-minmax") as llm:
        assert schemes_of(llm.summary()) == {SCHEMES.get(quantization, ("None", "None"))}
        teacher_forced(llm, expected, references.tolerance(reference, llm))
        check_generates(llm, expected)
