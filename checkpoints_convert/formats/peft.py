"""LoRA adapters in the files that PEFT reads and writes."""

import collections
import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Float32

from checkpoints_convert.errors import CheckpointError, UnsupportedError, some_of
from checkpoints_convert.families import FAMILIES
from checkpoints_convert.families.common.family import NOTHING
from checkpoints_convert.files import pytorch_files, safetensors_files
from checkpoints_convert.files.local import read_json
from checkpoints_convert.files.replacing import replace_pair
from checkpoints_convert.files.repository import Repository
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.sources import ADAPTER_CONFIG, ADAPTER_WEIGHTS, SourceLike, locate
from checkpoints_convert.files.tensor_pool import RawTensor, TensorPool
from checkpoints_convert.spec import ModelConfig, Tensor, tensors

WEIGHTS, PICKLED_WEIGHTS = ADAPTER_WEIGHTS
_PREFIX = "base_model.model."
_FACTOR = re.compile(rf"{re.escape(_PREFIX)}(?P<path>.+)\.lora_[AB]\.weight")
# PEFT also stores the base's own matrix where the head is a target, and both of these if it is asked to.
_COPY = re.compile(rf"{re.escape(_PREFIX)}(?P<path>(.+\.)?(lm_head|embed_tokens))(\.base_layer)?\.weight")
# Keys that, when set, ask for more than plain LoRA. PEFT keeps adding variants, each as "use_*" or "*_config".
_VARIANT = re.compile(
    "use_(?!rslora$).*|(?!eva_|megatron_).*_config|lora_bias|layer_replication|alora_invocation_tokens"
    "|target_parameters|trainable_token_indices|modules_to_save"
)
# The other ways to start an adapter change the base weights too, which its files do not hold.
_PLAIN_STARTS = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
# An adapter's files do not say which family it is for.
_SKIPPED = re.compile("|".join(family.skipped for family in FAMILIES.values()))


@dataclasses.dataclass(frozen=True, eq=False)
class LowRank:
    """A weight gains `scale * b @ a`."""

    a: Float32[np.ndarray, "rank K"]
    b: Float32[np.ndarray, "N rank"]
    scale: float


@dataclasses.dataclass(frozen=True)
class StoredAdapter:
    """Layers go by their Hugging Face paths. `base_weights` are those that the file holds of the model under it."""

    label: str
    changes: Mapping[str, LowRank]
    base_weights: Mapping[str, RawTensor]

    def fitted_to(self, config: ModelConfig) -> dict[str, LowRank]:
        """The changes by unfused paths, once they are found to suit the model."""
        layers, fitted = _as_held_by_transformers(config), {}
        spare = FAMILIES[config.model_type].spare(config) if config.model_type in FAMILIES else NOTHING
        changes = {path: each for path, each in self.changes.items() if not re.fullmatch(spare, f"{path}.weight")}
        if unknown := changes.keys() - layers.keys():
            raise CheckpointError(f"{self.label} adapts layers that this model does not have: {some_of(unknown)}")
        for path, change in changes.items():
            heights = [part.shape[0] for part in layers[path]]
            found, expected = (len(change.b), change.a.shape[1]), (sum(heights), layers[path][0].shape[1])
            if found != expected:
                raise CheckpointError(
                    f"{self.label} adapts {path} as a matrix of {found}, but this model's is {expected}. "
                    "It was made for another model."
                )
            for part, rows in zip(layers[path], np.split(change.b, np.cumsum(heights[:-1])), strict=True):
                fitted[part.path] = dataclasses.replace(change, b=rows)
        return fitted


def read_adapter(source: SourceLike, revision: str | None = None) -> StoredAdapter:
    if isinstance(source, str | os.PathLike) and os.path.isfile(os.path.expanduser(source)):
        raise CheckpointError(f"{source} is a file; give the adapter's folder, which holds {ADAPTER_CONFIG}")
    return read_adapter_files(locate(source, revision)[0])


def read_adapter_files(repository: Repository) -> StoredAdapter:
    config = read_adapter_config(repository)
    # A save that was killed may leave a link to nothing beside an older pickle.
    is_pickled = PICKLED_WEIGHTS in repository and not (WEIGHTS in repository and repository.fetch(WEIGHTS)[0].exists())
    (file,) = repository.weight_files(PICKLED_WEIGHTS if is_pickled else WEIGHTS)
    if not (stored := (pytorch_files if is_pickled else safetensors_files).map_tensors(file)):
        raise CheckpointError(f"{repository.label}: {file.path.name} holds no tensors")
    kept = [tensor for tensor in stored if not _SKIPPED.fullmatch(tensor.name.removeprefix(_PREFIX))]
    if others := [each.name for each in kept if not (_FACTOR.fullmatch(each.name) or _COPY.fullmatch(each.name))]:
        raise UnsupportedError(f"{repository.label} holds more than LoRA factors of linear layers: {some_of(others)}")
    pool = TensorPool(repository.label, kept)
    paths = dict.fromkeys(match["path"] for tensor in kept if (match := _FACTOR.fullmatch(tensor.name)))
    return StoredAdapter(
        repository.label,
        {_text_model_path(path): _low_rank(pool, config, path) for path in paths},
        {_text_model_path(match["path"]): tensor for tensor in kept if (match := _COPY.fullmatch(tensor.name))},
    )


