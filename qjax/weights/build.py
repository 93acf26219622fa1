"""Assembling a decoder from a checkpoint."""

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from checkpoints_convert import Checkpoint, read_adapter, spec
from pallas_kernels import KVFormat, default_device, explain_attention, explain_delta
from qjax.model.block import Block
from qjax.model.decoder import Decoder
from qjax.model.layer_inputs import InputGate, LayerInputs
from qjax.model.mesh import Devices, TracedDevices, choose_mesh, model_specs
from qjax.model.mixers.attention import Attention
from qjax.model.mixers.delta import Delta
from qjax.model.mixers.latent import Latent
from qjax.model.mixers.rotary import Rotary
from qjax.model.mlps.dense import Dense
from qjax.model.mlps.experts import Mixture, NormedMixture
from qjax.weights.adapters import with_stored_adapter
from qjax.weights.loader import WeightLoader
from qjax.weights.options import ModelOptions
from qjax.weights.read_ahead import Outlines, ReadAhead


def build_model(
    checkpoint: Checkpoint, options: ModelOptions, on_tensor: Callable[[], object] | None = None
) -> Decoder:
    """`on_tensor` is called for each tensor."""
    mesh, axes = choose_mesh(checkpoint.config, options.tensor_parallel_size, options.mesh, options.axes)
    adapter = None if options.adapter is None else read_adapter(options.adapter)
    if why := options.target.unused_kernels:
        warnings.warn(f"qjax runs on its slower XLA backend here: {why}.", stacklevel=4)
    with ReadAhead(checkpoint.tensors, on_tensor, on_host=mesh is not None) as reader:
        model = _decoder(WeightLoader(checkpoint, options, Devices(mesh, axes), reader))
    return model if adapter is None else with_stored_adapter(model, adapter)


def outline_model(checkpoint: Checkpoint, options: ModelOptions) -> Decoder:
    """What `build_model` should give before any adapter, with `jax.ShapeDtypeStruct`s for leaves. It reads nothing."""
    return outline_of(_decoder, checkpoint, options)


def outline_of(make: Callable[[WeightLoader], Any], checkpoint: Checkpoint, options: ModelOptions) -> Any:
    mesh, axes = choose_mesh(checkpoint.config, options.tensor_parallel_size, options.mesh, options.axes)
    devices, reader = TracedDevices(mesh, axes), Outlines(checkpoint.tensors)
    # A loader holds what it has made, so it must not outlive the trace.
    model = jax.eval_shape(lambda: make(WeightLoader(checkpoint, options, devices, reader)))
    alone = jax.device_put(np.int32(0), default_device()).sharding

    def placed(spec: jax.sharding.PartitionSpec | None, tree: Any) -> Any:
        sharding = alone if mesh is None or spec is None else NamedSharding(mesh, spec)
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)

    return placed(None, model) if mesh is None else jax.tree.map(placed, model_specs(model, axes), model)


def _decoder(load: WeightLoader) -> Decoder:
    # Raises if a backend that was asked for cannot run, before any weight is read.
    for mixer in {layer.mixer for layer in load.config.layers}:
        if isinstance(mixer, spec.Delta):
            explain_delta(load.dtype, mixer.key_size, mixer.value_size, load.target)
        else:
            stored = _kv_format(load, mixer)
            explain_attention(load.dtype, stored, mixer.head_size, mixer.soft_cap, load.target, sinks=mixer.sinks)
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
        axes=load.devices.axes,
        axis_name=load.devices.first.axis_name,
        lm_head=load.column_parallel("lm_head"),
        embed_tokens=load.table("embed_tokens") if "embed_tokens" in load else None,
        embed_positions=load.table("embed_positions") if "embed_positions" in load else None,
        layer_embeddings=load.table("layer_embeddings") if "layer_embeddings" in load else None,
        layer_inputs=_layer_inputs(load, size) if (size := load.config.layer_input_size) else None,
        project_in=load.column_parallel("project_in") if "project_in" in load else None,
        project_out=load.column_parallel("project_out") if "project_out" in load else None,
        layers=list(layers),
        final_norm=load.norm("final_norm") if "final_norm" in load else None,
    )


