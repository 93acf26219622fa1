"""Run quantized language models in JAX with their weights still packed."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Cache",
    "CheckpointError",
    "Comparison",
    "Completion",
    "Generation",
    "Inspection",
    "QuantizedLinear",
    "Score",
    "UnsupportedError",
    "compare",
    "export",
    "generate",
    "generate_tokens",
    "init_cache",
    "inspect",
    "load",
    "lora",
    "prefill",
    "step",
    "token_logprobs",
]

if TYPE_CHECKING:
    from checkpoints_convert import CheckpointError, UnsupportedError
    from qjax import lora
    from qjax.engine.scores import Score
    from qjax.evaluation.comparison import Comparison, compare
    from qjax.llm import LLM
    from qjax.loading import generate, load
    from qjax.model import QuantizedLinear
    from qjax.text.outputs import Completion
    from qjax.transforms.exporting import export
    from qjax.transforms.generation import Generation, generate_tokens
    from qjax.transforms.likelihood import token_logprobs
    from qjax.transforms.stepping import Cache, init_cache, prefill, step
    from qjax.weights.inspection import Inspection, inspect
else:
    # Importing JAX takes over a second, which `qjax --help` should not wait for.
    _HOMES = {
        "LLM": "qjax.llm",
        "Cache": "qjax.transforms.stepping",
        "CheckpointError": "checkpoints_convert",
        "Comparison": "qjax.evaluation.comparison",
        "Completion": "qjax.text.outputs",
        "Generation": "qjax.transforms.generation",
        "Inspection": "qjax.weights.inspection",
        "QuantizedLinear": "qjax.model",
        "Score": "qjax.engine.scores",
        "UnsupportedError": "checkpoints_convert",
        "compare": "qjax.evaluation.comparison",
        "export": "qjax.transforms.exporting",
        "generate": "qjax.loading",
        "generate_tokens": "qjax.transforms.generation",
        "init_cache": "qjax.transforms.stepping",
        "inspect": "qjax.weights.inspection",
        "load": "qjax.loading",
        "prefill": "qjax.transforms.stepping",
        "step": "qjax.transforms.stepping",
        "token_logprobs": "qjax.transforms.likelihood",
    }

    def __getattr__(name: str) -> object:
        if name == "lora":
            return importlib.import_module("qjax.lora")
        if name not in _HOMES:
            raise AttributeError(f"module 'qjax' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
