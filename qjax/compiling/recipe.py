"""All that a program is made from, as a value that names its file and that another process can follow."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from pallas_kernels import Target
from qjax.compiling import handlers

OUR_PACKAGES = ("qjax", "pallas_kernels", "checkpoints_convert")
_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "ml_dtypes")
# The settings that change what a trace gives, and how to choose each in one thread.
_SETTINGS: dict[str, Any] = {
    "jax_enable_x64": jax.enable_x64,
    "jax_default_matmul_precision": jax.default_matmul_precision,
    "jax_threefry_partitionable": jax.threefry_partitionable,
}
# JAX makes no promise that a later release reads these calls, and so refuses to export them unless told.
KERNEL_CALLS = tuple(
    map(
        jax.export.DisabledSafetyCheck.custom_call,
        ("mosaic_gpu_v2", "__cudnn$fmhaSoftmax", "__cudnn$fmhaScaleBiasSoftmax"),
    )
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`body(*constants, *arguments)`, which gives back its `donated` arguments and then any others, whole.

    Attributes:
        leaves: The shape, dtype and cut of each leaf of the `arguments`.
        platform: As `jax.export` names it.
        placement: The device, or a copy on each of a mesh's. None in a process that only lowers.
    """

    body: Callable[..., Any]
    constants: tuple[Any, ...]
    arguments: Any
    leaves: tuple[tuple[tuple[int, ...], np.dtype, PartitionSpec | None], ...]
    donated: tuple[int, ...]
    settings: tuple[Any, ...]
    target: Target
    platform: str
    placement: Sharding | None

    @classmethod
    def of(
        cls,
        body: Callable[..., Any],
        constants: tuple[Any, ...],
        arguments: Sequence[Any],
        *,
        donated: tuple[int, ...],
        target: Target,
        placement: Sharding,
    ) -> "Recipe":
        """`arguments` are plain containers of arrays or of `jax.ShapeDtypeStruct`s."""
        arrays, structure = jax.tree.flatten(tuple(arguments))
        on_mesh = isinstance(placement, NamedSharding)
        leaves = tuple((each.shape, each.dtype, each.sharding.spec if on_mesh else None) for each in arrays)
        settings = tuple(getattr(jax.config, name) for name in _SETTINGS)
        platform = "cuda" if target.capability else "rocm" if target.platform == "gpu" else target.platform
        return cls(body, constants, structure, leaves, donated, settings, target, platform, placement)

    @property
    def function(self) -> Callable[..., Any]:
        return functools.partial(self.body, *self.constants)

    @property
    def mesh(self) -> Any:
        return self.placement.mesh if isinstance(self.placement, NamedSharding) else None

    def key(self) -> str | None:
        """Changes with anything that could change the program. None if that includes code which is not ours."""
        stream = io.BytesIO()
        try:
            _Describer(stream).dump(
                (code_versions(), jax.config.jax_use_shardy_partitioner, self.mesh, self.portable())
            )
        except (pickle.PicklingError, TypeError, AttributeError):
            return None
        return hashlib.sha256(stream.getvalue()).hexdigest()

    def portable(self) -> "Recipe":
        return dataclasses.replace(self, placement=None)

    def export(self) -> bytes:
        """Traces and lowers it."""
        with self._in_force():
            calls = *KERNEL_CALLS, *map(jax.export.DisabledSafetyCheck.custom_call, handlers.registered)
            exporter = jax.export.export(jax.jit(self.function), platforms=[self.platform], disabled_checks=calls)
            return bytes(exporter(*self._types(self.placement if self.mesh else None)).serialize())

    def compile(self, exported: bytes | None) -> jax.stages.Compiled:
        """From what `export` gave, if anything. That needs the target's runtime to be loaded."""
        with self._in_force():
            function = self.function if exported is None else jax.export.deserialize(bytearray(exported)).call
            types = self._types(self.placement)

            def program(*arguments: Any) -> Any:
                results = function(*arguments)
                if self.mesh is None:
                    return results
                kept = [jax.tree.map(lambda each: each.sharding, types[index]) for index in self.donated]
                return tuple(map(jax.device_put, results, [*kept, *[self.placement] * (len(results) - len(kept))]))

            program.__name__ = self.body.__name__
            options = self.target.compiler_options
            return (
                jax.jit(program, donate_argnums=self.donated, keep_unused=True, compiler_options=options)
                .lower(*types)
                .compile()
            )

    def _types(self, placement: Sharding | None) -> tuple[Any, ...]:
        return self.arguments.unflatten(
            jax.ShapeDtypeStruct(shape, dtype, sharding=placement if cut is None else NamedSharding(self.mesh, cut))
            for shape, dtype, cut in self.leaves
        )

    @contextlib.contextmanager
    def _in_force(self) -> Iterator[None]:
        with jax.disable_jit(False), contextlib.ExitStack() as stack:
            for choose, value in zip(_SETTINGS.values(), self.settings, strict=True):
                stack.enter_context(choose(value))
            yield


class _Describer(pickle.Pickler):
    """Writes equal values alike, whichever of their parts are the same object."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=5)
        self.fast = True

    def persistent_id(self, value: Any) -> str | None:
        return repr(sorted(map(repr, value))) if isinstance(value, set | frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Mesh):
            return tuple, ((value.axis_names, value.axis_sizes, repr(value.axis_types)),)
        if isinstance(value, type) or (callable(value) and hasattr(value, "__qualname__")):
            if (value.__module__ or "").partition(".")[0] not in (*OUR_PACKAGES, *_LIBRARIES, "builtins", "copyreg"):
                raise pickle.PicklingError(f"{value!r} may change unnoticed")
        elif dataclasses.is_dataclass(value):
            return type(value), tuple(getattr(value, each.name) for each in dataclasses.fields(value) if each.compare)
        return NotImplemented


@functools.cache
def code_versions() -> tuple[str, ...]:
    digest = hashlib.sha256()
    for package in OUR_PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        for path in sorted(Path(spec.origin).parent.rglob("*.py")):
            digest.update(path.read_bytes() + b"\0")
    return digest.hexdigest(), *(importlib.metadata.version(name) for name in _LIBRARIES)


code_versions()  # now, since the files may be replaced while this process goes on with the code that it has imported
