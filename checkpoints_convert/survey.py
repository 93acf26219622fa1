"""What a checkpoint's config and headers tell, without its weights."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from checkpoints_convert.checkpoint import Checkpoint
from checkpoints_convert.errors import UnsupportedError
from checkpoints_convert.families import read_hf_config
from checkpoints_convert.files.gguf_container import read_header
from checkpoints_convert.files.local import read_json
from checkpoints_convert.files.shards import weight_file_names
from checkpoints_convert.files.sources import MANIFEST, SourceLike, resolve
from checkpoints_convert.formats.hf.methods import choose_format
from checkpoints_convert.formats.peft import read_adapter_config
from checkpoints_convert.load import read_source
from checkpoints_convert.spec import ModelConfig

Result = TypeVar("Result")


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