def build_block(load: WeightLoader, index: int) -> Block:
    load, layer = load.within(index), load.config.layers[index]
    mixer_norm, mixer = load.norm("mixer_norm"), _MODULES[type(layer.mixer)](load, layer.mixer)
    mlp_norm, mlp = load.norm("mlp_norm"), _MODULES[type(layer.mlp)](load, layer.mlp)
    scale, input_gate = load.table("layer_scale") if layer.scaled else None, None
    if "input.gate" in load:
        gate, out = load.column_parallel("input.gate"), load.column_parallel("input.out")
        input_gate = InputGate(gate, out, load.norm("input.out_norm"), layer.mlp.activation)
    return Block(mixer_norm, mixer, mlp_norm, mlp, pre_norm=layer.norms.before, input_gate=input_gate, scale=scale)


def _layer_inputs(load: WeightLoader, size: int) -> LayerInputs:
    return LayerInputs(load.column_parallel("layer_projection"), load.norm("layer_projection_norm"), size)


def _attending(load: WeightLoader, part: spec.Attention | spec.Latent, *expand: str) -> dict[str, Any]:
    """Those of the roles in `expand` that the layer has are its first projections."""
    stored, scales, rope, context = load.checkpoint.kv_scales, None, part.rope, load.config.max_position_embeddings
    if stored is not None and load.cache_dtype.itemsize == 1:
        layer, cut = load.layer if part.lender is None else part.lender, spec.Cut("rows", part.kv_heads, repeats=True)
        whole = np.stack([stored.k[layer], stored.v[layer]], -1)[: part.kv_heads].astype(np.float32)
        scales = load.devices.each(lambda shard: shard.under(cut).rows(whole))
    return {
        "part": part,
        "expand": load.column_parallel(*(role for role in expand if role in load)),
        "contract": load.row_parallel("o", load.norm("mixer_out_norm") if "mixer_out_norm" in load else None),
        "lends": any(each.lender == load.layer for each in load.config.attention.values()),
        "rotary": None if rope is None else Rotary(rope.for_context(context), rope.magnitude),
        "kv_format": _kv_format(load, part, scales),
        "target": load.target,
        **load.state(),
    }


def _kv_format(load: WeightLoader, part: spec.Attention | spec.Latent, scales: Any = None) -> KVFormat:
    return KVFormat(load.cache_dtype, scales, part.latent if isinstance(part, spec.Latent) else None)


def _attention(load: WeightLoader, part: spec.Attention) -> Attention:
    return Attention(
        **_attending(load, part, "q", "k", "v"),
        norms=tuple(load.norm(role) for role in ("q_norm", "k_norm") if role in load),
        sinks=load.table("sinks") if part.sinks else None,
        eps=load.config.norms_of(load["q"]).eps,
    )


def _latent(load: WeightLoader, part: spec.Latent) -> Latent:
    return Latent(
        **_attending(load, part, "q", "latent.q_down", "latent.kv_down"),
        q_norm=load.norm("latent.q_norm", spec.LATENT_NORM_EPS) if part.query_latent else None,
        q_up=load.column_parallel("latent.q_up") if part.query_latent else None,
        kv_norm=load.norm("latent.kv_norm", spec.LATENT_NORM_EPS),
        kv_up=[load.head_parallel(role) for role in ("latent.kv_up", "latent.k_up", "latent.v_up") if role in load],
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
    router, expand = load.column_parallel("router"), load.stacks("experts.gate", "experts.up")
    parts = part, router, expand, load.stacks("experts.down")[0]
    shared: dict[str, Any] = {
        "choice_bias": load.table("choice_bias") if part.groups else None,
        "shared_gate": load.column_parallel("shared_gate") if "shared_gate" in load else None,
        "shared": None if part.shared is None else _dense(load, part.shared, "shared."),
        "axis_name": load.devices.first.axis_name,
        "target": load.target,
    }
    if not part.own_norms or "mlp_out_norm" not in load:
        return Mixture(*parts, **shared)
    norms = [load.norm(f"{of}_norm") for of in ("router", "experts", "experts_out", "shared_out", "mlp_out")]
    return NormedMixture(*parts, norms=norms, expert_scales=load.table("expert_scales"), **shared)


_MODULES: dict[type, Callable[[WeightLoader, Any], Any]] = {
    spec.Attention: _attention,
    spec.Latent: _latent,
    spec.Delta: _delta,
    spec.Dense: _dense,
    spec.Experts: _mixture,
}
