"""Checkpoint files of every format, read into one description: a config and lazily read, still packed tensors."""

from checkpoints_convert.errors import CheckpointError, UnsupportedError
from checkpoints_convert.load import load_checkpoint, load_tokenizer

__all__ = ["CheckpointError", "UnsupportedError", "load_checkpoint", "load_tokenizer"]
