"""Importing transformers only when a tokenizer is needed, since it takes seconds."""

import importlib
import logging
import sys
from types import ModuleType


def import_transformers() -> ModuleType:
    """The module, without its notice that PyTorch is missing: qjax wants only its tokenizers."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("PyTorch was not found")

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        importlib.import_module("transformers")
    finally:
        logger.removeFilter(is_relevant)
    return sys.modules["transformers"]  # It replaces itself, and a thread that had to wait for it gets the old one.
