"""The options that shape a model, and what "auto" means for each."""

import dataclasses
import os
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from checkpoints_convert import spec
from pallas_kernels import Target
from qjax.model.mesh import DATA_AXIS, MODEL_AXIS, Axes
from qjax.weights.recipes import Quantization, Recipe, Rounding

DTYPES = {"bfloat16": jnp.bfloat16, "float16": jnp.float16, "half": jnp.float16, "float32": jnp.float32}
FP8_CACHES = {"fp8_e4m3": jnp.float8_e4m3fn, "fp8": jnp.float8_e4m3fn, "fp8_e5m2": jnp.float8_e5m2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    dtype: Any = "auto"
    quantization: Quantization | Recipe = None
    kv_cache_dtype: str = "auto"
    backend: str | Target = "auto"
    attention_backend: str = "auto"
    tensor_parallel_size: int = 1
    mesh: Mesh | None = None
    tensor_axis: str | None = MODEL_AXIS
    data_axis: str | Sequence[str] | None = DATA_AXIS
    adapter: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.dtype, type | np.dtype):
            object.__setattr__(self, "dtype", np.dtype(self.dtype).name)
        self._check("dtype", ("auto", *DTYPES))
        object.__setattr__(self, "quantization", Recipe.of(self.quantization))
        self._check("kv_cache_dtype", ("auto", "model", *FP8_CACHES))
        if isinstance(size := self.tensor_parallel_size, bool) or not isinstance(size, int | np.integer) or size < 1:
            raise ValueError(f"tensor_parallel_size must be a positive integer; got {self.tensor_parallel_size!r}")
        if not isinstance(self.mesh, Mesh | None):
            raise ValueError(f"mesh must be a jax.sharding.Mesh; got {self.mesh!r}")
        is_unused = self.axes == Axes() and (self.tensor_axis, self.data_axis) == (MODEL_AXIS, DATA_AXIS)
        if is_unused and self.mesh is not None and self.mesh.size > 1:
            raise ValueError(
                f"This mesh has no axis {MODEL_AXIS!r} or {DATA_AXIS!r}. Say which of {self.mesh.axis_names} shares "
                "layers with tensor_axis=, or batches with data_axis=. With None for both, every device does all."
            )
        if not isinstance(self.adapter, str | os.PathLike | None):
            raise ValueError(f"adapter must be a folder or a Hub id; got {self.adapter!r}")
        self.target.why_no_kernel()  # "pallas" is refused before anything is downloaded

    def _check(self, name: str, allowed: Collection[str]) -> None:
        value = getattr(self, name)
        if not isinstance(value, str) or value not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}; got {value!r}")

    @property
    def target(self) -> Target:
        return Target.of(self.backend, self.attention_backend)

    @property
    def axes(self) -> Axes:
        return Axes.of(self.mesh, self.tensor_axis, self.data_axis)

    @property
    def model_devices(self) -> int:
        """The devices among which the weights are shared."""
        return self.tensor_parallel_size if self.mesh is None else self.axes.count(self.mesh)

    def roundings(self, config: spec.ModelConfig) -> dict[str, Rounding]:
        """By the name of each weight that `quantization` covers."""
        return Recipe.of(self.quantization).roundings(config)

    def activation_dtype(self, checkpoint_dtype: str | None) -> np.dtype:
        if self.dtype != "auto":
            return np.dtype(DTYPES[self.dtype])
        if self.target.is_cpu:
            return np.dtype(jnp.float32)
        return np.dtype(jnp.float16 if not self.target.has_bfloat16 or checkpoint_dtype == "float16" else jnp.bfloat16)

    def cache_dtype(self, activation_dtype: np.dtype, has_scales: bool) -> np.dtype:
        name = "fp8" if self.kv_cache_dtype == "auto" and has_scales else self.kv_cache_dtype
        return np.dtype(FP8_CACHES.get(name, activation_dtype))
