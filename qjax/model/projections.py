"""The decoder's linear layers, cut by rows or by columns among devices, with their adapters."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.arrays import AnyArray
from pallas_kernels.matmul.reference import dot
from pallas_kernels.quantizers import InputQuantizer
from qjax.model.linear import QuantizedLinear, product


class Adapter(nnx.Module):
    """LoRA: the weight gains `scale * lora_b @ lora_a`. Every device holds all of it, in the checkpoint's order."""

    def __init__(self, lora_a: Float32[Array, "rank K"], lora_b: Float32[Array, "N rank"], scale: float) -> None:
        self.lora_a = nnx.Param(lora_a)
        self.lora_b = nnx.Param(lora_b)
        self.scale = scale

    def __call__(
        self, x: Float[Array, "*batch K"], rows: Int32[Array, " N"] | None, columns: Int32[AnyArray, " K"] | None
    ) -> Float32[Array, "*batch N"]:
        a, b = self.lora_a.get_value(), self.lora_b.get_value()
        a, b = a if columns is None else a[:, columns], b if rows is None else b[rows]
        narrow = dot(x.reshape(-1, x.shape[-1]), a.astype(x.dtype), x.dtype)
        return self.scale * dot(narrow, b.astype(x.dtype), jnp.float32).reshape(*x.shape[:-1], -1)


class Projections(nnx.Module):
    """One or more of a checkpoint's linear layers.

    Attributes:
        shapes: The name of each, relative to its decoder layer, and the shape of its whole weight.
        adapters: One for each name, or None.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, int]]) -> None:
        self.shapes = tuple(shapes.items())
        self.adapters: tuple[Adapter | None, ...] = nnx.data((None,) * len(shapes))

    @property
    def is_adapted(self) -> bool:
        return any(adapter is not None for adapter in self.adapters)


def projections_in(tree: Any) -> list[Projections]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Projections))
    return [node for node in nodes if isinstance(node, Projections)]


class ColumnParallel(Projections):
    """Projections of one input, such as q, k and v, in as few matmuls as their schemes allow.

    Each device computes some outputs of each, and `rows` lists which. Without it, it computes all.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, int]],
        parts: Sequence[QuantizedLinear],
        rows: tuple[Int32[Array, " share"], ...] | None,
    ) -> None:
        super().__init__(shapes)
        self.parts = nnx.List(parts)
        self.rows = nnx.data(rows)

    def __call__(self, x: Float[Array, "*batch K"], *, out_dtype: DTypeLike | None = None) -> Float[Array, "*batch N"]:
        if not self.is_adapted:
            return jnp.concatenate([part(x, out_dtype=out_dtype) for part in self.parts], axis=-1)
        changes = []
        for index, (adapter, (_, (size, _))) in enumerate(zip(self.adapters, self.shapes, strict=True)):
            rows = None if self.rows is None else self.rows[index]
            unchanged = jnp.zeros((*x.shape[:-1], size if rows is None else len(rows)), jnp.float32)
            changes.append(unchanged if adapter is None else adapter(x, rows, None))
        y = jnp.concatenate([part(x, out_dtype=out_dtype) for part in self.parts], axis=-1)
        return (y + jnp.concatenate(changes, axis=-1)).astype(y.dtype)


class RowParallel(Projections):
    """A projection of which each device holds some columns. They sum their products, and add the bias once.

    Attributes:
        linear: This device's columns, with no bias.
        inputs: How the whole input is rounded.
        columns: Which columns those are. Without it, all.
        gathers: Whether the input's columns lie on other devices than the weight's, as act-order can make them.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, int]],
        linear: QuantizedLinear,
        *,
        bias: Float[Array, " N"] | None,
        inputs: InputQuantizer | None,
        columns: Int32[AnyArray, " share"] | None,
        gathers: bool,
        axis_name: str | None,
    ) -> None:
        super().__init__(shapes)
        self.linear = nnx.data(linear)
        self.bias = nnx.data(bias)
        self.inputs = nnx.data(inputs)
        self.columns = nnx.data(columns)
        self.gathers = gathers
        self.axis_name = axis_name

    @property
    def is_plain(self) -> bool:
        """Whether the result is just that of `linear`."""
        return self.bias is None and self.axis_name is None and not self.is_adapted

    def __call__(self, x: Float[Array, "*batch K"]) -> Float[Array, "*batch N"]:
        y = self._own_product(x, x.dtype if self.is_plain else jnp.float32)
        if self.axis_name is not None:
            y = jax.lax.psum(y, self.axis_name)
        return (y if self.bias is None else y + self.bias).astype(x.dtype)

    def own_share(self, x: Float[Array, "*batch K"]) -> Float32[Array, "*batch N"]:
        """This device's term of the result, for a caller that has more to sum across devices."""
        y, devices = self._own_product(x, jnp.float32), jax.lax.axis_size(self.axis_name) if self.axis_name else 1
        return y if self.bias is None else y + self.bias.astype(jnp.float32) / devices

    def _own_product(self, x: Float[Array, "*batch K"], out_dtype: DTypeLike) -> Float[Array, "*batch N"]:
        (adapter,), rounded, cut = self.adapters, x, None
        if self.gathers:
            rounded = x = jax.lax.all_gather(x, self.axis_name, axis=x.ndim - 1, tiled=True)
            if self.inputs is not None:
                rounded = self.inputs.rounded_values(x.reshape(-1, x.shape[-1])).reshape(x.shape).astype(x.dtype)
            x, rounded = x[..., self.columns], rounded[..., self.columns]
        elif self.inputs is not None and self.axis_name is not None:
            _, cut = self.inputs.across(self.axis_name, x.shape[-1])
        y = product(self.linear, rounded, out_dtype, cut)
        return y if adapter is None else y + adapter(x, None, self.columns)
