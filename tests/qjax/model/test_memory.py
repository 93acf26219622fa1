"""No weight is held widened, beyond the one being multiplied."""

import dataclasses

import jax
import numpy as np
import pytest

from checkpoints_convert import random_checkpoint
from pallas_kernels.target import compiler_options
from qjax.bench.shapes import SHAPES
from qjax.model import Decoder
from qjax.weights import ModelOptions, build_model

ON_GPU = jax.default_backend() == "gpu"
CUBLAS_WORKSPACE = 2**25 if ON_GPU else 0
CONFIG = dataclasses.replace(
    SHAPES["smollm2-135m"], vocab_size=2048, hidden_size=512, intermediate_size=2048, num_hidden_layers=4
)
LARGEST_WEIGHT = 2 * CONFIG.intermediate_size * CONFIG.hidden_size  # gate and up, fused
LAYER_WEIGHTS = LARGEST_WEIGHT * 3 // 2 + 2 * 512 * 64 * (CONFIG.num_attention_heads + CONFIG.num_key_value_heads)


@pytest.fixture(scope="module", params=[("w4a16", 4.125), ("q4_k_m", 5.6), ("fp8_block", 8.01)], ids=lambda p: p[0])
def model_and_bits(request):
    format, bits = request.param
    return build_model(random_checkpoint(CONFIG, format), ModelOptions())[0], bits


def compiled_memory(model, step, token_ids):
    lengths, table = np.ones(len(token_ids), np.int32), np.zeros((len(token_ids), 1), np.int32)
    cache = jax.eval_shape(lambda: model.init_cache(256))
    options = compiler_options()
    return (
        jax.jit(step, donate_argnums=3, compiler_options=options)
        .lower(model, token_ids, lengths, cache, table)
        .compile()
        .memory_analysis()
    )


def test_decoding_widens_nothing_and_updates_the_cache_in_place(model_and_bits):
    model, bits = model_and_bits
    memory = compiled_memory(model, Decoder.decode, np.zeros(1, np.int32))
    packed = CONFIG.num_hidden_layers * LAYER_WEIGHTS * bits / 8 + 2 * CONFIG.vocab_size * CONFIG.hidden_size
    assert memory.alias_size_in_bytes == 256 * model.page_bytes
    assert memory.argument_size_in_bytes - memory.alias_size_in_bytes < 1.15 * packed  # kernels pad to their tiles
    assert memory.temp_size_in_bytes < LARGEST_WEIGHT * model.dtype.itemsize / 2 + CUBLAS_WORKSPACE


def test_prefill_widens_one_weight_at_a_time(model_and_bits):
    model, _ = model_and_bits
    tokens = 320 if ON_GPU else 16  # enough to leave the few-row path
    memory = compiled_memory(model, Decoder.prefill, np.zeros((1, tokens), np.int32))
    activations = 4 * tokens * 2 * CONFIG.intermediate_size  # gate and up, in float32
    assert memory.temp_size_in_bytes < 1.7 * LARGEST_WEIGHT * model.dtype.itemsize + activations + CUBLAS_WORKSPACE
