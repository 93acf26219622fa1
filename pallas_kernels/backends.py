"""Which implementation of an operation can run here."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

BACKENDS = ("auto", "pallas", "xla")
OLDEST_JAX_FOR_KERNELS = (0, 11, 2)
# Autotuning holds several copies of a matmul's operands, which for a float head is gigabytes, and takes seconds
# for each shape. cuBLAS's own choice needs neither.
UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def default_device() -> Any:
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def compiler_options() -> dict[str, Any] | None:
    """For a `jax.jit` that is not inside another."""
    return UNTUNED if default_device().platform == "gpu" else None


def compute_capability() -> float:
    """The default device's CUDA compute capability, or 0 if it has none."""
    capability = str(getattr(default_device(), "compute_capability", ""))  # AMD's reads "gfx942"
    return float(capability) if capability[:1].isdigit() else 0.0


def hopper_obstacle() -> str | None:
    """Why no kernel can run in this process, or None if they can."""
    if compute_capability() != 9.0:
        return f"the kernels need a Hopper GPU, and the device is {default_device().device_kind}"
    if jax.__version_info__ < OLDEST_JAX_FOR_KERNELS:
        return f"the kernels need jax 0.11.2 or later, on Python 3.12 or later, and this is jax {jax.__version__}"
    return None


def dtype_obstacle(dtype: DTypeLike) -> str | None:
    if jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16):
        return None
    return f"the kernels take bfloat16 or float16 activations, not {jnp.dtype(dtype).name}"


def why_not_pallas(backend: str, *obstacles: str | None) -> str | None:
    """None if an operation is to use its kernel, else the reason. `"pallas"` raises rather than fall back."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
    if backend == "xla":
        return "backend='xla' was asked for"
    obstacle = next(filter(None, (hopper_obstacle(), *obstacles)), None)
    if obstacle and backend == "pallas":
        raise ValueError(f"backend='pallas' cannot run: {obstacle}. Use backend='auto' or 'xla'.")
    return obstacle
