"""Bringing a checkpoint's tensors to the device, one at a time, as layers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from checkpoints_convert.checkpoint import Checkpoint
from pallas_kernels import QuantizedArray, quantize
from pallas_kernels.backends import compiler_options
from pallas_kernels.matmul.api import prepare, why_no_kernel
from pallas_kernels.quantizers import InputQuantizer
from pallas_kernels.rearrange import can_concatenate, concatenate_rows
from qjax.model.layers import Norm
from qjax.model.linear import FusedLinear, QuantizedLinear, Weight
from qjax.model.options import QUANTIZATIONS, ModelOptions
from qjax.model.read_ahead import ReadAhead
from qjax.model.sharding import Shard
from qjax.summary import LayerSummary


def _fuse(weights: Sequence[Any], inputs: InputQuantizer | None, dtype: np.dtype, backend: str) -> Weight:
    """Joined and laid out in one program, since compiling these is much of the time that a load takes."""
    if isinstance(weights[0], QuantizedArray):
        return prepare(concatenate_rows(weights), dtype, inputs, backend)
    return jnp.concatenate(weights)


def _by_value(inputs: InputQuantizer | None) -> tuple | None:
    return None if inputs is None else (jax.tree.structure(inputs), *map(float, jax.tree.leaves(inputs)))


class Projection(NamedTuple):
    """One linear layer as the checkpoint has it."""

    weight: Weight
    bias: Any
    inputs: InputQuantizer | None

    def fuses_with(self, other: "Projection") -> bool:
        """Whether one matmul gives exactly what the two would."""
        if _by_value(self.inputs) != _by_value(other.inputs) or (self.bias is None) != (other.bias is None):
            return False
        a, b = self.weight, other.weight
        if isinstance(a, QuantizedArray) or isinstance(b, QuantizedArray):
            return isinstance(a, QuantizedArray) and isinstance(b, QuantizedArray) and can_concatenate(a, b)
        return a.dtype == b.dtype


@dataclasses.dataclass
class WeightLoader:
    """Makes layers from the tensors under a path, and notes how each linear layer is stored and run."""

    checkpoint: Checkpoint
    options: ModelOptions
    dtype: np.dtype
    shard: Shard
    reader: ReadAhead
    on_tensor: Callable[[], object] | None
    layers: dict[str, LayerSummary] = dataclasses.field(default_factory=dict)

    def norm(self, path: str) -> Norm:
        config = self.checkpoint.config
        weight, bias = self._vector(f"{path}.weight"), self._vector(f"{path}.bias")
        assert weight is not None
        return Norm(weight, bias, eps=config.norm_eps, centred=config.norm == "layer")

    def table(self, path: str) -> Weight:
        return self._narrowed(self._read(f"{path}.weight"), path)

    def head(self, weight_path: str) -> QuantizedLinear:
        """The output head, whose weight may be the embeddings'. It is never quantized on load."""
        path = self.checkpoint.paths.lm_head
        return self._linear([self._projection(path, weight_path, quantization=None)])

    def replicated(self, path: str) -> QuantizedLinear:
        return self._linear([self._projection(path, path, self.options.quantization)])

    def column_parallel(self, shards: Mapping[str, Shard]) -> FusedLinear:
        """The projections at these paths, each cut by its own shard."""
        runs: list[list[Projection]] = []
        for path, shard in shards.items():
            weight, bias, inputs = self._projection(path, path, self.options.quantization)
            part = Projection(shard.of_outputs(weight), jax.tree.map(shard.of_outputs, bias), inputs)
            if runs and runs[-1][-1].fuses_with(part):
                runs[-1].append(part)
            else:
                runs.append([part])
        return FusedLinear([self._linear(run) for run in runs])

    def row_parallel(self, path: str) -> QuantizedLinear:
        whole = self._projection(path, path, self.options.quantization)
        return self._linear(
            [whole._replace(weight=self.shard.of_inputs(whole.weight, whole.inputs, path))], self.shard.axis_name
        )

    def _linear(self, parts: list[Projection], axis_name: str | None = None) -> QuantizedLinear:
        weights, biases, (inputs, *_) = zip(*parts, strict=True)
        weight, bias = weights[0], None if biases[0] is None else jnp.concatenate(biases)
        has_kernel = isinstance(weight, QuantizedArray) and not why_no_kernel(weight, self.dtype, self.options.backend)
        if len(parts) > 1 or has_kernel:
            arrange = jax.jit(_fuse, static_argnums=(2, 3), compiler_options=compiler_options())
            weight = arrange(weights, inputs, self.dtype, "pallas" if has_kernel else "xla")
        layer = QuantizedLinear(
            weight, bias=bias, inputs=inputs, backend=self.options.backend, dtype=self.dtype, axis_name=axis_name
        )
        # Otherwise the host runs ahead, and many layers' unprepared copies pile up on the device.
        return jax.block_until_ready(layer)

    def _projection(self, path: str, weight_path: str, quantization: str | None) -> Projection:
        name = f"{weight_path}.weight"
        weight, source = self._read(name), self.checkpoint.tensors[name].source
        inputs = self.checkpoint.input_schemes.get(path)
        if quantization is None:
            weight = self._narrowed(weight, name)
        elif isinstance(weight, QuantizedArray):
            raise ValueError(
                f"quantization={quantization!r} needs a float checkpoint, but {name} is already {source}. "
                "Leave the option out to run the checkpoint as it is."
            )
        else:
            weight_scheme, input_scheme = QUANTIZATIONS[quantization]
            weight, inputs, source = quantize(weight, weight_scheme), InputQuantizer.of(input_scheme), quantization
        reason = "float weights need no kernel"
        if isinstance(weight, QuantizedArray):
            reason = why_no_kernel(weight, self.dtype, self.options.backend) or ""
        self.layers[path] = LayerSummary.of(
            source,
            weight,
            inputs,
            "xla" if reason else "pallas",
            reason or None,
            self.checkpoint.tensors[name].sparsity,
        )
        return Projection(weight, self._vector(f"{path}.bias"), inputs)

    def _narrowed(self, weight: Weight, name: str) -> Weight:
        """Float weights take the model's dtype, unless that would widen them."""
        if isinstance(weight, QuantizedArray) or weight.dtype.itemsize < self.dtype.itemsize:
            return weight
        cast = weight.astype(self.dtype)
        if weight.dtype != self.dtype and self.dtype == jnp.float16 and jnp.isinf(cast).any():
            raise ValueError(f"{name} has values that overflow float16. Use dtype='bfloat16' or 'float32'.")
        return cast

    def _vector(self, name: str) -> Float[Array, " N"] | None:
        return self._read(name) if name in self.checkpoint.tensors else None

    def _read(self, name: str) -> Any:
        tensor = self.reader.take(name)
        if self.on_tensor is not None:
            self.on_tensor()
        return tensor
