"""A small reinforcement-learning loop: sample answers, move an adapter toward the better ones, and sample again.

The reward is the share of an answer's characters that are digits. Only the first round compiles.
"""

import argparse

import jax
import numpy as np
import optax
from flax import nnx

import qjax

PROMPT = "The answer is"
SAMPLES, MAX_TOKENS = 16, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a float model")
parser.add_argument("--rounds", type=int, default=10)
arguments = parser.parse_args()

llm = qjax.load(arguments.source, quantization="w4a16", max_num_seqs=SAMPLES, generation_config=None)
llm.model = qjax.lora.add(llm.model, rank=4, targets=["v_proj", "down_proj"], key=jax.random.key(0))
graph, adapters, frozen = nnx.split(llm.model, nnx.Param, ...)
optimizer = optax.adam(1e-3)


def reward(text: str) -> float:
    return sum(character.isdigit() for character in text) / max(len(text), 1)


@jax.jit
def update(
    adapters: nnx.State, state: optax.OptState, frozen: nnx.State, token_ids: jax.Array, advantages: jax.Array
) -> tuple[nnx.State, optax.OptState]:
    def loss(adapters: nnx.State) -> jax.Array:
        lengths = np.full(SAMPLES, token_ids.shape[1])
        logprobs = qjax.token_logprobs(nnx.merge(graph, adapters, frozen), token_ids, lengths, remat=False)
        return -(logprobs[:, -MAX_TOKENS:].sum(axis=1) * advantages).mean()

    updates, state = optimizer.update(jax.grad(loss)(adapters), state)
    return optax.apply_updates(adapters, updates), state


state = optimizer.init(adapters)
for number in range(arguments.rounds):
    answers = llm.generate(PROMPT, n=SAMPLES, max_tokens=MAX_TOKENS, temperature=1.0, ignore_eos=True, seed=number)
    rewards = np.array([reward(answer.text) for answer in answers], np.float32)
    print(f"round {number + 1}: mean reward {rewards.mean():.2f}, such as {answers[0].text!r}", flush=True)

    token_ids = np.array([answer.prompt_token_ids + answer.token_ids for answer in answers])
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
    adapters, state = update(adapters, state, frozen, token_ids, advantages)
    llm.model = nnx.merge(graph, adapters, frozen)
