"""Importing transformers only when a tokenizer is needed, since it takes seconds."""

import logging
from types import ModuleType


def import_transformers() -> ModuleType:
    """The module, without its notice that PyTorch is missing: qjax wants only its tokenizers."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("PyTorch was not found")

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        import transformers
    finally:
        logger.removeFilter(is_relevant)
    return transformers
