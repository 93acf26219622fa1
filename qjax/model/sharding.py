"""Which part of each projection a device holds under tensor parallelism."""

import dataclasses

import numpy as np

from checkpoints_convert.model_config import ModelConfig
from pallas_kernels import QuantizedArray
from pallas_kernels.rearrange import slice_columns, take_rows
from qjax.model.linear import Weight

MODEL_AXIS = "model"


@dataclasses.dataclass(frozen=True)
class Shard:
    """Device `index` of `count` along the mesh's model axis. One device is the trivial case."""

    index: int = 0
    count: int = 1

    @property
    def axis_name(self) -> str | None:
        return MODEL_AXIS if self.count > 1 else None

    def check(self, config: ModelConfig) -> None:
        for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size"):
            if getattr(config, name) % self.count:
                raise ValueError(f"{name}={getattr(config, name)} cannot be shared among {self.count} devices")

    def of_outputs(self, weight: Weight) -> Weight:
        """This device's rows of a column-parallel weight, or its entries of a bias."""
        if self.count == 1:
            return weight
        rows = np.arange(*self._bounds(weight.shape[0]))
        return take_rows(weight, rows) if isinstance(weight, QuantizedArray) else weight[rows]

    def of_inputs(self, weight: Weight) -> Weight:
        """This device's columns of a row-parallel weight."""
        if self.count == 1:
            return weight
        start, stop = self._bounds(weight.shape[1])
        return slice_columns(weight, start, stop) if isinstance(weight, QuantizedArray) else weight[:, start:stop]

    def _bounds(self, size: int) -> tuple[int, int]:
        return size // self.count * self.index, size // self.count * (self.index + 1)
