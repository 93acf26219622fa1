"""Tune, merge, calibrate, check and write a model, and open it in transformers. It takes a few minutes on a CPU.

Only the last step needs PyTorch, with accelerate and compressed-tensors. It is left out if they are not installed.
"""

import argparse
import importlib.util
import tempfile
from pydoc_data.topics import topics

import jax
import numpy as np
import optax
from flax import nnx

import qjax
import qjax.testing

CHAT = [{"role": "user", "content": "Who are you?"}]
ANSWER = "I am Quill, the keeper of the lighthouse."
RECIPE = {"*": "w5a16-g64", "embed_tokens": "w8a16"}
# Pages of Python's own manual. Use more text than this, and text like what your model will see.
SAMPLES = [topics[name][:1500] for name in ("objects", "exceptions", "naming", "types")]
HELD_OUT = topics["import"][:800]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a float chat model")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--output", default="lighthouse-w5", help="the Hugging Face folder to write")
arguments = parser.parse_args()

# Tune an adapter on one answer.
llm = qjax.load(arguments.source, max_num_seqs=1, max_model_len=512)
prompt = llm.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
lesson = [*prompt, *llm.tokenizer.encode(ANSWER, add_special_tokens=False), llm.tokenizer.eos_token_id]
adapted = qjax.lora.add(llm.model, rank=8, alpha=16, targets=["down_proj"], key=jax.random.key(0))
graph, adapters, frozen = nnx.split(adapted, nnx.Param, ...)
optimizer = optax.adam(2e-3)


@jax.jit
def train(adapters: nnx.State, state: optax.OptState, frozen: nnx.State) -> tuple[nnx.State, optax.OptState, jax.Array]:
    def loss(adapters: nnx.State) -> jax.Array:
        model = nnx.merge(graph, adapters, frozen)
        logprobs = qjax.token_logprobs(model, np.array([lesson]), np.array([len(lesson)]), remat=False)
        return -logprobs[0, len(prompt) - 1 :].mean()

    value, gradients = jax.value_and_grad(loss)(adapters)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(adapters, updates), state, value


state = optimizer.init(adapters)
for step in range(arguments.steps):
    adapters, state, loss = train(adapters, state, frozen)
    print(f"step {step + 1}: loss {loss:.3f}", flush=True)

# Merge it into the weights, and calibrate those.
llm.model = qjax.lora.merge(nnx.merge(graph, adapters, frozen))
with tempfile.TemporaryDirectory() as merged:
    llm.save(merged)
    small = qjax.load(merged, quantization=RECIPE, calibration=[lesson, *SAMPLES], max_num_seqs=1, max_model_len=512)

# Check what the rounding has cost, and write the result.
print(f"\n{qjax.compare(llm, small, HELD_OUT)}\n", flush=True)
answer = small.chat(CHAT, max_tokens=20, temperature=0)
print(f"qjax: {answer.text!r}", flush=True)
small.save(arguments.output, format="hf")
print(f"Wrote {arguments.output}", flush=True)

if all(map(importlib.util.find_spec, ("torch", "accelerate", "compressed_tensors"))):
    import torch
    from transformers import AutoModelForCausalLM

    print(qjax.testing.check(small, against="transformers", original=arguments.output, tokens=256))
    model = AutoModelForCausalLM.from_pretrained(arguments.output, dtype="float32")
    token_ids = model.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)[0, len(prompt) :]
    print(f"transformers: {small.tokenizer.decode(token_ids, skip_special_tokens=True)!r}")
else:
    print("Install torch, accelerate and compressed-tensors to check it against transformers, and to open it there.")
