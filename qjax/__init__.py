"""Run quantized language models in JAX with their weights still packed."""

import importlib
from typing import TYPE_CHECKING

__all__ = ["LLM", "CheckpointError", "Completion", "QuantizedLinear", "Score", "UnsupportedError", "generate", "load"]

if TYPE_CHECKING:
    from checkpoints_convert import CheckpointError, UnsupportedError
    from qjax.engine.outputs import Completion
    from qjax.llm import LLM
    from qjax.loading import generate, load
    from qjax.model import QuantizedLinear
    from qjax.scoring import Score
else:
    # Importing JAX takes over a second, which `qjax --help` should not wait for.
    _HOMES = {
        "LLM": "qjax.llm",
        "CheckpointError": "checkpoints_convert",
        "Completion": "qjax.engine.outputs",
        "QuantizedLinear": "qjax.model",
        "Score": "qjax.scoring",
        "UnsupportedError": "checkpoints_convert",
        "generate": "qjax.loading",
        "load": "qjax.loading",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'qjax' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
