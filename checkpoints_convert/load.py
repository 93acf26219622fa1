"""The two entry points."""

from typing import TYPE_CHECKING

from checkpoints_convert.checkpoint import Checkpoint
from checkpoints_convert.gguf import reader as gguf_reader
from checkpoints_convert.gguf import tokenizer as gguf_tokenizer
from checkpoints_convert.hf import reader as hf_reader
from checkpoints_convert.hf import tokenizer as hf_tokenizer
from checkpoints_convert.saved import reader as saved_reader
from checkpoints_convert.saved.folder import MANIFEST
from checkpoints_convert.sources import Source, SourceLike, resolve

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_checkpoint(source: SourceLike, *, revision: str | None = None) -> Checkpoint:
    """Open a checkpoint and check its tensors' names and shapes. Weights are read later, one at a time.

    Args:
        source: A Hub id, "repo:Q4_K_M", "repo/file.gguf", a folder, or the path of a .gguf file.
        revision: A branch, tag or commit of a Hub repository.

    Raises:
        CheckpointError: The checkpoint is missing, damaged or inconsistent.
        UnsupportedError: It is sound, but qjax cannot run it.
    """
    return read_source(resolve(source, revision))


def read_source(source: Source) -> Checkpoint:
    repository, gguf_names = source
    if gguf_names:
        return gguf_reader.read_checkpoint(repository.weight_files(*gguf_names))
    return (saved_reader if MANIFEST in repository else hf_reader).read_checkpoint(repository)


def load_tokenizer(source: SourceLike, *, revision: str | None = None) -> "PreTrainedTokenizerBase":
    """The `transformers` tokenizer of any source that `load_checkpoint` takes. No code of the checkpoint's is run."""
    repository, gguf_names = resolve(source, revision)
    if gguf_names:
        return gguf_tokenizer.read_tokenizer(*repository.weight_files(gguf_names[0]))
    return (saved_reader if MANIFEST in repository else hf_tokenizer).read_tokenizer(repository)
