"""The entry points, which choose a source's reader."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from checkpoints_convert.checkpoint import Checkpoint
from checkpoints_convert.errors import UnsupportedError
from checkpoints_convert.families import read_hf_config
from checkpoints_convert.files.gguf_container import read_header
from checkpoints_convert.files.local import read_json
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.shards import weight_file_names
from checkpoints_convert.files.sources import MANIFEST, Source, SourceLike, resolve
from checkpoints_convert.formats.gguf import reader as gguf_reader
from checkpoints_convert.formats.hf import drafters as hf_drafters
from checkpoints_convert.formats.hf import reader as hf_reader
from checkpoints_convert.formats.hf.methods import choose_format
from checkpoints_convert.formats.peft import read_adapter_config
from checkpoints_convert.formats.saved import reader as saved_reader
from checkpoints_convert.spec import ModelConfig
from checkpoints_convert.tokenizers import gguf as gguf_tokenizer
from checkpoints_convert.tokenizers import hf as hf_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Result = TypeVar("Result")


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


def read_drafter(source: Source, target: ModelConfig) -> Checkpoint:
    """A drafter that was trained for `target`, whose config is a `DrafterConfig`, or else an ordinary model."""
    is_hf = not source.gguf_names and MANIFEST not in source.repository
    return (hf_drafters.read_drafter(source.repository, target) if is_hf else None) or read_source(source)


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


class Survey(NamedTuple):
    """`config` is None if the model is refused, and `checkpoint` also if there are no weights.

    Of a checkpoint that is still on the Hub, trust only sizes and schemes: none of its tensors has been read.
    """

    architecture: str
    config: ModelConfig | None
    checkpoint: Checkpoint | None
    unsupported: list[str]


def survey(source: SourceLike, revision: str | None) -> Survey:
    """Refusals are collected. A damaged checkpoint still raises `CheckpointError`."""
    resolved = resolve(source, revision, headers_only=True)
    repository, gguf_names = resolved.repository, resolved.gguf_names
    reasons: list[str] = []

    def attempt(step: Callable[[], Result]) -> Result | None:
        try:
            return step()
        except UnsupportedError as error:
            reasons.append(str(error))
            return None

    if (adapter := resolved.adapter) is not None:
        attempt(lambda: read_adapter_config(adapter))
    if gguf_names:
        header = attempt(lambda: read_header(*repository.weight_files(gguf_names[0])))
        name = header.metadata.text("general.architecture") if header else "unknown"
        config, has_weights = None, True
    elif MANIFEST in repository:
        name, config, has_weights = "unknown", None, True
    else:
        settings = read_json(*repository.fetch("config.json"))
        name, config = settings.text("model_type"), attempt(lambda: read_hf_config(settings))
        attempt(lambda: choose_format(settings, repository))
        has_weights = bool(attempt(lambda: weight_file_names(repository)))
    checkpoint = attempt(lambda: read_source(resolved)) if has_weights and not reasons else None
    if checkpoint is None:
        return Survey(name, config, None, reasons)
    return Survey(checkpoint.config.model_type, checkpoint.config, checkpoint, reasons)
