"""Run quantized language models in JAX with their weights still packed."""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "LLM",
    "CheckpointError",
    "Comparison",
    "Completion",
    "Inspection",
    "QuantizedLinear",
    "Score",
    "UnsupportedError",
    "compare",
    "generate",
    "inspect",
    "load",
]

if TYPE_CHECKING:
    from checkpoints_convert import CheckpointError, UnsupportedError
    from qjax.comparison import Comparison, compare
    from qjax.engine.outputs import Completion
    from qjax.inspection import Inspection, inspect
    from qjax.llm import LLM
    from qjax.loading import generate, load
    from qjax.model import QuantizedLinear
    from qjax.scoring import Score
else:
    # Importing JAX takes over a second, which `qjax --help` should not wait for.
    _HOMES = {
        "LLM": "qjax.llm",
        "CheckpointError": "checkpoints_convert",
        "Comparison": "qjax.comparison",
        "Completion": "qjax.engine.outputs",
        "Inspection": "qjax.inspection",
        "QuantizedLinear": "qjax.model",
        "Score": "qjax.scoring",
        "UnsupportedError": "checkpoints_convert",
        "compare": "qjax.comparison",
        "generate": "qjax.loading",
        "inspect": "qjax.inspection",
        "load": "qjax.loading",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'qjax' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
