"""Each compressed-tensors scheme is reported as its checkpoint describes it, and generates."""

from typing import NamedTuple

import numpy as np
import pytest

from qjax.testing import greedy_outputs
from tests.parity.matrix import references
from tests.parity.matrix.checks import check_generates
from tests.parity.matrix.prompts import TEXTS
from tests.parity.matrix.sources import load, locate, row

FIRST_LAYER = [f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"] + [
    f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")
]
# Decoding and the forward pass differ only in their noise, which rounded activations amplify.
SELF_TOLERANCE = 0.3


class Listed(NamedTuple):
    """Fields of the weights and the inputs that are known, or None where they are not rounded."""

    weights: dict | None
    inputs: dict | None = None
    sparsity: str | None = None
    options: tuple[tuple[str, str], ...] = ()


def integer(bits, strategy=None, **fields):
    return {"type": "int", "bits": bits, **({"strategy": strategy} if strategy else {}), **fields}


def fp8(strategy, **fields):
    return {"type": "float", "bits": 8, "dtype": np.dtype("float8_e4m3fn"), "strategy": strategy, **fields}


STATIC = integer(8, "tensor", dynamic=False, symmetric=True)
STATIC_ASYMMETRIC = integer(8, "tensor", dynamic=False, symmetric=False)
DYNAMIC = integer(8, dynamic=True)
HALF, FP8_CACHE = (("dtype", "float16"),), (("kv_cache_dtype", "fp8"),)

SMALL = {
    "ct-w8a8-static-tensor": Listed(integer(8, "tensor"), STATIC),
    "ct-w8a8-static-channel": Listed(integer(8, "channel"), STATIC),
    "ct-w8a8-static-asym": Listed(integer(8, "tensor"), STATIC_ASYMMETRIC),
    "ct-w8a8-dynamic-tensor": Listed(integer(8, "tensor"), DYNAMIC | {"symmetric": True}, options=HALF),
    "ct-w8a8-dynamic-channel": Listed(integer(8, "channel"), DYNAMIC | {"symmetric": True}, options=HALF),
    "ct-w8a8-dynamic-asym": Listed(integer(8, "channel"), DYNAMIC | {"symmetric": False}, options=HALF),
    "ct-w4a16-channel": Listed(integer(4, "channel")),
    "ct-w4a16-group128": Listed(integer(4, "group", group_size=128)),
    "ct-w8a16-channel": Listed(integer(8, "channel")),
    "ct-marlin24-channel": Listed(integer(4, "channel"), sparsity="marlin-24"),
    "ct-marlin24-group128": Listed(integer(4, "group", group_size=128), sparsity="marlin-24"),
    "ct-fp8-static": Listed(fp8("tensor"), fp8("tensor", dynamic=False)),
    "ct-kv-output-scale": Listed(fp8("tensor"), fp8("tensor", dynamic=False), options=FP8_CACHE),
    "ct-24-fp8-dynamic": Listed(fp8("channel"), fp8("token"), "dense"),
    "ct-24-int8-static": Listed(integer(8, "tensor"), STATIC, "dense"),
    "ct-24-dense": Listed(None, None, "dense"),
}
SAMPLE = {"ct-w8a8-static-asym"}

