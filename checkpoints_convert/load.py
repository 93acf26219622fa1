"""The entry points."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from checkpoints_convert.checkpoint import Checkpoint
from checkpoints_convert.families import read_hf_config
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.sources import MANIFEST, Source, SourceLike, resolve
from checkpoints_convert.formats.gguf import reader as gguf_reader
from checkpoints_convert.formats.hf import reader as hf_reader
from checkpoints_convert.formats.saved import reader as saved_reader
from checkpoints_convert.spec import ModelConfig
from checkpoints_convert.tokenizers import gguf as gguf_tokenizer
from checkpoints_convert.tokenizers import hf as hf_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_checkpoint(source: SourceLike, *, revision: str | None = None) -> Checkpoint:
    """Open a checkpoint and check its tensors' names and shapes. Weights are read later, one at a time.

    These are the weights as stored: an adapter in `source` is applied by `qjax.load`.

    Args:
        source: A Hub id, "repo:Q4_K_M", "repo/file.gguf", a folder, or the path of a .gguf file.
        revision: A branch, tag or commit of a Hub repository.

    Raises:
        CheckpointError: The checkpoint is missing, damaged or inconsistent.
        UnsupportedError: It is sound, but qjax cannot run it.
    """
    return read_source(resolve(source, revision))


def read_source(source: Source) -> Checkpoint:
    repository = source.repository
    if source.gguf_names:
        checkpoint = gguf_reader.read_checkpoint(repository.weight_files(*source.gguf_names))
    else:
        checkpoint = (saved_reader if MANIFEST in repository else hf_reader).read_checkpoint(repository)
    config = dataclasses.replace(checkpoint.config, name_or_path=source.name, revision=source.revision)
    return dataclasses.replace(checkpoint, config=config)


def read_config(keys: Mapping[str, Any]) -> ModelConfig:
    """From the contents of a `config.json`."""
    return read_hf_config(Settings(keys, "config.json"))


def load_tokenizer(source: SourceLike, *, revision: str | None = None) -> "PreTrainedTokenizerBase":
    """The `transformers` tokenizer of any source that `load_checkpoint` takes. No code of the checkpoint's is run."""
    return read_tokenizer(resolve(source, revision))


def read_tokenizer(source: Source) -> "PreTrainedTokenizerBase":
    tokenizer = _stored_tokenizer(source)
    # A converter that read the template from a file with a byte order mark has kept that too.
    if isinstance(templates := tokenizer.chat_template, dict):
        tokenizer.chat_template = {name: text.lstrip("\ufeff") for name, text in templates.items()}
    elif isinstance(templates, str):
        tokenizer.chat_template = templates.lstrip("\ufeff")
    return tokenizer


def _stored_tokenizer(source: Source) -> "PreTrainedTokenizerBase":
    repository = source.repository
    if source.adapter is not None and hf_tokenizer.vocabulary_files(source.adapter):  # with the template it learned
        return hf_tokenizer.read_tokenizer(source.adapter)
    if source.gguf_names:
        return gguf_tokenizer.read_tokenizer(*repository.weight_files(source.gguf_names[0]))
    return (saved_reader if MANIFEST in repository else hf_tokenizer).read_tokenizer(repository)
