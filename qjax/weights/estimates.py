"""What a model and its cache will take on each device, from a checkpoint's headers."""

import jax.numpy as jnp

from checkpoints_convert import Checkpoint, spec
from qjax.model.state import Pool, declaration, pools_of
from qjax.weights.options import ModelOptions

FLOAT_SOURCES = ("float32", "float16", "bfloat16", "F32", "F16", "BF16")


def weight_bytes(checkpoint: Checkpoint, options: ModelOptions) -> int:
    """At least this much. Kernels pad weights, and a tensor of no known size counts for nothing."""
    dtype, total = options.activation_dtype(checkpoint.config.dtype), 0
    roundings = options.roundings(checkpoint.config)
    for tensor in spec.tensors(checkpoint.config):
        stored = checkpoint.tensors[tensor.name]
        nbytes = stored.nbytes or 0
        if stored.source in FLOAT_SOURCES:
            stored_bits, rounding = 32 if stored.source.endswith("32") else 16, roundings.get(tensor.name)
            bits = rounding.weights.bits if rounding else min(stored_bits, jnp.finfo(dtype).bits)
            nbytes = nbytes * bits // stored_bits
        if bias := checkpoint.tensors.get(f"{tensor.path}.bias"):
            nbytes += bias.nbytes or 0
        total += nbytes // tensor.cut.parts(options.model_devices)
    return total


def pools_for(checkpoint: Checkpoint, options: ModelOptions) -> tuple[Pool, ...]:
    """What `Decoder.pools` is going to be."""
    config, devices = checkpoint.config, options.model_devices
    dtype = options.cache_dtype(options.activation_dtype(config.dtype), checkpoint.kv_scales is not None)
    return pools_of([declaration(layer.mixer, devices, dtype) for layer in config.layers])
