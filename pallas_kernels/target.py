"""What a program is built for: a kind of device, and the backends that were asked for."""

import dataclasses
import importlib
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

BACKENDS = ("auto", "pallas", "mma", "xla")
ATTENTION_BACKENDS = ("auto", "pallas", "xla", "cudnn")
OLDEST_JAX_FOR_KERNELS = (0, 11, 2)
# The most shared memory of a block, in KiB, where that is more than every card since Ampere has.
_SHARED_KIB, _LEAST_SHARED_KIB = {8.0: 163, 8.7: 163, 9.0: 227, 10.0: 227, 10.3: 227}, 99


def default_device() -> Any:
    chosen = jax.config.jax_default_device
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


@dataclasses.dataclass(frozen=True)
class Target:
    """Found once and then passed, so that a program can be built where its device is not.

    Attributes:
        capability: The CUDA compute capability, or 0 if there is none.
        attention_backend: "auto" follows `backend`, apart from using cuDNN where no kernel runs.
        failed: The operations whose kernels have failed a trial on this device, and so give way to XLA.
    """

    platform: str
    name: str
    capability: float = 0.0
    multiprocessors: int = 0
    backend: str = "auto"
    attention_backend: str = "auto"
    failed: tuple[str, ...] = ()

    H100: ClassVar["Target"]

    def __post_init__(self) -> None:
        for option, allowed in (("backend", BACKENDS), ("attention_backend", ATTENTION_BACKENDS)):
            if not isinstance(value := getattr(self, option), str) or value not in allowed:
                raise ValueError(f"{option} must be one of {', '.join(map(repr, allowed))}; got {value!r}")

    @classmethod
    def of(cls, backend: "str | Target" = "auto", attention_backend: str = "auto") -> "Target":
        """The default device, with these backends. A `Target` stands for itself."""
        if isinstance(backend, Target):
            return backend
        device = default_device()
        capability = str(getattr(device, "compute_capability", ""))  # AMD's reads "gfx942"
        number = float(capability) if capability[:1].isdigit() else 0.0
        cores = getattr(device, "core_count", 0) if number else 0
        return cls(device.platform, device.device_kind, number, cores, backend, attention_backend)

    @property
    def is_cpu(self) -> bool:
        return self.platform == "cpu"

    @property
    def is_hopper(self) -> bool:
        """Whether kernels are Hopper's own, on `wgmma`. Otherwise they are on `mma`."""
        return self.capability == 9.0 and self.backend != "mma"

    @property
    def kernel_name(self) -> str:
        return "pallas" if self.is_hopper else "mma"

    @property
    def has_tma(self) -> bool:
        """Otherwise threads copy with `cp.async`."""
        return self.capability >= 9.0

    @property
    def converts_fp8(self) -> bool:
        return self.capability >= 8.9

    @property
    def shared_bytes(self) -> int:
        """For a block's buffers, less what barriers, reductions and alignment take."""
        return (_SHARED_KIB.get(self.capability, _LEAST_SHARED_KIB) - 8) * 1024

    @property
    def lowers_anywhere(self) -> bool:
        """Whether programs are built on kernels, and on nothing that only a process with the device can lower."""
        is_on_kernels = self.backend != "xla" and self.attention_backend in ("auto", "pallas") and not self.failed
        return self.is_hopper and self._obstacle() is None and is_on_kernels

    @property
    def has_bfloat16(self) -> bool:
        return not 0 < self.capability < 8

    @property
    def compiler_options(self) -> dict[str, Any] | None:
        """For a `jax.jit` that is not inside another.

        Autotuning holds several copies of a matmul's operands, which for a float head is gigabytes, and takes seconds
        for each shape. cuBLAS's own choice needs neither. The sampler is one conditional and two updates, and outside
        a CUDA graph a conditional makes the host wait for the device. To merge two products of one input, XLA would
        copy both their weights at every step.
        """
        options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False, "xla_gpu_graph_min_graph_size": 3}
        options |= {"xla_gpu_dot_merger_threshold_mb": 0}
        return options if self.platform == "gpu" else None

    @property
    def unused_kernels(self) -> str | None:
        """Why the kernels are not used on a device that they are written for, if nobody asked for that."""
        return self.why_no_kernel() if self.capability >= 8.0 and self.backend == "auto" else None

    def load_runtime(self) -> None:
        """Imports what compiles kernels, even those that another process has lowered."""
        if self.backend != "xla" and self._obstacle() is None:
            importlib.import_module("jax.experimental.mosaic.gpu")

    def why_no_kernel(self, *obstacles: str | None, operation: str | None = None) -> str | None:
        """None if an operation is to use its kernel, else the reason. Asked for by name, it raises instead."""
        if self.backend == "xla":
            return "backend='xla' was asked for"
        if operation in self.failed:
            return f"the {operation} kernel has failed its trial on this device"
        obstacle = next(filter(None, (self._obstacle(), *obstacles)), None)
        if obstacle and self.backend != "auto":
            raise ValueError(f"backend={self.backend!r} cannot run: {obstacle}. Use backend='auto' or 'xla'.")
        return obstacle

    def _obstacle(self) -> str | None:
        if self.capability < 8.0:
            return f"the kernels need an NVIDIA GPU from Ampere on, and the device is {self.name}"
        if jax.__version_info__ < OLDEST_JAX_FOR_KERNELS:
            return f"the kernels need jax 0.11.2 or later, on Python 3.12 or later, and this is jax {jax.__version__}"
        return "the kernels count in 32 bits, and jax_enable_x64 is on" if jax.config.jax_enable_x64 else None


Target.H100 = Target("gpu", "NVIDIA H100 80GB HBM3", 9.0, 132)


def dtype_obstacle(dtype: DTypeLike) -> str | None:
    if jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16):
        return None
    return f"the kernels take bfloat16 or float16 activations, not {jnp.dtype(dtype).name}"
