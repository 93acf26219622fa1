"""Assembling a decoder from a checkpoint."""

import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float32

from checkpoints_convert.checkpoint import Checkpoint
from checkpoints_convert.peft import read_adapter
from pallas_kernels import backends
from pallas_kernels.attention import cudnn
from pallas_kernels.attention.api import choose_causal, choose_chunk, choose_first_chunk, choose_paged
from pallas_kernels.kv_pages import KVFormat
from qjax.model.adapters import with_stored_adapter
from qjax.model.attention import Attention
from qjax.model.decoder import Decoder
from qjax.model.decoder_layer import DecoderLayer
from qjax.model.experts import Experts
from qjax.model.layers import MLP
from qjax.model.mesh import Devices, choose_mesh
from qjax.model.options import FP8_CACHES, ModelOptions
from qjax.model.read_ahead import ReadAhead
from qjax.model.weights import WeightLoader
from qjax.summary import Summary


class _AttentionPlan(NamedTuple):
    cache_dtype: np.dtype
    kv_scales: Float32[np.ndarray, "layers kv_heads 2"] | None
    prefill_backend: str
    decode_backend: str


def build_model(
    checkpoint: Checkpoint,
    options: ModelOptions,
    on_tensor: Callable[[], object] | None = None,
    *,
    max_model_len: int | None = None,
) -> tuple[Decoder, Summary]:
    """The decoder, and a record of every choice made.

    `on_tensor` is called for each tensor. `max_model_len` chooses between longrope's two sets of frequencies.
    """
    config, stored = checkpoint.config, checkpoint.kv_scales
    mesh = choose_mesh(config, options.tensor_parallel_size, options.mesh)
    adapter = None if options.adapter is None else read_adapter(options.adapter)
    dtype = options.activation_dtype(config.dtype)
    cache_dtype = options.cache_dtype(dtype, stored is not None)
    kv_scales = np.stack([stored.k, stored.v], -1) if stored is not None and cache_dtype.itemsize == 1 else None
    decode_request = options.backend if options.attention_backend == "auto" else options.attention_backend
    decode_backend, decode_reason = choose_paged(
        decode_request, dtype, cache_dtype, config.head_dim, config.attention_soft_cap
    )
    prefill_backend = choose_causal(options.attention_backend, dtype, config.head_dim, config.attention_soft_cap)
    plan = _AttentionPlan(cache_dtype, kv_scales, prefill_backend, decode_backend)
    if options.backend == "auto" and backends.compute_capability() == 9.0 and (why := backends.hopper_obstacle()):
        warnings.warn(f"qjax runs on its slower XLA backend here: {why}.", stacklevel=4)

    with ReadAhead(checkpoint.tensors, on_host=mesh is not None) as reader:
        load = WeightLoader(checkpoint, options, dtype, Devices(mesh), reader, on_tensor)
        model = _decoder(load, plan, max_model_len)
    weight_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(model))
    if adapter is not None:
        model = with_stored_adapter(model, adapter)

    head = checkpoint.paths.lm_head
    load.layers[head] = load.layers.pop(head)  # listed last, where it runs
    if kv_scales is None:
        kv_scales = np.ones((config.num_hidden_layers, config.num_key_value_heads, 2), np.float32)
    summary = Summary(
        config=config,
        dtype=dtype,
        weight_bytes=weight_bytes,
        kv_cache_dtype=next((name for name, fp8 in FP8_CACHES.items() if fp8 == cache_dtype), cache_dtype.name),
        k_scales=kv_scales[..., 0],
        v_scales=kv_scales[..., 1],
        attention={
            "prefill": choose_first_chunk(decode_backend, prefill_backend),
            "later chunks": choose_chunk(decode_backend, prefill_backend),
            "decode": decode_backend,
        },
        layers=load.layers,
        notes=tuple(_notes(model, options, decode_reason)),
    )
    return model, summary


