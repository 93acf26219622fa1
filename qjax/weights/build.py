"""Assembling a decoder from a checkpoint."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from checkpoints_convert import Checkpoint, read_adapter, spec
from pallas_kernels import KVFormat, Scoring, default_device, explain_attention, explain_delta
from qjax.model.block import Block
from qjax.model.decoder import Decoder
from qjax.model.mesh import Devices, TracedDevices, choose_mesh, model_specs
from qjax.model.mixers.attention import Attention
from qjax.model.mixers.delta import Delta
from qjax.model.mixers.rotary import Rotary
from qjax.model.mlps.dense import Dense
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
    alone = jax.device_put(np.int32(0), default_device()).sharding

    def placed(spec: jax.sharding.PartitionSpec | None, tree: Any) -> Any:
        sharding = alone if mesh is None or spec is None else NamedSharding(mesh, spec)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)

    return placed(None, model) if mesh is None else jax.tree.map(placed, model_specs(model), model)


def _decoder(load: WeightLoader) -> Decoder:
    # Raises if a backend that was asked for cannot run, before any weight is read.
    for mixer in {layer.mixer for layer in load.config.layers}:
        if isinstance(mixer, spec.Attention):
            explain_attention(load.dtype, load.cache_dtype, mixer.head_size, mixer.soft_cap, load.target)
        else:
            explain_delta(load.dtype, mixer.key_size, mixer.value_size, load.target)
    model = build_ends(load, (build_block(load, index) for index in range(len(load.config.layers))))
    model.origins = load.origins(model)
    return model


def build_ends(load: WeightLoader, layers: Iterable[Block]) -> Decoder:
    """The embeddings and the head, around any `layers`."""
    # The largest tensors come first, while there is most room to rearrange them.
    return Decoder(
        load.config,
        load.dtype,
        target=load.target,
        mesh=load.devices.mesh,
        axis_name=load.devices.first.axis_name,
        lm_head=load.column_parallel("lm_head"),
        embed_tokens=load.table("embed_tokens") if "embed_tokens" in load else None,
        embed_positions=load.table("embed_positions") if "embed_positions" in load else None,
        project_in=load.column_parallel("project_in") if "project_in" in load else None,
        project_out=load.column_parallel("project_out") if "project_out" in load else None,
        layers=list(layers),
        final_norm=load.norm("final_norm") if "final_norm" in load else None,
    )


def build_block(load: WeightLoader, index: int) -> Block:
    load, layer = load.within(index), load.config.layers[index]
    mixer_norm, mixer = load.norm("mixer_norm"), _MODULES[type(layer.mixer)](load, layer.mixer)
    mlp_norm, mlp = load.norm("mlp_norm"), _MODULES[type(layer.mlp)](load, layer.mlp)
    return Block(mixer_norm, mixer, mlp_norm, mlp, pre_norm=layer.norms.before)


def _attention(load: WeightLoader, part: spec.Attention) -> Attention:
    stored, scales, rope, context = load.checkpoint.kv_scales, None, part.rope, load.config.max_position_embeddings
    if stored is not None and load.cache_dtype.itemsize == 1:
        whole = np.stack([stored.k[load.layer], stored.v[load.layer]], -1)[: part.kv_heads].astype(np.float32)
        scales = load.devices.each(lambda shard: shard.under(load["k"].cut).rows(whole))
    return Attention(
        load.column_parallel("q", "k", "v"),
        load.row_parallel("o", load.norm("mixer_out_norm") if "mixer_out_norm" in load else None),
        norms=(load.norm("q_norm"), load.norm("k_norm")) if part.qk_norm else None,
        gated=part.gated,
        rotary=None if rope is None else Rotary(rope.for_context(context), rope.magnitude),
        scoring=Scoring.of(part.head_size, part.scale, part.window, part.soft_cap),
        kv_format=KVFormat(load.cache_dtype, scales),
        target=load.target,
        **load.state(),
    )


def _delta(load: WeightLoader, part: spec.Delta) -> Delta:
    return Delta(
        load.column_parallel("delta.qkv", "delta.z"),
        load.column_parallel("delta.b", "delta.a"),
        taps=load.table("delta.conv"),
        log_rate=load.table("delta.log_rate"),
        step_bias=load.table("delta.step_bias"),
        gain=load.table("delta.norm"),
        contract=load.row_parallel("delta.out", None),
        eps=load.config.norms_of(load["delta.norm"]).eps,
        key_heads=part.key_heads // load.devices.first.count,
        target=load.target,
        **load.state(),
    )


def _dense(load: WeightLoader, part: spec.Dense, prefix: str = "") -> Dense:
    *expand, contract = (tensor.role for tensor in part.tensors(load.config.hidden_size, prefix))
    norm = load.norm("mlp_out_norm") if "mlp_out_norm" in load and not prefix else None
    return Dense(*load.in_series(expand, contract, norm), activation=part.activation, gated=part.gated)


def _mixture(load: WeightLoader, part: spec.Experts) -> Mixture:
    return Mixture(
        load.column_parallel("router"),
        load.stacks("experts.gate", "experts.up"),
        load.stacks("experts.down")[0],
        per_token=part.per_token,
        normalizes=part.normalizes,
        activation=part.activation,
        shared_gate=None if part.shared is None else load.column_parallel("shared_gate"),
        shared=None if part.shared is None else _dense(load, part.shared, "shared."),
        axis_name=load.devices.first.axis_name,
        target=load.target,
    )


_MODULES: dict[type, Callable[[WeightLoader, Any], Any]] = {
    spec.Attention: _attention,
    spec.Delta: _delta,
    spec.Dense: _dense,
    spec.Experts: _mixture,
}
