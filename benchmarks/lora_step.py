"""One Adam step of a LoRA adapter on every linear layer, over random packed weights: its speed and peak memory."""

import argparse

import jax
import numpy as np
import optax
from flax import nnx
from timing import print_machine, seconds_each

import qjax
from checkpoints_convert import random_checkpoint
from qjax.bench.device import peak_memory
from qjax.bench.shapes import SHAPES
from qjax.summary import format_bytes
from qjax.weights import ModelOptions, build_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", default="llama-3-8b")
parser.add_argument("--format", default="w4a16")
parser.add_argument("--tokens", type=int, default=2048)
parser.add_argument("--rank", type=int, default=16)
options = parser.parse_args()

model = build_model(random_checkpoint(SHAPES[options.shape], options.format), ModelOptions())
graph, adapters, frozen = nnx.split(qjax.lora.add(model, options.rank, key=jax.random.key(0)), nnx.Param, ...)
optimizer = optax.adam(1e-4)


def train(adapters: nnx.State, state: optax.OptState, frozen: nnx.State, token_ids: jax.Array) -> tuple:
    def loss(adapters: nnx.State) -> jax.Array:
        return -qjax.token_logprobs(nnx.merge(graph, adapters, frozen), token_ids, [options.tokens]).mean()

    value, gradients = jax.value_and_grad(loss)(adapters)
    updates, state = optimizer.update(gradients, state)
    return value, optax.apply_updates(adapters, updates), state


token_ids = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, options.tokens))
step = jax.jit(train, compiler_options=model.target.compiler_options)
arguments = (adapters, optimizer.init(adapters), frozen)
seconds = seconds_each(lambda: step(*arguments, token_ids), 1)
print_machine()
print(f"loss {step(*arguments, token_ids)[0]:.3f}, {options.tokens / seconds:.0f} tokens/s")
print(f"peak memory {format_bytes(peak_memory(model.device))}")