KV_CACHE_SCHEME = "nm-testing/TinyLlama-1.1B-compressed-tensors-kv-cache-scheme"
PUBLISHED = {
    "tinyllama-oneshot-w8w8-test-static-shape-change": Listed(integer(8, "tensor"), STATIC),
    "tinyllama-oneshot-w8-channel-a8-tensor": Listed(integer(8, "channel"), STATIC),
    "asym-w8w8-int8-static-per-tensor-tiny-llama": Listed(integer(8, "tensor"), STATIC_ASYMMETRIC),
    "tinyllama-oneshot-w8a8-dynamic-token-v2": Listed(integer(8, "tensor"), DYNAMIC, options=HALF),
    "tinyllama-oneshot-w8a8-dynamic-token-v2-asym": Listed(integer(8, "tensor"), DYNAMIC, options=HALF),
    "tinyllama-oneshot-w8a8-channel-dynamic-token-v2": Listed(integer(8, "channel"), DYNAMIC, options=HALF),
    "tinyllama-oneshot-w8a8-channel-dynamic-token-v2-asym": Listed(integer(8, "channel"), DYNAMIC, options=HALF),
    "tinyllama-oneshot-w4a16-channel-v2": Listed(integer(4, "channel")),
    "tinyllama-oneshot-w4a16-group128-v2": Listed(integer(4, "group", group_size=128)),
    "tinyllama-oneshot-w8a16-per-channel": Listed(integer(8, "channel")),
    "llama7b-one-shot-2_4-w4a16-marlin24-t": Listed(integer(4), sparsity="marlin-24"),
    "Meta-Llama-3-8B-FP8-compressed-tensors-test": Listed(fp8("tensor"), fp8("tensor", dynamic=False)),
    "Meta-Llama-3-8B-Instruct-FP8-Dynamic-2of4-testing": Listed(fp8("channel"), fp8("token"), "dense"),
    "Meta-Llama-3-8B-Instruct-FP8-Static-Per-Tensor-testing": Listed(fp8("channel"), fp8("tensor"), "dense"),
    "Meta-Llama-3-8B-Instruct-FP8-Static-testing": Listed(fp8("tensor"), fp8("tensor"), "dense"),
    "Meta-Llama-3-8B-Instruct-FP8-Dynamic-IA-Per-Tensor-Weight-testing": Listed(fp8("tensor"), fp8("token"), "dense"),
    "TinyLlama-1.1B-Chat-v1.0-INT8-Dynamic-IA-Per-Channel-Weight-testing": Listed(
        integer(8, "channel"), integer(8, "token"), "dense"
    ),
    "TinyLlama-1.1B-Chat-v1.0-INT8-Static-testing": Listed(integer(8, "tensor"), integer(8, "tensor"), "dense"),
    "TinyLlama-1.1B-Chat-v1.0-INT8-Dynamic-IA-Per-Tensor-Weight-testing": Listed(
        integer(8, "tensor"), integer(8, "token"), "dense"
    ),
    "TinyLlama-1.1B-Chat-v1.0-2of4-Sparse-Dense-Compressor": Listed(None, None, "dense"),
}
REAL = {f"nm-testing/{name}": listed for name, listed in PUBLISHED.items()}


def fields_of(quantization, listed):
    return quantization and {field: getattr(quantization, field) for field in listed or ()}


@pytest.mark.parametrize(("name", "listed"), [row(*item) for item in (SMALL | REAL).items()])
def test_summary_reports_the_scheme(name, listed):
    with load(locate(name), **dict(listed.options)) as llm:
        layers = llm.summary().layers
    for path in FIRST_LAYER:
        layer = layers[path]
        assert fields_of(layer.weights, listed.weights) == listed.weights, path
        assert fields_of(layer.inputs, listed.inputs) == listed.inputs, path
        sparsity = layer.sparsity and (layer.sparsity.format, layer.sparsity.structure)
        assert sparsity == (listed.sparsity and (listed.sparsity, "2:4")), path
        if listed.inputs == STATIC_ASYMMETRIC:
            assert layer.inputs.zero_point.dtype == np.int32, path


@pytest.mark.parametrize(("name", "listed"), [row(*item, sampled=item[0] in SAMPLE) for item in SMALL.items()])
def test_small_scheme_generates(name, listed):
    source = locate(name)
    with load(source, **dict(listed.options)) as llm:
        check_generates(llm, references.completions(np.load(source / "expected.npz")))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(row(name, listed.options) for name, listed in REAL.items()),
        row(KV_CACHE_SCHEME, FP8_CACHE),
        pytest.param(next(iter(REAL)), {"enforce_eager": True}, marks=pytest.mark.hub, id="eager"),
    ],
)
def test_real_scheme_generates(name, options, teacher_forced):
    """No other engine's output is on record for these, so decoding is held to the model's own forward pass."""
    with load(locate(name), **dict(options)) as llm:
        teacher_forced(llm, greedy_outputs(llm, TEXTS, max_tokens=20, num_logprobs=5), SELF_TOLERANCE)