def _notes(model: Decoder, options: ModelOptions, decode_reason: str | None) -> Iterator[str]:
    config = model.config
    if decode_reason:
        yield f"Decode attention is not on its kernel: {decode_reason}."
    if backends.compute_capability() and options.attention_backend != "xla":
        obstacle = cudnn.obstacle(model.dtype, config.head_dim, config.attention_soft_cap)
        yield from ([f"Attention with no cache, as in llm.model(ids), runs on XLA: {obstacle}."] if obstacle else [])
    if config.short_rope_context is not None and model.rope_frequencies != config.short_rope_frequencies:
        yield f"RoPE uses its long factors. With max_model_len={config.short_rope_context} it would use the short ones."


def _decoder(load: WeightLoader, plan: _AttentionPlan, max_model_len: int | None) -> Decoder:
    config, paths = load.checkpoint.config, load.checkpoint.paths
    tied = f"{paths.lm_head}.weight" not in load.checkpoint.tensors
    # The largest tensors come first, while there is most room to rearrange them.
    return Decoder(
        config,
        paths,
        load.dtype,
        mesh=load.devices.mesh,
        axis_name=load.devices.first.axis_name,
        rope_frequencies=config.rope_frequencies_for(max_model_len),
        lm_head=load.head(paths.embed_tokens if tied else paths.lm_head),
        embed_tokens=None if tied else load.table(paths.embed_tokens),
        embed_positions=load.table(paths.embed_positions) if config.rope_frequencies is None else None,
        project_in=load.column_parallel([paths.project_in], [1]) if config.word_embed_proj_dim else None,
        project_out=load.column_parallel([paths.project_out], [1]) if config.word_embed_proj_dim else None,
        layers=[_layer(load.within(f"{paths.layers}.{i}"), plan, i) for i in range(config.num_hidden_layers)],
        final_norm=load.norm(paths.final_norm) if config.final_norm else None,
    )


def _layer(load: WeightLoader, plan: _AttentionPlan, index: int) -> DecoderLayer:
    config, paths = load.checkpoint.config, load.checkpoint.paths
    kv_heads, scales = config.num_key_value_heads, None
    if plan.kv_scales is not None:
        whole = plan.kv_scales[index].astype(np.float32)
        scales = load.devices.each(lambda shard: shard.of_at_most(kv_heads).rows(whole))
    attention_norm = load.norm(paths.attention_norm)
    attention = Attention(
        load.column_parallel(paths.qkv, (None, kv_heads, kv_heads)),
        load.row_parallel(paths.attention_out),
        q_norm=load.norm(paths.q_norm) if config.qk_norm else None,
        k_norm=load.norm(paths.k_norm) if config.qk_norm else None,
        kv_heads=kv_heads // load.devices.first.of_at_most(kv_heads).count,
        head_size=config.head_dim,
        scale=config.attention_scale,
        window=config.window_of(index),
        soft_cap=config.attention_soft_cap,
        kv_format=KVFormat(plan.cache_dtype, scales),
        prefill_backend=plan.prefill_backend,
        decode_backend=plan.decode_backend,
    )
    return DecoderLayer(
        attention_norm,
        attention,
        load.norm(paths.mlp_norm),
        _experts(load) if config.has_experts(index) else MLP(config, *load.mlp(paths.mlp_in, paths.mlp_out)),
        load.dtype,
        pre_norm=config.pre_norm,
        attention_out_norm=load.norm(paths.attention_out_norm) if config.output_norms else None,
        mlp_out_norm=load.norm(paths.mlp_out_norm) if config.output_norms else None,
    )


def _experts(load: WeightLoader) -> Experts:
    config, paths = load.checkpoint.config, load.checkpoint.paths
    has_shared = config.shared_expert_intermediate_size > 0
    return Experts(
        config,
        load.router(paths.router),
        load.stacks(paths.experts_in),
        load.stacks([paths.experts_out])[0],
        shared_gate=load.router(paths.shared_gate) if has_shared else None,
        shared=MLP(config, *load.mlp(paths.shared_in, paths.shared_out)) if has_shared else None,
        axis_name=load.devices.first.axis_name,
    )
