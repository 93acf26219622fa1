"""Building a model and timing it, on the wall clock, through `llm.generate`."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from checkpoints_convert import load_checkpoint, load_tokenizer, random_checkpoint
from pallas_kernels import PAGE_SIZE, pages_for
from qjax import checks
from qjax.bench.device import peak_memory, read_bandwidth
from qjax.bench.report import Report
from qjax.bench.shapes import SHAPES
from qjax.llm import LLM
from qjax.loading import from_checkpoint
from qjax.summary import step_weight_bytes
from qjax.text.outputs import Completion

DEFAULT_PREFILL_LEN = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """Decode continues `batch_size` prompts. Prefill reads one prompt of `prefill_len` tokens.

    A `prefill_len` of None is 2048, or the longest prompt that the model takes if that is less. 0 skips prefill.
    """

    batch_size: int = 1
    input_len: int = 128
    output_len: int = 128
    prefill_len: int | None = None
    temperature: float = 0.0
    repeats: int = 3

    def __post_init__(self) -> None:
        for name, minimum in {"batch_size": 1, "input_len": 1, "output_len": 2, "prefill_len": 0, "repeats": 1}.items():
            checks.optional_integer(name, getattr(self, name), minimum=minimum)

    def prefill_tokens(self, max_model_len: int) -> int:
        return min(DEFAULT_PREFILL_LEN, max_model_len - 1) if self.prefill_len is None else self.prefill_len


DEFAULT_WORKLOAD = Workload()
Timer = Callable[[LLM, Workload], float]


def build(
    source: str,
    format: str | None = None,
    workload: Workload = DEFAULT_WORKLOAD,
    *,
    revision: str | None = None,
    **load_options: Any,
) -> LLM:
    """A checkpoint, or a named shape with random weights in `format`, with a cache no larger than `workload` needs."""
    if format is None:
        if source in SHAPES:
            raise ValueError(f"{source} is a shape, so it needs a format, such as w4a16. For a folder, use ./{source}.")
        checkpoint, tokenizer = load_checkpoint(source, revision=revision), load_tokenizer(source, revision=revision)
    elif source in SHAPES:
        checkpoint, tokenizer = random_checkpoint(SHAPES[source], format), None
    else:
        raise ValueError(f"A format needs one of the shapes {', '.join(SHAPES)}, not {source!r}.")
    context = checkpoint.config.max_position_embeddings
    longest = max(workload.input_len + workload.output_len, workload.prefill_tokens(context) + 1)
    if longest > context:
        raise ValueError(f"The workload needs {longest} tokens, but the model's context is {context}.")
    options: dict[str, Any] = {"max_model_len": longest, "max_num_seqs": workload.batch_size, "generation_config": None}
    options |= {"draft": None} | load_options  # random weights repeat themselves, which would flatter drafts
    llm = from_checkpoint(checkpoint, tokenizer, compile_ahead=False, **options)  # which would disturb the timing
    jax.block_until_ready(llm.model)
    return llm


def time_decode(llm: LLM, workload: Workload) -> float:
    """Tokens per second over the whole batch, from when every prompt has its first token."""
    capacity, length = llm.engine.capacity, workload.input_len + workload.output_len
    at_once = capacity.sequences_at_once(length)
    if length > capacity.max_model_len or workload.batch_size > at_once:
        raise ValueError(
            f"A batch of {workload.batch_size} x {length} tokens does not run at once. "
            "Raise kv_cache_bytes, max_num_seqs or max_model_len."
        )
    completions = _generate(
        llm, _new_prompts(llm, workload.batch_size, workload.input_len), workload.output_len, workload
    )
    timings = [completion.timing for completion in completions if completion.timing]
    seconds = max(timing.last_token for timing in timings) - max(timing.first_token for timing in timings)
    return sum(len(completion.token_ids) - 1 for completion in completions) / seconds


def time_prefill(llm: LLM, workload: Workload) -> float:
    """Prompt tokens per second, from the call until its one new token is back."""
    (prompt,) = _new_prompts(llm, 1, workload.prefill_tokens(llm.engine.capacity.max_model_len))
    return _prefill_rate(llm, prompt, workload, reused=0)


def time_reused_prefill(llm: LLM, workload: Workload) -> float:
    """`time_prefill` for a prompt that is new only in its last page, or two."""
    length = workload.prefill_tokens(llm.engine.capacity.max_model_len)
    (earlier, other), reused = _new_prompts(llm, 2, length), _reusable_tokens(llm, length)
    _generate(llm, [earlier], 1, workload)
    return _prefill_rate(llm, earlier[:reused] + other[reused:], workload, reused)


def warm_up(llm: LLM, workload: Workload, timer: Timer = time_decode) -> float:
    """Runs `timer` once, so that it compiles nothing afterwards, and gives the seconds that took."""
    return _clocked(lambda: timer(llm, workload))[1]


def measure(llm: LLM, workload: Workload, timer: Timer = time_decode) -> tuple[float, float]:
    """The median rate after warming up, and the seconds that compiling added to the first call."""
    first_seconds = warm_up(llm, workload, timer)
    rates, seconds = zip(*(_clocked(lambda: timer(llm, workload)) for _ in range(workload.repeats)), strict=True)
    return statistics.median(rates), max(first_seconds - statistics.median(seconds), 0.0)


def step_bytes(llm: LLM, workload: Workload) -> int:
    """What a decode step cannot avoid reading. That leaves out padding and an untied embedding table."""
    length = workload.input_len + workload.output_len // 2
    read = ((PAGE_SIZE if pool.recurrent else min(length, pool.window or length), pool) for pool in llm.model.pools)
    cache = workload.batch_size * sum(tokens * pool.page_bytes for tokens, pool in read) // PAGE_SIZE
    return step_weight_bytes(llm.summary(), workload.batch_size) + cache


def run(
    source: str,
    format: str | None = None,
    workload: Workload = DEFAULT_WORKLOAD,
    **load_options: Any,
) -> Report:
    """Builds a model as `build` does, and measures all of it."""
    llm, load_seconds = _clocked(lambda: build(source, format, workload, **load_options))
    with llm:
        summary, device, capacity = llm.summary(), llm.model.device, llm.engine.capacity
        workload = dataclasses.replace(workload, prefill_len=workload.prefill_tokens(capacity.max_model_len))
        # The peak cannot be reset, so the phase that needs less memory goes first.
        decode_rate, decode_compile = measure(llm, workload, time_decode)
        decode_peak = peak_memory(device)
        prefill_rate, prefill_compile = measure(llm, workload, time_prefill) if workload.prefill_len else (None, 0.0)
        prefill_peak = peak_memory(device) if workload.prefill_len else None
        length = workload.prefill_tokens(capacity.max_model_len)
        reused = _reusable_tokens(llm, length)
        reused_rate = measure(llm, workload, time_reused_prefill)[0] if reused else None
        bytes_per_step, cache_bytes = step_bytes(llm, workload), capacity.nbytes
    bandwidth = read_bandwidth(device)
    return Report(
        model=source,
        format=format,
        device=device.device_kind,
        jax_version=jax.__version__,
        dtype=summary.dtype.name,
        kv_cache_dtype=summary.kv_cache_dtype,
        attention=dict(summary.attention),
        layers=len(summary.layers),
        layers_on_kernels=sum(layer.kernel != "xla" for layer in summary.layers.values()),
        **dataclasses.asdict(workload),
        decode_tokens_per_second=decode_rate,
        prefill_tokens_per_second=prefill_rate,
        first_token_seconds=length / prefill_rate if prefill_rate else None,
        reused_first_token_seconds=length / reused_rate if reused_rate else None,
        reused_tokens=reused,
        step_bytes=bytes_per_step,
        bandwidth=bandwidth,
        bandwidth_share=bytes_per_step * decode_rate / workload.batch_size / bandwidth,
        load_seconds=load_seconds,
        compile_seconds=decode_compile + prefill_compile,
        weight_bytes=summary.weight_bytes,
        cache_bytes=cache_bytes,
        peak_bytes_after_decode=decode_peak,
        peak_bytes_after_prefill=prefill_peak,
    )


def _reusable_tokens(llm: LLM, length: int) -> int:
    """A recurrent state is kept from a page earlier."""
    return max(pages_for(length) - 1 - any(pool.recurrent for pool in llm.model.pools), 0) * PAGE_SIZE


def _prefill_rate(llm: LLM, prompt: list[int], workload: Workload, reused: int) -> float:
    before = llm.engine.stats().prompt_tokens_reused
    _, seconds = _clocked(lambda: _generate(llm, [prompt], 1, workload))
    if (found := llm.engine.stats().prompt_tokens_reused - before) != reused:
        raise RuntimeError(f"This timing is void: the engine reused {found} of the prompt's tokens, not {reused}.")
    return len(prompt) / seconds


def _new_prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    """Different each time, so that no run reuses the pages of the one before."""
    return np.random.default_rng().integers(llm.model.config.vocab_size, size=(count, length)).tolist()


def _generate(llm: LLM, prompts: list[list[int]], max_tokens: int, workload: Workload) -> list[Completion]:
    return llm.generate(prompts, max_tokens=max_tokens, temperature=workload.temperature, ignore_eos=True)


def _clocked(action: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return action(), time.perf_counter() - start
