"""Decode speed of `qjax.generate_tokens`, under the user's own `jit` and exported, beside `llm.generate`'s.

The function returns only at its end, so its prefill is taken out by subtracting a run with half the tokens.
"""

import argparse
import functools

import jax
import numpy as np
from timing import print_machine, seconds_each

import qjax
from qjax.bench import timing


def compare(shape: str, format: str, batch: int) -> None:
    workload = timing.Workload(batch_size=batch, prefill_len=0)
    with timing.build(shape, format, workload) as llm:
        engine_rate, _ = timing.measure(llm, workload)
        prompts = np.random.default_rng(0).integers(llm.model.config.vocab_size, size=(batch, workload.input_len))
        arguments = prompts, np.full(batch, workload.input_len), jax.random.key(0)
        jit = functools.partial(jax.jit, compiler_options=llm.model.target.compiler_options)
        seconds, results = {}, {}
        for count in (workload.output_len // 2, workload.output_len):
            serve = functools.partial(qjax.generate_tokens, max_tokens=count)
            run = functools.partial(jit(serve), llm.model, *arguments)
            seconds[count], results[count] = seconds_each(run, 1), run()
        (few, few_seconds), (many, many_seconds) = seconds.items()
        rate = batch * (many - few) / (many_seconds - few_seconds)
        print(f"batch {batch}: {rate:.0f} tokens/s, llm.generate {engine_rate:.0f}, ratio {rate / engine_rate:.2f}")

        exported, weights = qjax.export(serve, llm.model, *arguments)
        reloaded = jit(jax.export.deserialize(exported.serialize()).call)
        is_same = np.array_equal(reloaded(weights, *arguments)["token_ids"], results[many].token_ids)
        print(f"batch {batch}: the reloaded export gives {'the same' if is_same else 'OTHER'} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3-8b")
    parser.add_argument("--format", default="w4a16")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    options = parser.parse_args()
    print_machine()
    for batch in options.batches:
        compare(options.shape, options.format, batch)
