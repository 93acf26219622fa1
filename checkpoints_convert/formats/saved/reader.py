"""Opening a saved model."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from checkpoints_convert.checkpoint import Checkpoint, StoredTensor
from checkpoints_convert.errors import CheckpointError, some_of
from checkpoints_convert.files.repository import Repository
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.sources import MANIFEST
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES
from checkpoints_convert.formats.common.generation import read_generation
from checkpoints_convert.formats.saved.arrays import ArrayReader, fetch_shards
from checkpoints_convert.formats.saved.config import read_config, read_kv_scales
from checkpoints_convert.formats.saved.folder import open_data, read_manifest
from checkpoints_convert.formats.saved.migration import read_flat_config
from checkpoints_convert.formats.saved.schemes import read_inputs
from checkpoints_convert.formats.saved.tensors import read_tensor
from checkpoints_convert.spec import ModelConfig, MtpConfig, tensors
from checkpoints_convert.tokenizers import hf as hf_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TOKENIZER_FOLDER = "tokenizer"
# Starts the names of a drafting head's arrays.
HEAD_PREFIX = "head."


@dataclasses.dataclass(frozen=True)
class SavedCheckpoint(Checkpoint):
    """`options` has the `dtype` and `kv_cache_dtype` that the model ran with, or "auto" where that gives the same."""

    options: Mapping[str, str] = dataclasses.field(default_factory=dict)


def read_checkpoint(repository: Repository) -> SavedCheckpoint:
    manifest = read_manifest(*repository.fetch(MANIFEST))
    data, sizes = open_data(repository, manifest)
    checkpoint = from_manifest(manifest, data)
    if repository.open_remote is None:  # otherwise only a description is wanted
        fetch_shards(data, sizes)
    return checkpoint


def from_manifest(manifest: Settings, data: Repository) -> SavedCheckpoint:
    """Checks that the manifest is whole and consistent. No other file is opened until a tensor is read."""
    with manifest.blamed():
        config = read_config(manifest) if manifest.count("version") >= 3 else read_flat_config(manifest)
    arrays = ArrayReader(manifest.section("arrays"), data)
    model, head = _read_weights(manifest, config, arrays), None
    if entry := manifest.section("head"):
        head = _read_weights(entry, MtpConfig.of(config), arrays, HEAD_PREFIX)
    arrays.check_all_claimed()

    options = manifest.section("options")
    return SavedCheckpoint(
        config=config,
        tensors=model.tensors,
        input_schemes=model.input_schemes,
        open_head=None if head is None else lambda: head,
        kv_scales=read_kv_scales(manifest.section("kv_scales"), config),
        generation=read_generation(manifest.section("generation")),
        options={
            "dtype": options.choice("dtype", ("auto", *FLOAT_TYPES)),
            "kv_cache_dtype": options.choice("kv_cache_dtype", ("auto", "fp8_e5m2")),
        },
    )


def read_tokenizer(repository: Repository) -> "PreTrainedTokenizerBase":
    data, _ = open_data(repository, read_manifest(*repository.fetch(MANIFEST)))
    prefix = f"{TOKENIZER_FOLDER}/"
    names = frozenset(name.removeprefix(prefix) for name in data.names if name.startswith(prefix))
    # transformers would go on without a lost chat template or config.
    if missing := [name for name in names if not data.locate(prefix + name).is_file()]:
        raise CheckpointError(f"the tokenizer of {data.label} has lost {some_of(missing)}; copy or save it again")
    return hf_tokenizer.read_tokenizer(Repository(data.label, names, lambda name: data.locate(prefix + name)))


def _read_weights(section: Settings, config: ModelConfig, arrays: ArrayReader, prefix: str = "") -> Checkpoint:
    stored, inputs = _read_tensors(section.section("tensors"), config, arrays, prefix), section.section("inputs")
    linears = {each.path: each for each in (*tensors(config), config.head) if each.multiplies}
    if strays := inputs.values.keys() - linears.keys():
        raise CheckpointError(f"{MANIFEST} has inputs for {some_of(strays)}, which are not linear layers of the model")
    schemes = {
        path: read_inputs(inputs.section(path), linears[path].experts if linears[path].kind == "experts" else None)
        for path in inputs.values
    }
    return Checkpoint(config, stored, schemes)


def _read_tensors(entries: Settings, config: ModelConfig, arrays: ArrayReader, prefix: str) -> dict[str, StoredTensor]:
    shapes: dict[str, tuple[int, ...]] = {f"{config.head.path}.bias": (config.vocab_size,)}
    for tensor in tensors(config):
        if (name := tensor.name) not in entries:
            raise CheckpointError(f"{MANIFEST} lists no tensor {prefix}{name}, which its config calls for")
        shapes[name] = tensor.shape
        if tensor.biased or tensor.kind in ("linear", "norm"):
            shapes[f"{tensor.path}.bias"] = tensor.shape[:1]
    if strays := entries.values.keys() - shapes.keys():
        raise CheckpointError(f"{MANIFEST} lists tensors that its config has no place for: {some_of(strays)}")
    return {name: read_tensor(prefix + name, entries.section(name), shapes[name], arrays) for name in entries.values}
