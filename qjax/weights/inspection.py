"""Whether qjax can run a checkpoint, and how large it will be, before any weights are downloaded."""

import collections
import dataclasses
import os

from checkpoints_convert import survey
from qjax import checks

SIZE_LABELS = {
    "num_hidden_layers": "Layers",
    "hidden_size": "Width",
    "num_attention_heads": "Heads",
    "num_key_value_heads": "KV heads",
    "vocab_size": "Vocabulary",
    "max_position_embeddings": "Context",
}


@dataclasses.dataclass(frozen=True, repr=False)
class Inspection:
    """What a checkpoint's config and headers say. It prints as a short report.

    Attributes:
        architecture: The `model_type` of `config.json`, or a GGUF file's architecture.
        weight_bytes: The size of the weights once loaded, before any kernel pads them. Formats that must be expanded
            take more than their files. None if the checkpoint is refused, or has only a config.
        unsupported: Why qjax cannot run it. Empty if it can.
        sizes: The model's sizes, by their names in Llama's `config.json`. Empty if the model is refused.
        bytes_by_format: `weight_bytes` by the form in which tensors are stored, largest first.
    """

    architecture: str
    weight_bytes: int | None
    unsupported: list[str]
    sizes: dict[str, int]
    bytes_by_format: dict[str, int]

    def __repr__(self) -> str:
        rows = [("Architecture", self.architecture)]
        rows += [(SIZE_LABELS[name], f"{size:,}") for name, size in self.sizes.items()]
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
    sizes = {name: getattr(config, name) for name in SIZE_LABELS} if config else {}
    by_format: collections.Counter[str] = collections.Counter()
    for tensor in checkpoint.tensors.values() if checkpoint else ():
        pruned = f", {tensor.sparsity.structure} with its zeros" if tensor.sparsity else ""
        by_format[tensor.source + pruned] += tensor.nbytes or tensor.read().nbytes
    return Inspection(architecture, by_format.total() or None, unsupported, sizes, dict(by_format.most_common()))


def _size(nbytes: int) -> str:
    unit, name = next(((10**n, name) for n, name in ((9, "GB"), (6, "MB")) if nbytes >= 10**n), (1000, "kB"))
    return f"{nbytes / unit:.2f} {name}"
