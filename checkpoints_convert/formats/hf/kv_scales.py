"""Scales for an fp8 cache, from a checkpoint's tensors or from vLLM's `kv_cache_scales.json`."""

import os
from pathlib import Path

import numpy as np
from jaxtyping import Float32

from checkpoints_convert.checkpoint import KVScales
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.files.local import read_json
from checkpoints_convert.files.scales import check_all_zero, read_divisor
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import FLOAT_TYPES, TensorPool, squeezed
from checkpoints_convert.formats.common.weight_format import Fp8Cache
from checkpoints_convert.spec import ModelConfig, tensors

# Under `self_attn.`, with {0} standing for "k" or "v".
SCALE_SPELLINGS = ("{0}_scale", "kv_scale", "{0}_proj.output_scale", "{0}_proj.{0}_scale")
ZERO_POINT_SPELLINGS = ("{0}_zero_point", "{0}_proj.output_zero_point")
KEY_ROLES = ("k", "latent.kv_down")
# These serve kernels that round queries and attention weights too. qjax rounds only what it caches.
QUERY_SCALES = r".*\.self_attn\.(q_scale|q_zero_point|q_proj\.q_scale|q_proj\.output_scale|prob_(output_)?scale)"


def take_kv_scales(pool: TensorPool, config: ModelConfig, asked: Fp8Cache) -> KVScales | None:
    """The scales stored among the weights. If any is there, all must be."""
    pool.skip(QUERY_SCALES)
    modules = {each.layer: each.path.rpartition(".")[0] for each in tensors(config) if each.role in KEY_ROLES}
    names = (name for module in modules.values() for part in "kv" for name in _names(module, part, SCALE_SPELLINGS))
    scales = np.ones((2, config.num_hidden_layers, config.num_key_value_heads), np.float32)
    if asked != "stored" and not any(name in pool for name in names):
        return KVScales(*scales) if asked else None
    for layer, mixer in config.attention.items():
        module = modules[layer if mixer.lender is None else mixer.lender]
        scales[:, layer, : mixer.kv_heads] = [_take_scale(pool, module, part, mixer.kv_heads) for part in "kv"]
    return KVScales(*scales)


def _names(module: str, part: str, spellings: tuple[str, ...]) -> list[str]:
    return [f"{module}.{spelling.format(part)}" for spelling in spellings]


def _take_scale(pool: TensorPool, module: str, part: str, kv_heads: int) -> Float32[np.ndarray, " kv_heads"]:
    name = pool.spelling(*_names(module, part, SCALE_SPELLINGS))
    if name not in pool:
        raise CheckpointError(f"{pool.label} has no {name}; an fp8 cache needs key and value scales for every layer")
    shape = (kv_heads,) if squeezed(pool.peek(name).shape) else ()
    for zero_point in _names(module, part, ZERO_POINT_SPELLINGS):
        if zero_point in pool:
            check_all_zero(pool.take(zero_point, shape, ("float8_e4m3fn", "int8", *FLOAT_TYPES)))
    return np.broadcast_to(read_divisor(pool.take(name, shape)), kv_heads)


def read_kv_scales_file(path: str | os.PathLike[str], config: ModelConfig) -> KVScales:
    """Read a `kv_cache_scales.json`. Each rank's scale covers the KV heads that it held, whatever our own mesh is."""
    document = read_json(Path(os.path.expanduser(path)))
    if document.text("model_type", config.model_type) != config.model_type:
        raise document.invalid("model_type", f"that of the model, {config.model_type!r}")
    cache = document.section("kv_cache")
    cache.choice("dtype", ("float8_e4m3fn",))
    ranks = cache.section("scaling_factor")
    kv_heads, count = config.num_key_value_heads, len(ranks.values)
    if not count or set(ranks.values) != set(map(str, range(count))):
        raise cache.invalid("scaling_factor", "an object whose keys are the ranks, counted from 0")
    if kv_heads % count and count % kv_heads:
        raise CheckpointError(f"{document.file} has {count} ranks, which cannot share the model's {kv_heads} KV heads")
    by_rank = np.stack([_rank_scales(ranks, rank, config.num_hidden_layers) for rank in range(count)], axis=1)
    if count <= kv_heads:
        scales = by_rank.repeat(kv_heads // count, axis=1)
    else:  # several ranks held copies of one head, and the largest of their scales clips least
        scales = by_rank.reshape(len(by_rank), kv_heads, -1).max(axis=2)
    return KVScales(scales, scales.copy())


def _rank_scales(ranks: Settings, rank: int, layers: int) -> Float32[np.ndarray, " layers"]:
    scales = ranks.section(str(rank))
    if len(scales.values) != layers:
        raise CheckpointError(f"{ranks.file}: rank {rank} lists {len(scales.values)} layers; the model has {layers}")
    limits = np.finfo(np.float32)
    for layer in map(str, range(layers)):
        if not float(limits.tiny) <= scales.positive(layer) <= float(limits.max):
            raise scales.invalid(layer, "within the range of float32")
    return np.array([scales.get(str(layer)) for layer in range(layers)], np.float32)
