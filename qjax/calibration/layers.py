"""Calibrating a checkpoint a layer at a time. Each layer is given what the quantized ones before it make."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from checkpoints_convert import Checkpoint, KVScales, StoredTensor, UnsupportedError, some_of, spec
from pallas_kernels import InputQuantizer, Sum
from qjax.calibration import texts, watching
from qjax.calibration.gptq import gptq, gptq_each
from qjax.calibration.statistics import Inputs
from qjax.model import Decoder
from qjax.model.batch import Batch
from qjax.model.block import Block
from qjax.model.decoder import state_seen
from qjax.model.mesh import Devices
from qjax.model.origins import Place
from qjax.model.state import LayerState
from qjax.text.progress import progress_bar
from qjax.text.prompts import Prompt
from qjax.weights import ModelOptions
from qjax.weights.build import build_block, build_ends
from qjax.weights.loader import WeightLoader
from qjax.weights.read_ahead import ReadAhead
from qjax.weights.recipes import floats

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CACHE: Place = ("mixer", "kv_format")


def calibrate(
    checkpoint: Checkpoint,
    options: ModelOptions,
    samples: Sequence[Prompt],
    tokenizer: "PreTrainedTokenizerBase | None",
    progress: bool | None,
) -> Checkpoint:
    """With `options.quantization` applied, on the host. An fp8 cache that has no scales gets them."""
    work = _Calibration(checkpoint, options)
    batches = texts.batches(samples, tokenizer, checkpoint.config)
    with progress_bar("Calibrating", len(checkpoint.config.layers) + 1, progress) as advance:
        work.embed(batches)
        for layer in range(len(checkpoint.config.layers)):
            work.calibrate_layer(layer)
            advance()
        work.calibrate_ends()
        advance()
    if work.unseen:
        warnings.warn(
            f"Calibration saw no inputs of {some_of(work.unseen)}, which took their nearest codes.", stacklevel=5
        )
    return work.result()


@dataclasses.dataclass
class _Row:
    """A row of tokens between two layers, on the host. `lent` has what each earlier layer lends to later ones."""

    batch: Batch
    x: Sum
    own_inputs: list[Sum | None]
    lent: list[LayerState] = dataclasses.field(default_factory=list)

    def given_to(self, block: Block) -> tuple[Any, ...]:
        layer = len(self.lent)
        return (
            self.batch,
            self.x,
            state_seen(block, None, self.lent),
            self.own_inputs[layer] if self.own_inputs else None,
        )


class _Calibration:
    """One device holds one layer, and the host holds the finished ones."""

    def __init__(self, checkpoint: Checkpoint, options: ModelOptions) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.options = ModelOptions(dtype=options.dtype, kv_cache_dtype="model", backend="xla")
        self.dtype = self.options.activation_dtype(self.config.dtype)
        self.roundings = options.roundings(self.config)
        self.tensors, self.inputs = dict(checkpoint.tensors), dict(checkpoint.input_schemes)
        self.rows: list[_Row] = []
        self.unseen: list[str] = []
        cache = options.cache_dtype(self.dtype, checkpoint.kv_scales is not None)
        self.cache_bits = int(jnp.finfo(cache).nmant)
        self.scales_cache = cache.itemsize == 1 and checkpoint.kv_scales is None
        self.kv_scales = np.ones((len(self.config.layers), self.config.num_key_value_heads, 2), np.float32)
        if not self.roundings and not self.scales_cache:
            raise ValueError(
                "calibration has nothing to do here. It needs quantization=, or an fp8 kv_cache_dtype whose scales "
                "neither the checkpoint nor quantization_param_path gives."
            )

    def embed(self, batches: list[Batch]) -> None:
        ends, _ = self._build(None)
        self.rows = [_Row(batch, *jax.device_get(_embedded(ends, batch))) for batch in batches]

    def calibrate_layer(self, layer: int) -> None:
        block, places = self._build(layer)
        attention = self.config.attention.get(layer)
        caches = [_CACHE] if self.scales_cache and attention is not None and attention.lender is None else []
        seen = self._watch(
            _through_block, block, [*places.values(), *caches], [row.given_to(block) for row in self.rows]
        )
        if cached := seen.get(str(_CACHE)):
            self.kv_scales[layer, : len(cached.peaks)] = cached.scales()
        if places:
            del block
            self._round(places, seen)
            block, _ = self._build(layer)
        for row in self.rows:
            row.x, lent = jax.device_get(_run_block(block, *row.given_to(block)))
            row.lent.append(lent)

    def calibrate_ends(self) -> None:
        ends, places = self._build(None)
        projections = [place for tensor, place in places.items() if tensor.multiplies]
        seen = self._watch(_through_ends, ends, projections, [(row.batch, row.x) for row in self.rows])
        del ends
        self._round(places, seen)

    def result(self) -> Checkpoint:
        measured = KVScales(self.kv_scales[..., 0], self.kv_scales[..., 1])
        kv_scales = measured if self.scales_cache else self.checkpoint.kv_scales
        return dataclasses.replace(
            self.checkpoint, tensors=self.tensors, input_schemes=self.inputs, kv_scales=kv_scales
        )

    def _build(self, layer: int | None) -> tuple[Any, dict[spec.Tensor, Place]]:
        """A block, or all that lies outside the layers, as it now is; and where it holds the weights to round."""
        paths = {each.path for each in spec.tensors(self.config) if each.layer == layer}
        own = {name: each for name, each in self.tensors.items() if {name, name.rpartition(".")[0]} & paths}
        checkpoint = dataclasses.replace(self.checkpoint, tensors=own, input_schemes=self.inputs)
        with ReadAhead(own, None, on_host=False) as reader:
            load = WeightLoader(checkpoint, self.options, Devices(None), reader)
            module = build_ends(load, []) if layer is None else build_block(load, layer)
        places = load.places(module).items()
        return module, {each: place for each, place in places if self.config.weight_name(each) in self.roundings}

    def _watch(self, run: Callable[..., Any], module: Any, places: list[Place], rows: list[Any]) -> watching.Seen:
        if not (wanted := tuple(dict.fromkeys(places))):
            return {}
        each = (jax.block_until_ready(watching.watch(run, wanted, self.cache_bits, module, *row)) for row in rows)
        seen = functools.reduce(watching.joined, each)
        if not _is_finite(seen):
            layers = len(self.rows[0].lent)
            raise ValueError(f"Calibration met NaN or infinity after {layers} layers, with {self.dtype} activations.")
        return seen

    def _round(self, places: dict[spec.Tensor, Place], seen: watching.Seen) -> None:
        for tensor, place in places.items():
            self._round_one(tensor, seen.get(str(place)))

    def _round_one(self, tensor: spec.Tensor, inputs: Inputs | None) -> None:
        name = self.config.weight_name(tensor)
        rounding, stored = self.roundings[name], self.tensors[name]
        weight, source = floats(stored.read(), name, stored.source), rounding.name
        if inputs is not None:
            method, source = gptq_each if tensor.kind == "experts" else gptq, f"{source} gptq"
            packed = method(weight, inputs.products, inputs.tokens, rounding.weights, rounding.search)
        elif rounding.is_static:
            raise UnsupportedError(f"Calibration saw no inputs of {tensor.path}, so it cannot have a static scale.")
        else:
            packed = rounding.nearest(weight, tensor)
            self.unseen += [tensor.path] * tensor.multiplies
        packed = jax.device_get(packed)
        self.tensors[name] = StoredTensor(source, lambda: packed, stored.sparsity, packed.nbytes)
        self.inputs.pop(tensor.path, None)
        if (scheme := rounding.inputs) is not None:
            self.inputs[tensor.path] = (
                inputs.quantizer(scheme) if inputs and not scheme.dynamic else InputQuantizer(scheme)
            )


@jax.jit
def _embedded(ends: Decoder, batch: Batch) -> tuple[Sum, list[Sum | None]]:
    x = Sum.of(ends._embed(batch).total(), ends.dtype)
    return x, ends.own_inputs(x, batch)


def _through_ends(ends: Decoder, batch: Batch, x: Sum) -> object:
    return ends.own_inputs(ends._embed(batch), batch), ends.logits(x)


def _through_block(
    block: Block, batch: Batch, x: Sum, state: LayerState, own_input: Sum | None
) -> tuple[Sum, LayerState]:
    x, lent = block(x, batch, state, None, own_input)
    return Sum.of(x.total(), x.dtype), lent


_run_block = jax.jit(_through_block)
_is_finite = jax.jit(lambda tree: jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all())
