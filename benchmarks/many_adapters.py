"""Decode speed with adapters on every linear layer but the head, as a share of the same engine's without any."""

import argparse
import itertools
import statistics
import tempfile
import time

import jax
import numpy as np
from timing import print_machine

import qjax
from qjax.bench import timing


def compare(shape: str, format: str, rank: int, adapters: int, workload: timing.Workload) -> None:
    with timing.build(shape, format, workload, max_loras=adapters, max_lora_rank=rank) as llm:
        with tempfile.TemporaryDirectory() as folder:
            # A new adapter changes nothing, so both sides make the same tokens. It is as much work as any other.
            qjax.lora.save(qjax.lora.add(llm.model, rank, key=jax.random.key(0)), folder)
            for number in range(adapters):
                llm.add_adapter(str(number), folder)
        names = list(itertools.islice(itertools.cycle(llm.adapters), workload.batch_size))
        rng = np.random.default_rng(0)

        def rate(adapter: list[str] | None) -> float:
            prompts = rng.integers(llm.model.config.vocab_size, size=(workload.batch_size, workload.input_len))
            outs = llm.generate(prompts, adapter=adapter, max_tokens=workload.output_len, ignore_eos=True)
            all_decoding = max(out.timing.first_token for out in outs)
            return workload.batch_size * (workload.output_len - 1) / (time.perf_counter() - all_decoding)

        rate(None), rate(names)  # which compiles
        rounds = [(rate(None), rate(names)) for _ in range(workload.repeats)]
    base, adapted = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {workload.batch_size} | {adapters} | {base:.0f} | {adapted:.0f} | {adapted / base:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3-8b")
    parser.add_argument("--format", default="w4a16")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--output-len", type=int, default=256)
    options = parser.parse_args()
    print_machine()
    print("| Batch | Adapters | Without, tokens/s | With | Share |\n|---|---|---|---|---|")
    for batch, adapters in ((1, 1), (32, 8)):
        workload = timing.Workload(batch_size=batch, output_len=options.output_len, prefill_len=0)
        compare(options.shape, options.format, options.rank, adapters, workload)
