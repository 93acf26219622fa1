"""Taking a module's matrix from files that may hold it fused with others, or an expert at a time."""

import jax
import numpy as np

from checkpoints_convert.checkpoint import StoredTensor, expert_path
from checkpoints_convert.errors import UnsupportedError
from checkpoints_convert.families.hf_config import Architecture
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.formats.common import row_ranges
from checkpoints_convert.formats.common.weight_format import Converted, Matrix, WeightFormat, take_float
from checkpoints_convert.formats.hf.tensor_names import other_paths
from checkpoints_convert.modules import Module, fused_rows
from pallas_kernels import InputQuantizer

FUSED_NAMES = {"qkv": "qkv_proj", "gate_up": "gate_up_proj"}


class MatrixReader:
    def __init__(self, pool: TensorPool, architecture: Architecture, weight_format: WeightFormat) -> None:
        self._pool, self._format = pool, weight_format
        self._config, self._paths = architecture.config, architecture.paths
        self._stored_paths = {name.rpartition(".")[0] for name in pool.names}
        self._fused: dict[str, Converted] = {}

    def weight(self, module: Module) -> Converted:
        path = module.path(self._paths)
        if module.kind != "experts":
            return self._matrix(module, path)
        count = self._config.num_experts
        one = module._replace(shape=(module.shape[0] // count, module.shape[1]))
        experts = {name: self._matrix(one, name) for name in (expert_path(path, index) for index in range(count))}
        for name in (f"{name}.bias" for name in experts):
            # Some GPTQ writers give every layer a bias, of zeros where it had none.
            if name in self._pool and (bias := self._pool.take(name, one.shape[:1])).array_or(0).any():
                raise UnsupportedError(f"{bias} is not zero, and qjax runs only experts without biases")
        weight = row_ranges.stack({name: expert.weight for name, expert in experts.items()})
        return Converted(weight, _stacked_inputs(path, [expert.inputs for expert in experts.values()]))

    def bias(self, module: Module, *, required: bool) -> StoredTensor | None:
        path, rows, start = self._location(module, module.path(self._paths))
        if not required and f"{path}.bias" not in self._pool:
            return None
        return row_ranges.cut(take_float(self._pool, f"{path}.bias", (rows,)), start, start + module.shape[0])

    def _matrix(self, module: Module, path: str) -> Converted:
        stored_path, rows, start = self._location(module, path)
        torch_class = "Embedding" if module.kind == "embedding" else "Linear"
        matrix = Matrix(stored_path, (rows, module.shape[1]), torch_class, other_paths(stored_path, self._config))
        if stored_path == path:
            return self._format.convert(self._pool, matrix)
        if stored_path not in self._fused:
            self._fused[stored_path] = self._format.convert(self._pool, matrix)
        weight, inputs = self._fused[stored_path]
        return Converted(row_ranges.cut(weight, start, start + module.shape[0]), inputs)

    def _location(self, module: Module, path: str) -> tuple[str, int, int]:
        """The path of the stored matrix that holds this one, its row count, and where this one starts in it."""
        if fused := fused_rows(module, self._config, self._paths):
            fused_path = f"{path.rpartition('.')[0]}.{FUSED_NAMES[fused.kind]}"
            if fused_path in self._stored_paths:
                return fused_path, fused.total, fused.start
        return path, module.shape[0], 0


def _stacked_inputs(path: str, experts: list[InputQuantizer | None]) -> InputQuantizer | None:
    """Each expert keeps its own stored scale and zero point."""
    if len(set(map(jax.tree.structure, experts))) > 1:
        raise UnsupportedError(f"the experts of {path} round their inputs by different schemes, and qjax needs one")
    return jax.tree.map(lambda *numbers: np.stack(numbers), *experts)
