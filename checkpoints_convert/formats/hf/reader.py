"""A Hugging Face repository, read into a `Checkpoint`."""

import dataclasses

import numpy as np

from checkpoints_convert.checkpoint import Checkpoint, StoredTensor
from checkpoints_convert.families.hf_config import Architecture, read_architecture
from checkpoints_convert.files.local import read_json
from checkpoints_convert.files.repository import Repository
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.shards import read_tensors
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES, RawTensor, TensorPool
from checkpoints_convert.formats.common.generation import read_generation_defaults
from checkpoints_convert.formats.common.weight_format import WeightFormat, take_float
from checkpoints_convert.formats.hf.kv_scales import take_kv_scales
from checkpoints_convert.formats.hf.matrices import MatrixReader
from checkpoints_convert.formats.hf.methods import choose_format
from checkpoints_convert.formats.hf.tensor_names import VISION_TENSORS, renamed
from checkpoints_convert.modules import expected_modules
from pallas_kernels import InputQuantizer

# Old releases of transformers saved these buffers, which follow from the config.
ROTARY_BUFFERS = r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)"


def read_checkpoint(repository: Repository) -> Checkpoint:
    settings = read_json(*repository.fetch("config.json"))
    architecture = read_architecture(settings)
    weight_format = choose_format(settings, repository)
    generation = read_generation_defaults(settings, _generation_settings(repository), architecture.config.vocab_size)

    # Only now that the config has been accepted are the weights downloaded.
    raw_tensors = renamed(read_tensors(repository), architecture.config)
    if architecture.config.tie_word_embeddings:
        raw_tensors, architecture = _settle_tied_head(raw_tensors, architecture)
    pool = TensorPool(repository.label, raw_tensors)
    config, paths = architecture.config, architecture.paths
    tensors, input_schemes = _take_modules(pool, architecture, weight_format)
    kv_scales = take_kv_scales(pool, config, paths, required=weight_format.promises_kv_scales)
    pool.skip(ROTARY_BUFFERS)
    if config.model_type == "gemma3":
        pool.skip(VISION_TENSORS)
    pool.check_all_used()
    if config.dtype is None:
        config = dataclasses.replace(config, dtype=tensors[f"{paths.layers}.0.{paths.attention_norm}.weight"].source)
    return Checkpoint(config, tensors, paths, input_schemes, kv_scales, generation)


def _generation_settings(repository: Repository) -> Settings:
    name = "generation_config.json"
    return read_json(*repository.fetch(name)) if name in repository else Settings({}, name)


def _settle_tied_head(tensors: list[RawTensor], architecture: Architecture) -> tuple[list[RawTensor], Architecture]:
    """A tied matrix may be stored under either name or both. A head that differs, as a quantized one does, is kept."""
    config, paths = architecture.config, architecture.paths
    head = [tensor for tensor in tensors if tensor.name.startswith(f"{paths.lm_head}.")]
    embedding = [tensor for tensor in tensors if tensor.name.startswith(f"{paths.embed_tokens}.")]
    others = [tensor for tensor in tensors if tensor not in head]
    if not head or (len(head) == len(embedding) == 1 and _look_equal(*head, *embedding)):
        return others, architecture
    if not embedding and len(head) == 1:
        return [*others, dataclasses.replace(head[0], name=f"{paths.embed_tokens}.weight")], architecture
    return tensors, architecture._replace(config=dataclasses.replace(config, tie_word_embeddings=False))


def _look_equal(a: RawTensor, b: RawTensor) -> bool:
    """Compares a sample of rows, so that opening a checkpoint does not read two large matrices."""
    if a.shape != b.shape or len(a.shape) != 2 or a.dtype != b.dtype or a.dtype not in FLOAT_TYPES:
        return False
    if a.data is None:  # only headers were read
        return True
    step = max(1, a.shape[0] // 256)
    return np.array_equal(a.array()[::step], b.array()[::step])


def _take_modules(
    pool: TensorPool, architecture: Architecture, weight_format: WeightFormat
) -> tuple[dict[str, StoredTensor], dict[str, InputQuantizer]]:
    tensors, input_schemes, matrices = {}, {}, MatrixReader(pool, architecture, weight_format)
    for module in expected_modules(architecture.config, architecture.paths):
        path = module.path(architecture.paths)
        if module.kind in ("norm", "positions"):
            tensors[f"{path}.weight"] = take_float(pool, f"{path}.weight", module.shape)
            if module.kind == "norm" and architecture.config.norm == "layer":
                tensors[f"{path}.bias"] = take_float(pool, f"{path}.bias", module.shape)
            continue
        tensors[f"{path}.weight"], inputs = matrices.weight(module)
        if inputs is not None and module.kind != "embedding":
            input_schemes[path] = inputs
        may_have_bias = module.kind == "linear" and module.layer is not None
        if may_have_bias and (bias := matrices.bias(module, required=module.name in architecture.biased)):
            tensors[f"{path}.bias"] = bias
    return tensors, input_schemes
