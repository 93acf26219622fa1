"""Assembling a decoder from a checkpoint."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from checkpoints_convert.checkpoint import Checkpoint
from pallas_kernels import backends
from pallas_kernels.attention.api import choose_causal, choose_paged
from pallas_kernels.kv_pages import KVFormat
from qjax.model.attention import Attention
from qjax.model.decoder import Decoder, DecoderLayer
from qjax.model.layers import MLP
from qjax.model.options import FP8_CACHES, ModelOptions
from qjax.model.sharding import Shard
from qjax.model.weights import WeightLoader
from qjax.summary import Summary

WHOLE_MODEL = Shard()


def build_model(
    checkpoint: Checkpoint,
    options: ModelOptions,
    on_tensor: Callable[[], object] | None = None,
    shard: Shard = WHOLE_MODEL,
) -> tuple[Decoder, Summary]:
    """The decoder, or one device's shard of it, and a record of every choice made. `on_tensor` reports progress."""
    config, paths = checkpoint.config, checkpoint.paths
    shard.check(config)
    dtype = options.activation_dtype(config.dtype)
    cache_dtype = options.cache_dtype(dtype, checkpoint.kv_scales is not None)
    decode_request = options.backend if options.attention_backend == "auto" else options.attention_backend
    decode_backend, decode_reason = choose_paged(decode_request, dtype, cache_dtype, config.head_dim)
    prefill_backend = choose_causal(options.attention_backend, dtype, config.head_dim)
    if options.backend == "auto" and backends.compute_capability() == 9.0 and (why := backends.hopper_obstacle()):
        warnings.warn(f"qjax runs on its slower XLA backend here: {why}.", stacklevel=4)

    stored = checkpoint.kv_scales if cache_dtype.itemsize == 1 else None
    kv_scales = np.ones((config.num_hidden_layers, config.num_key_value_heads, 2), np.float32)
    if stored is not None:
        kv_scales[..., 0], kv_scales[..., 1] = stored.k, stored.v
    load = WeightLoader(checkpoint, options, dtype, shard, on_tensor)

    def layer(index: int) -> DecoderLayer:
        def at(path: str) -> str:
            return f"{paths.layers}.{index}.{path}"

        scales = None if stored is None else jnp.asarray(shard.of_outputs(kv_scales[index]))
        attention = Attention(
            load.column_parallel([at(path) for path in paths.qkv]),
            load.row_parallel(at(paths.attention_out)),
            q_norm=load.norm(at(paths.q_norm)) if config.qk_norm else None,
            k_norm=load.norm(at(paths.k_norm)) if config.qk_norm else None,
            kv_heads=config.num_key_value_heads // shard.count,
            head_size=config.head_dim,
            kv_format=KVFormat(cache_dtype, scales),
            prefill_backend=prefill_backend,
            decode_backend=decode_backend,
        )
        mlp = MLP(
            config, load.column_parallel([at(path) for path in paths.mlp_in]), load.row_parallel(at(paths.mlp_out))
        )
        return DecoderLayer(
            load.norm(at(paths.attention_norm)), attention, load.norm(at(paths.mlp_norm)), mlp, dtype, config.pre_norm
        )

    # The largest tensors come first, while there is most room to rearrange them.
    tied = f"{paths.lm_head}.weight" not in checkpoint.tensors
    model = Decoder(
        config,
        dtype,
        lm_head=load.head(paths.embed_tokens if tied else paths.lm_head),
        embed_tokens=None if tied else load.table(paths.embed_tokens),
        embed_positions=load.table(paths.embed_positions) if config.rope_frequencies is None else None,
        layers=[layer(index) for index in range(config.num_hidden_layers)],
        final_norm=load.norm(paths.final_norm) if config.final_norm else None,
        project_in=load.replicated(paths.project_in) if config.word_embed_proj_dim else None,
        project_out=load.replicated(paths.project_out) if config.word_embed_proj_dim else None,
    )
    load.layers[paths.lm_head] = load.layers.pop(paths.lm_head)  # listed last, where it runs
    summary = Summary(
        config=config,
        dtype=dtype,
        weight_bytes=sum(leaf.nbytes for leaf in jax.tree.leaves(model)),
        kv_cache_dtype=next((name for name, fp8 in FP8_CACHES.items() if fp8 == cache_dtype), cache_dtype.name),
        k_scales=kv_scales[..., 0],
        v_scales=kv_scales[..., 1],
        attention={"prefill": prefill_backend, "decode": decode_backend},
        layers=load.layers,
        notes=(f"Decode attention is not on its kernel: {decode_reason}.",) if decode_reason else (),
    )
    return model, summary
