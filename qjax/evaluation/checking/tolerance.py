"""How far apart two right implementations may be, given how each rounds.

That varies tenfold between models, so it is measured: the model runs again with noise the size of those roundings.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from pallas_kernels import Norm
from qjax.model import Decoder
from qjax.summary import Summary

# The relative noise in a layer's input that stands for each way of computing.
ROUNDINGS = {
    "float32": 0.0,
    "float16": 2**-11,
    "bfloat16": 2**-8,
    "8-bit blocks": 2**-6,  # llama.cpp's inputs to quantized weights
    "quantized inputs": 2**-8,  # enough to tip values over to the next code, since the model rounds them itself
    "an fp8 cache": 2**-7,  # more, since often only one side has one
}
# What sums in another order cost in float32: in nats, and as a share of a layer's output.
LEAST_GAP = LEAST_SHARE = 2e-4
# The tolerance, in multiples of what the noise does.
MARGIN = 3
# With a tolerance above this many nats, passing would say nothing.
WIDEST = 1.0


def roundings_of(summary: Summary) -> list[str]:
    has_inputs = any(layer.inputs is not None for layer in summary.layers.values())
    has_cache = summary.kv_cache_dtype.startswith("fp8")
    return [summary.dtype.name, *["quantized inputs"] * has_inputs, *["an fp8 cache"] * has_cache]


def shaken_models(model: Decoder, roundings: Sequence[str]) -> list[Decoder]:
    """Copies that share all weights but the norms', whose gains carry the noise. None if nothing is rounded."""
    size, rng = math.hypot(*(ROUNDINGS[name] for name in roundings)), np.random.default_rng(0)

    def shaken(node: object) -> object:
        if not isinstance(node, Norm):
            return node
        gain = np.asarray(node.weight, np.float32) + node.adds_one
        weight = gain * (1 + size * rng.standard_normal(gain.shape, np.float32)) - node.adds_one
        return dataclasses.replace(node, weight=jax.device_put(weight, node.weight.sharding))

    return [jax.tree.map(shaken, model, is_leaf=lambda node: isinstance(node, Norm)) for _ in range(2 if size else 0)]
