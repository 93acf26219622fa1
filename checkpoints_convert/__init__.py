"""Checkpoint files of every format, read into one description: a config and lazily read, still packed tensors."""

from checkpoints_convert.checkpoint import (
    Checkpoint,
    GenerationDefaults,
    KVScales,
    ModulePaths,
    Sparsity,
    StoredTensor,
    expert_path,
)
from checkpoints_convert.errors import CheckpointError, UnsupportedError, some_of
from checkpoints_convert.families.hf_config import read_architecture
from checkpoints_convert.files.safetensors_files import NUMPY_NAMES
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.sources import ADAPTER_CONFIG, resolve
from checkpoints_convert.formats.common.generation import (
    read_generation,
    read_generation_defaults,
    read_gguf_generation,
    write_generation,
)
from checkpoints_convert.formats.gguf.reader import PATHS, gguf_stem
from checkpoints_convert.formats.hf.kv_scales import read_kv_scales_file
from checkpoints_convert.formats.peft import LowRank, StoredAdapter, read_adapter, read_adapter_files, write_adapter
from checkpoints_convert.formats.saved.folder import check_destination
from checkpoints_convert.formats.saved.reader import SavedCheckpoint
from checkpoints_convert.formats.saved.writer import write_checkpoint
from checkpoints_convert.formats.synthetic import FORMATS, gguf_type, random_checkpoint
from checkpoints_convert.load import load_checkpoint, load_tokenizer, read_source, read_tokenizer
from checkpoints_convert.modules import expected_modules
from checkpoints_convert.spec import ModelConfig
from checkpoints_convert.survey import survey

__all__ = [
    "ADAPTER_CONFIG",
    "FORMATS",
    "NUMPY_NAMES",
    "PATHS",
    "Checkpoint",
    "CheckpointError",
    "GenerationDefaults",
    "KVScales",
    "LowRank",
    "ModelConfig",
    "ModulePaths",
    "SavedCheckpoint",
    "Settings",
    "Sparsity",
    "StoredAdapter",
    "StoredTensor",
    "UnsupportedError",
    "check_destination",
    "expected_modules",
    "expert_path",
    "gguf_stem",
    "gguf_type",
    "load_checkpoint",
    "load_tokenizer",
    "random_checkpoint",
    "read_adapter",
    "read_adapter_files",
    "read_architecture",
    "read_generation",
    "read_generation_defaults",
    "read_gguf_generation",
    "read_kv_scales_file",
    "read_source",
    "read_tokenizer",
    "resolve",
    "some_of",
    "survey",
    "write_adapter",
    "write_checkpoint",
    "write_generation",
]
