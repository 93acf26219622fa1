"""Whether qjax can run a checkpoint, and how large it will be, before any weights are downloaded."""

import collections
import dataclasses
import os

from checkpoints_convert.model_config import ModelConfig
from checkpoints_convert.survey import survey
from qjax.engine import checks


@dataclasses.dataclass(frozen=True, repr=False)
class Inspection:
    """What a checkpoint's config and headers say. It prints as a short report.

    Attributes:
        architecture: The `model_type` of `config.json`, or a GGUF file's architecture.
        weight_bytes: The size of the weights once loaded, before any kernel pads them. Formats that must be expanded
            take more than their files. None if the checkpoint is refused, or has only a config.
        unsupported: Why qjax cannot run it. Empty if it can.
        config: The model's sizes, or None if the model is refused.
        bytes_by_format: `weight_bytes` by the form in which tensors are stored, largest first.
    """

    architecture: str
    weight_bytes: int | None
    unsupported: list[str]
    config: ModelConfig | None
    bytes_by_format: dict[str, int]

    def __repr__(self) -> str:
        rows = [("Architecture", self.architecture)]
        if (config := self.config) is not None:
            heads = f"{config.num_attention_heads} heads ({config.num_key_value_heads} for keys and values)"
            rows.append(("Shape", f"{config.num_hidden_layers} layers, width {config.hidden_size}, {heads}"))
            rows += [("Vocabulary", f"{config.vocab_size:,}"), ("Context", f"{config.max_position_embeddings:,}")]
        if self.weight_bytes is not None:
            rows.append(("Weights", f"{_size(self.weight_bytes)} once loaded"))
            rows += [("", f"  {_size(nbytes)} {name}") for name, nbytes in self.bytes_by_format.items()]
        elif not self.unsupported:
            rows.append(("Weights", "none found; only the config was checked"))
        rows += [("Unsupported", reason) for reason in self.unsupported] or [("Supported", "yes")]
        return "\n".join(f"{label:<14}{text}" for label, text in rows)


def inspect(source: str | os.PathLike[str], *, revision: str | None = None) -> Inspection:
    """Reads a checkpoint's config and headers. From the Hub, no weights are downloaded.

    Args:
        source: Anything that `qjax.load` takes, or a folder with only a config.
        revision: A branch, tag or commit on the Hub.

    Raises:
        CheckpointError: The checkpoint is missing or broken. One that qjax cannot run gives `unsupported` instead.
    """
    if not isinstance(revision, str | None):
        raise checks.refusal("revision", "a branch, tag or commit", revision)
    architecture, config, checkpoint, unsupported = survey(source, revision)
    sizes: collections.Counter[str] = collections.Counter()
    for tensor in checkpoint.tensors.values() if checkpoint else ():
        pruned = f", {tensor.sparsity.structure} with its zeros" if tensor.sparsity else ""
        sizes[tensor.source + pruned] += tensor.nbytes or tensor.read().nbytes
    return Inspection(architecture, sizes.total() or None, unsupported, config, dict(sizes.most_common()))


def _size(nbytes: int) -> str:
    unit, name = next(((10**n, name) for n, name in ((9, "GB"), (6, "MB")) if nbytes >= 10**n), (1000, "kB"))
    return f"{nbytes / unit:.2f} {name}"
