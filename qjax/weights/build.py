"""Assembling a decoder from a checkpoint."""

import warnings
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import NamedSharding, SingleDeviceSharding

from checkpoints_convert import Checkpoint, ModelConfig, read_adapter
from pallas_kernels import KVFormat, Scoring, default_device, explain_attention
from qjax.model.block import Block
from qjax.model.decoder import Decoder
from qjax.model.mesh import Devices, TracedDevices, choose_mesh, model_specs
from qjax.model.mixers.attention import Attention
from qjax.model.mixers.rotary import Rotary
from qjax.model.mlps.experts import Mixture
from qjax.weights.adapters import with_stored_adapter
from qjax.weights.loader import WeightLoader
from qjax.weights.options import ModelOptions
from qjax.weights.read_ahead import Outlines, ReadAhead


def build_model(
    checkpoint: Checkpoint, options: ModelOptions, on_tensor: Callable[[], object] | None = None
) -> Decoder:
    """`on_tensor` is called for each tensor."""
    mesh = choose_mesh(checkpoint.config, options.tensor_parallel_size, options.mesh)
    adapter = None if options.adapter is None else read_adapter(options.adapter)
    if why := options.target.unused_kernels:
        warnings.warn(f"qjax runs on its slower XLA backend here: {why}.", stacklevel=4)
    with ReadAhead(checkpoint.tensors, on_tensor, on_host=mesh is not None) as reader:
        model = _decoder(WeightLoader(checkpoint, options, Devices(mesh), reader))
    return model if adapter is None else with_stored_adapter(model, adapter)


def outline_model(checkpoint: Checkpoint, options: ModelOptions) -> Decoder:
    """What `build_model` should give before any adapter, with `jax.ShapeDtypeStruct`s for leaves. It reads nothing."""
    mesh = choose_mesh(checkpoint.config, options.tensor_parallel_size, options.mesh)
    load = WeightLoader(checkpoint, options, TracedDevices(mesh), Outlines(checkpoint.tensors))
    model = jax.eval_shape(lambda: _decoder(load))

    def placed(spec: jax.sharding.PartitionSpec | None, tree: object) -> object:
        sharding = SingleDeviceSharding(default_device()) if mesh is None or spec is None else NamedSharding(mesh, spec)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)

    return placed(None, model) if mesh is None else jax.tree.map(placed, model_specs(model), model)


def _decoder(load: WeightLoader) -> Decoder:
    config, paths = load.checkpoint.config, load.checkpoint.paths
    tied = f"{paths.lm_head}.weight" not in load.checkpoint.tensors
    # Raises if a backend that was asked for cannot run, before any weight is read.
    explain_attention(load.dtype, load.cache_dtype, config.head_dim, config.attention_soft_cap, load.target)
    # The largest tensors come first, while there is most room to rearrange them.
    return Decoder(
        config,
        paths,
        load.dtype,
        target=load.target,
        mesh=load.devices.mesh,
        axis_name=load.devices.first.axis_name,
        lm_head=load.head(paths.embed_tokens if tied else paths.lm_head),
        embed_tokens=None if tied else load.table(paths.embed_tokens),
        embed_positions=load.table(paths.embed_positions) if config.rope_frequencies is None else None,
        project_in=load.column_parallel([paths.project_in], [1]) if config.word_embed_proj_dim else None,
        project_out=load.column_parallel([paths.project_out], [1]) if config.word_embed_proj_dim else None,
        layers=[_block(load.within(f"{paths.layers}.{i}"), i) for i in range(config.num_hidden_layers)],
        final_norm=load.norm(paths.final_norm) if config.final_norm else None,
        origins=load.origins,
    )


def _block(load: WeightLoader, index: int) -> Block:
    config, paths = load.checkpoint.config, load.checkpoint.paths
    mixer_norm, mixer, mlp_norm = load.norm(paths.attention_norm), _attention(load, index), load.norm(paths.mlp_norm)
    out_norm = load.norm(paths.mlp_out_norm) if config.output_norms else None
    mlp = _mixture(load) if config.has_experts(index) else load.mlp(paths.mlp_in, paths.mlp_out, out_norm)
    return Block(mixer_norm, mixer, mlp_norm, mlp, pre_norm=config.pre_norm)


def _attention(load: WeightLoader, index: int) -> Attention:
    config, paths, stored = load.checkpoint.config, load.checkpoint.paths, load.checkpoint.kv_scales
    kv_heads, window, scales = config.num_key_value_heads, config.window_of(index), None
    if stored is not None and load.cache_dtype.itemsize == 1:
        whole = np.stack([stored.k[index], stored.v[index]], -1).astype(np.float32)
        scales = load.devices.each(lambda shard: shard.of_at_most(kv_heads).rows(whole))
    windows = list(dict.fromkeys(map(config.window_of, range(config.num_hidden_layers))))
    return Attention(
        load.column_parallel(paths.qkv, (None, kv_heads, kv_heads)),
        load.row_parallel(paths.attention_out, load.norm(paths.attention_out_norm) if config.output_norms else None),
        norms=(load.norm(paths.q_norm), load.norm(paths.k_norm)) if config.qk_norm else None,
        kv_heads=kv_heads // load.devices.first.of_at_most(kv_heads).count,
        head_size=config.head_dim,
        rotary=_rotary(config, window),
        scoring=Scoring.of(config.head_dim, config.attention_scale, window, config.attention_soft_cap),
        kv_format=KVFormat(load.cache_dtype, scales),
        pool=windows.index(window),
        target=load.target,
    )


def _rotary(config: ModelConfig, window: int | None) -> Rotary | None:
    if window and config.window_rope_frequencies is not None:
        return Rotary(config.window_rope_frequencies)
    return None if config.rope_frequencies is None else Rotary(config.rope_frequencies, config.rope_magnitude)


def _mixture(load: WeightLoader) -> Mixture:
    config, paths = load.checkpoint.config, load.checkpoint.paths
    has_shared = config.shared_expert_intermediate_size > 0
    return Mixture(
        load.router(paths.router),
        load.stacks(paths.experts_in),
        load.stacks([paths.experts_out])[0],
        per_token=config.num_experts_per_tok,
        normalizes=config.norm_topk_prob,
        activation=config.hidden_act,
        shared_gate=load.router(paths.shared_gate) if has_shared else None,
        shared=load.mlp(paths.shared_in, paths.shared_out, None) if has_shared else None,
        axis_name=load.devices.first.axis_name,
        target=load.target,
    )
