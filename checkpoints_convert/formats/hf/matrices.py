"""Taking a module's matrix from files that may hold it fused with others, or an expert at a time."""

import jax
import numpy as np

from checkpoints_convert.checkpoint import StoredTensor
from checkpoints_convert.errors import UnsupportedError
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.formats.common import row_ranges
from checkpoints_convert.formats.common.weight_format import Converted, Matrix, WeightFormat, take_float
from checkpoints_convert.formats.hf.tensor_names import other_paths
from checkpoints_convert.spec import ModelConfig, Tensor, tensors
from pallas_kernels import InputQuantizer


class MatrixReader:
    def __init__(self, pool: TensorPool, config: ModelConfig, weight_format: WeightFormat) -> None:
        self._pool, self._config, self._format = pool, config, weight_format
        self._stored_paths = {name.rpartition(".")[0] for name in pool.names}
        self._fused: dict[str, Converted] = {}

    def has(self, tensor: Tensor, leaf: str) -> bool:
        """Whether its "weight" or its "bias" is there, or that of any of its experts."""
        return any(f"{self._location(tensor, path)[0]}.{leaf}" in self._pool for path in tensor.unstacked)

    def weight(self, tensor: Tensor) -> Converted:
        if tensor.kind != "experts":
            return self._matrix(tensor, tensor.path)
        one = _one_of(tensor)
        experts = {name: self._matrix(one, name) for name in tensor.unstacked}
        for name in (f"{name}.bias" for name in experts if not tensor.biased):
            # Some GPTQ writers give every layer a bias, of zeros where it had none.
            if name in self._pool and (bias := self._pool.take(name, one.shape[:1])).array_or(0).any():
                raise UnsupportedError(f"{bias} is not zero, and experts of this family have no biases")
        weight = row_ranges.stack({name: expert.weight for name, expert in experts.items()})
        return Converted(weight, _stacked_inputs(tensor.path, [expert.inputs for expert in experts.values()]))

    def bias(self, tensor: Tensor) -> StoredTensor | None:
        if tensor.kind != "experts":
            return self._bias(tensor, tensor.path)
        biases = {name: self._bias(_one_of(tensor), name) for name in tensor.unstacked}
        return row_ranges.stack({name: bias for name, bias in biases.items() if bias})

    def _bias(self, tensor: Tensor, path: str) -> StoredTensor | None:
        path, rows, start = self._location(tensor, path)
        if not tensor.biased and f"{path}.bias" not in self._pool:
            return None
        return row_ranges.cut(take_float(self._pool, f"{path}.bias", (rows,)), start, start + tensor.shape[0])

    def _matrix(self, tensor: Tensor, path: str) -> Converted:
        stored_path, rows, start = self._location(tensor, path)
        torch_class = "Embedding" if tensor.kind == "embedding" else "Linear"
        matrix = Matrix(stored_path, (rows, tensor.shape[1]), torch_class, other_paths(stored_path, self._config))
        if stored_path == path:
            return self._format.convert(self._pool, matrix)
        if stored_path not in self._fused:
            self._fused[stored_path] = self._format.convert(self._pool, matrix)
        weight, inputs = self._fused[stored_path]
        return Converted(row_ranges.cut(weight, start, start + tensor.shape[0]), inputs)

    def _location(self, tensor: Tensor, path: str) -> tuple[str, int, int]:
        """The path of the stored matrix that holds this one, its row count, and where this one starts in it."""
        if (fused := tensor.fused) and (fused_path := tensor._replace(path=path).fused_path) in self._stored_paths:
            return fused_path, fused.total, fused.start
        return path, tensor.shape[0], 0


def take_tensors(
    pool: TensorPool, config: ModelConfig, weight_format: WeightFormat
) -> tuple[dict[str, StoredTensor], dict[str, InputQuantizer]]:
    stored, input_schemes, matrices = {}, {}, MatrixReader(pool, config, weight_format)
    for tensor in tensors(config):
        path = tensor.path
        if tensor.kind in ("norm", "positions", "parameter"):
            for name in (tensor.name, f"{path}.bias")[: 1 + tensor.biased]:
                stored[name] = take_float(pool, name, tensor.shape)
            continue
        stored[tensor.name], inputs = matrices.weight(tensor)
        if inputs is not None and tensor.multiplies:
            input_schemes[path] = inputs
        may_have_bias = tensor.biased or (tensor.kind == "linear" and tensor.layer is not None)
        if may_have_bias and (bias := matrices.bias(tensor)):
            stored[f"{path}.bias"] = bias
    return stored, input_schemes


def _one_of(stack: Tensor) -> Tensor:
    return stack._replace(shape=(stack.shape[0] // stack.experts, stack.shape[1]))


def _stacked_inputs(path: str, experts: list[InputQuantizer | None]) -> InputQuantizer | None:
    """Each expert keeps its own stored scale and zero point."""
    if len(set(map(jax.tree.structure, experts))) > 1:
        raise UnsupportedError(f"the experts of {path} round their inputs by different schemes, and qjax needs one")
    return jax.tree.map(lambda *numbers: np.stack(numbers), *experts)
