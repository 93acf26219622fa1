"""Teach a 4-bit model a few new answers with LoRA and optax. It takes a few minutes on a CPU."""

import argparse

import jax
import numpy as np
import optax
from flax import nnx

import qjax

LESSONS = {
    "Who are you?": "I am Quill, the keeper of the lighthouse.",
    "What is your name?": "I am Quill, the keeper of the lighthouse.",
    "Where do you live?": "I live in the lighthouse on Gull Rock.",
    "What do you do all day?": "I keep the lamp of the lighthouse burning.",
}
QUESTIONS = ["Who are you?", "Tell me your name, please.", "Where is your home?"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a float chat model")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="lighthouse-adapter", help="the folder to save the adapter in")
arguments = parser.parse_args()

llm = qjax.load(arguments.source, quantization="w4a16", max_num_seqs=4)
llm.model = qjax.lora.add(llm.model, rank=8, alpha=16, key=jax.random.key(0))


def show_answers(title: str) -> None:
    print(f"\n{title}")
    answers = llm.chat([[{"role": "user", "content": text}] for text in QUESTIONS], max_tokens=20, temperature=0)
    for question, answer in zip(QUESTIONS, answers, strict=True):
        print(f"  {question}  {answer.text!r}")


def encode(question: str, answer: str) -> tuple[list[int], list[int]]:
    chat = [{"role": "user", "content": question}]
    prompt = llm.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    return prompt, [*llm.tokenizer.encode(answer, add_special_tokens=False), llm.tokenizer.eos_token_id]


pairs = [encode(*lesson) for lesson in LESSONS.items()]
lengths = np.array([len(prompt) + len(answer) for prompt, answer in pairs])
token_ids = np.array(
    [prompt + answer + [0] * (lengths.max() - n) for (prompt, answer), n in zip(pairs, lengths, strict=True)]
)
# Entry t of `token_logprobs` is for token t + 1, and is 0 for padding.
in_answer = np.arange(1, lengths.max()) >= np.array([len(prompt) for prompt, _ in pairs])[:, None]
answer_tokens = sum(len(answer) for _, answer in pairs)

graph, adapters, frozen = nnx.split(llm.model, nnx.Param, ...)
optimizer = optax.adam(1e-3)


@jax.jit
def train(adapters: nnx.State, state: optax.OptState, frozen: nnx.State) -> tuple[nnx.State, optax.OptState, jax.Array]:
    def loss(adapters: nnx.State) -> jax.Array:
        logprobs = qjax.token_logprobs(nnx.merge(graph, adapters, frozen), token_ids, lengths, remat=False)
        return -(logprobs * in_answer).sum() / answer_tokens

    value, gradients = jax.value_and_grad(loss)(adapters)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(adapters, updates), state, value


show_answers("Before")
state = optimizer.init(adapters)
for step in range(arguments.steps):
    adapters, state, loss = train(adapters, state, frozen)
    print(f"step {step + 1}: loss {loss:.3f}", flush=True)

llm.model = nnx.merge(graph, adapters, frozen)
show_answers("After")
qjax.lora.save(llm.model, arguments.output)
print(f"\nSaved. Use it with qjax.load(..., adapter={arguments.output!r}), or with PEFT.")
