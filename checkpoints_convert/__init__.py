"""Checkpoint files of every format, read into one description: a config and lazily read, still packed tensors."""

from checkpoints_convert import spec
from checkpoints_convert.checkpoint import Checkpoint, GenerationDefaults, KVScales, Sparsity, StoredTensor
from checkpoints_convert.errors import CheckpointError, UnsupportedError, some_of
from checkpoints_convert.files.sources import resolve
from checkpoints_convert.formats.hf.arrays import read_arrays
from checkpoints_convert.formats.hf.kv_scales import read_kv_scales_file
from checkpoints_convert.formats.hf_writer.folder import check_hf_destination
from checkpoints_convert.formats.hf_writer.writer import write_hf_folder
from checkpoints_convert.formats.peft import LowRank, StoredAdapter, read_adapter, read_adapter_files, write_adapter
from checkpoints_convert.formats.saved.folder import check_destination
from checkpoints_convert.formats.saved.reader import SavedCheckpoint
from checkpoints_convert.formats.saved.writer import write_checkpoint
from checkpoints_convert.formats.synthetic import FORMATS, random_checkpoint
from checkpoints_convert.load import (
    load_checkpoint,
    load_tokenizer,
    read_config,
    read_drafter,
    read_source,
    read_tokenizer,
    survey,
)
from checkpoints_convert.spec import ModelConfig

__all__ = [
    "FORMATS",
    "Checkpoint",
    "CheckpointError",
    "GenerationDefaults",
    "KVScales",
    "LowRank",
    "ModelConfig",
    "SavedCheckpoint",
    "Sparsity",
    "StoredAdapter",
    "StoredTensor",
    "UnsupportedError",
    "check_destination",
    "check_hf_destination",
    "load_checkpoint",
    "load_tokenizer",
    "random_checkpoint",
    "read_adapter",
    "read_adapter_files",
    "read_arrays",
    "read_config",
    "read_drafter",
    "read_kv_scales_file",
    "read_source",
    "read_tokenizer",
    "resolve",
    "some_of",
    "spec",
    "survey",
    "write_adapter",
    "write_checkpoint",
    "write_hf_folder",
]
