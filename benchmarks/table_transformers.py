"""Times the speed table's transformers peer: bfloat16, random weights, and for decode a static cache, compiled."""

import statistics
import time
from typing import Any

import torch
import transformers
from table_results import Result
from table_rows import Work

from qjax.bench import SHAPES

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)
_WARM_UPS, _REPEATS = 2, 3


class TransformersTimer:
    def __init__(self, shape: str) -> None:
        sizes = {name: getattr(SHAPES[shape], name) for name in _SIZES}
        config = transformers.LlamaConfig(**sizes, eos_token_id=None)  # so that nothing ends early
        on_gpu = torch.cuda.is_available()
        with torch.device("cuda" if on_gpu else "cpu"):
            self._model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        device = torch.cuda.get_device_name() if on_gpu else "cpu"
        self._machine = f"{device}, torch {torch.__version__}, transformers {transformers.__version__}"

    def __call__(self, work: Work) -> Result:
        prompt = torch.randint(self._model.config.vocab_size, (1, work.input_len), device=self._model.device)
        if work.kind == "prefill":
            return Result(work.input_len / self._seconds(prompt, 1), self._machine)
        # On a GPU, a static cache makes `generate` compile. With a new one for each call it may record graphs anew.
        cache = transformers.StaticCache(config=self._model.config, max_cache_len=work.input_len + work.output_len)
        seconds = self._seconds(prompt, work.output_len, cache) - self._seconds(prompt, 1, cache)
        return Result((work.output_len - 1) / seconds, self._machine)

    def _seconds(self, prompt: torch.Tensor, new_tokens: int, cache: transformers.StaticCache | None = None) -> float:
        options: dict[str, Any] = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": new_tokens}
        if cache is not None:
            options["past_key_values"] = cache

        def once() -> float:
            if cache is not None:
                cache.reset()
            start = time.perf_counter()
            tokens = self._model.generate(prompt, do_sample=False, **options).cpu()
            if tokens.shape[1] != prompt.shape[1] + new_tokens:
                raise RuntimeError(f"This timing is void: transformers stopped short of {new_tokens} tokens.")
            return time.perf_counter() - start

        for _ in range(_WARM_UPS):
            once()
        return statistics.median(once() for _ in range(_REPEATS))