def read_adapter_config(repository: Repository) -> Settings:
    config = read_json(*repository.fetch(ADAPTER_CONFIG))
    config.choice("peft_type", ("LORA",))
    config.choice("bias", ("none",), "none")
    for key, value in config.values.items():
        if value and _VARIANT.fullmatch(key):
            raise config.unsupported(key, "qjax runs plain LoRA on linear layers")
    if str(config.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
        raise config.unsupported("init_lora_weights", "that changes the base weights too, so convert it to plain LoRA")
    return config


def write_adapter(folder: Path, unfused: Mapping[str, LowRank], base: ModelConfig) -> None:
    """Other files in the folder are left alone."""
    layers, family = _as_held_by_transformers(base), FAMILIES.get(base.model_type)
    changes = {
        re.sub(r"^model\.", family.adapter_prefix(base) if family else "model.", path): _joined(parts, unfused)
        for path, parts in layers.items()
        if any(part.path in unfused for part in parts)
    }
    settings = {path: (len(each.a), _plain(each.scale * len(each.a))) for path, each in changes.items()}
    (rank, alpha), _ = collections.Counter(settings.values()).most_common(1)[0]
    names = {path.rpartition(".")[2] for path in changes}
    by_name = {path for path in layers if path.rpartition(".")[2] in names} == set(changes)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name_or_path,
        "revision": base.revision,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {path: own for path, (own, _) in settings.items() if own != rank},
        "alpha_pattern": {path: own for path, (_, own) in settings.items() if own != alpha},
        "target_modules": sorted(names if by_name else changes),
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    factors = {
        f"{_PREFIX}{path}.lora_{letter}.weight": np.ascontiguousarray(factor, np.float32)
        for path, each in changes.items()
        for letter, factor in (("A", each.a), ("B", each.b))
    }
    weights, text = safetensors.numpy.save(factors, metadata={"format": "pt"}), json.dumps(config, indent=2) + "\n"
    replace_pair(folder, {WEIGHTS: weights, ADAPTER_CONFIG: text.encode()})


def _text_model_path(path: str) -> str:
    """Without the wrapper that a multimodal model puts around it."""
    return next((ours for family in FAMILIES.values() if (ours := family.with_our_prefix(path)) != path), path)


def _as_held_by_transformers(config: ModelConfig) -> dict[str, list[Tensor]]:
    """Each of its layers that can take an adapter, and the unfused ones that make it up."""
    family, layers = FAMILIES.get(config.model_type), collections.defaultdict(list)
    for tensor in (config.head, *(each for each in tensors(config) if each.kind in ("linear", "router"))):
        layers[tensor.fused_path if family and family.fuses else tensor.path].append(tensor)
    return layers


def _joined(parts: list[Tensor], changes: Mapping[str, LowRank]) -> LowRank:
    """The changes to a fused layer's parts as one, whose rank is the sum of theirs."""
    if len(parts) == 1:
        return changes[parts[0].path]
    adapted = {part: changes[part.path] for part in parts if part.path in changes}

    def block(part: Tensor, source: Tensor) -> np.ndarray:
        change = adapted[source]
        return change.scale * change.b if part == source else np.zeros((part.shape[0], len(change.a)), np.float32)

    b = np.block([[block(part, source) for source in adapted] for part in parts])
    return LowRank(np.concatenate([change.a for change in adapted.values()]), b, 1.0)


def _plain(number: float) -> float:
    return round(number) if math.isclose(number, round(number), rel_tol=1e-12) else number


def _low_rank(pool: TensorPool, config: Settings, path: str) -> LowRank:
    a, b = (pool.peek(f"{_PREFIX}{path}.lora_{letter}.weight") for letter in "AB")
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise CheckpointError(f"{a} and its partner must be matrices, but have shapes {a.shape} and {b.shape}")
    rank = _setting(config, "rank_pattern", path, Settings.count) or config.count("r", 8)
    alpha = _setting(config, "alpha_pattern", path, Settings.positive) or config.positive("lora_alpha", 8)
    a, b = pool.take(a.name, (rank, a.shape[1])), pool.take(b.name, (b.shape[0], rank))
    return LowRank(_finite(a), _finite(b), alpha / (math.sqrt(rank) if config.flag("use_rslora", False) else rank))


def _setting(config: Settings, key: str, path: str, read: Any) -> Any:
    """The first entry whose key, a regular expression, matches the path's last parts."""
    patterns = config.section(key)
    for pattern in patterns.values:
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", path):
                return read(patterns, pattern)
        except re.error as error:
            raise CheckpointError(f"{config.file}: {pattern!r} in {key} is no regular expression: {error}") from error
    return None


def _finite(tensor: RawTensor) -> Float32[np.ndarray, "rows columns"]:
    values = np.array(tensor.array(), np.float32)
    if not np.isfinite(values).all():
        raise CheckpointError(f"{tensor} holds NaN or infinity")
    return values
