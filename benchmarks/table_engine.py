"""Times the speed table's rows that go through `llm.generate`."""

import time
from collections.abc import Sequence

import jax
import numpy as np
from table_results import Result
from table_rows import Model, Work

from checkpoints_convert import random_checkpoint
from pallas_kernels import pages_for
from qjax.bench import SHAPES, Workload
from qjax.bench import timing as bench
from qjax.bench.device import peak_memory, read_bandwidth
from qjax.engine.capacity import bytes_to_hold
from qjax.llm import LLM
from qjax.loading import from_checkpoint
from qjax.weights import ModelOptions
from qjax.weights.estimates import pools_for


class EngineTimer:
    """One loaded model, with a cache in which each of `works` runs at once."""

    def __init__(self, model: Model, works: Sequence[Work]) -> None:
        self._llm = _load(model, works)
        device = self._llm.model.device
        self._load_peak = peak_memory(device)
        self._machine = f"{device.device_kind}, jax {jax.__version__}"

    def __call__(self, work: Work) -> Result:
        llm, share = self._llm, None
        preemptions = llm.engine.stats().preemptions
        if work.kind == "decode":
            workload = Workload(batch_size=work.batch, input_len=work.input_len, output_len=work.output_len)
            rate, _ = bench.measure(llm, workload, bench.time_decode)
            share = bench.step_bytes(llm, workload) * rate / work.batch / read_bandwidth(llm.model.device)
        elif work.kind == "prefill":
            rate, _ = bench.measure(llm, Workload(prefill_len=work.input_len), bench.time_prefill)
        else:
            rate = _output_rate(llm, work)
        if llm.engine.stats().preemptions != preemptions:
            raise RuntimeError(f"This timing is void: the cache did not hold {work.batch} sequences at once.")
        note = f"{work.batch} at once" if work.kind == "requests" else ""
        return Result(rate, self._machine, bandwidth_share=share, load_peak_bytes=self._load_peak, note=note)


def _load(model: Model, works: Sequence[Work]) -> LLM:
    checkpoint = random_checkpoint(SHAPES[model.shape], model.format)
    # No less than `qjax bench` takes, so that every model decodes through the same width of page table.
    context = max(bench.DEFAULT_PREFILL_LEN + 1, *(work.input_len + work.output_len for work in works))
    pages = max(pages_for(context), *(work.batch * pages_for(work.input_len + work.output_len) for work in works))
    llm = from_checkpoint(
        checkpoint,
        None,
        kv_cache_dtype=model.kv_cache_dtype,
        kv_cache_bytes=pages
        * bytes_to_hold(pools_for(checkpoint, ModelOptions(kv_cache_dtype=model.kv_cache_dtype)), 1),
        max_model_len=context,
        max_num_seqs=max(work.batch for work in works),
        generation_config=None,
        draft=None,
        progress=False,
        compile_ahead=False,
    )
    jax.block_until_ready(llm.model)
    return llm


def _output_rate(llm: LLM, work: Work) -> float:
    """Output tokens per second of one call for all the requests, their prompts' time included."""

    def new_prompts(count: int) -> list[list[int]]:
        return np.random.default_rng().integers(llm.model.config.vocab_size, size=(count, work.input_len)).tolist()

    def generate(prompts: list[list[int]], max_tokens: int) -> int:
        completions = llm.generate(prompts, max_tokens=max_tokens, temperature=0, ignore_eos=True)
        return sum(len(completion.token_ids) for completion in completions)

    llm.warmup()
    prompts = new_prompts(work.requests)
    start = time.perf_counter()
    return generate(prompts, work.output_len) / (time.perf_counter() - start)
