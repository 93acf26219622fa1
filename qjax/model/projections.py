"""The decoder's linear layers, cut by rows or by columns among devices, with their adapters."""

import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import AnyArray, InputQuantizer, Linear, Norm, Sum, Target, matmul, project, project_each
from qjax.model.banks import Bank
from qjax.model.linear import QuantizedLinear


class Adapter(nnx.Module):
    """LoRA: the weight gains `scale * lora_b @ lora_a`. Every device holds all of it, in the checkpoint's order."""

    def __init__(self, lora_a: Float32[Array, "rank K"], lora_b: Float32[Array, "N rank"], scale: float) -> None:
        self.lora_a = nnx.Param(lora_a)
        self.lora_b = nnx.Param(lora_b)
        self.scale = scale

    def __call__(
        self,
        x: Float[Array, "*batch K"],
        rows: Int32[Array, " N"] | None,
        columns: Int32[AnyArray, " K"] | None,
        target: Target,
    ) -> Float32[Array, "*batch N"]:
        a, b = self.lora_a.get_value(), self.lora_b.get_value()
        a, b = a if columns is None else a[:, columns], b if rows is None else b[rows]
        narrow = matmul(x, a.astype(x.dtype), target=target)
        return self.scale * matmul(narrow, b.astype(x.dtype), target=target, out_dtype=jnp.float32)


class Projections(nnx.Module):
    """One or more of a checkpoint's linear layers.

    Attributes:
        shapes: The role of each, and the shape of its whole weight.
        adapters: One for each name, or None.
        bank: Within a step of the engine, the adapters that tokens may take in place of those.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, int]]) -> None:
        self.shapes = tuple(shapes.items())
        self.adapters: tuple[Adapter | None, ...] = nnx.data((None,) * len(shapes))
        self.bank: Bank | None = nnx.data(None)

    @property
    def is_adapted(self) -> bool:
        return self.bank is not None or any(adapter is not None for adapter in self.adapters)

    def _change(
        self,
        x: Sum,
        rows: Sequence[Int32[Array, " share"]] | None,
        columns: Int32[AnyArray, " share"] | None,
        target: Target,
        out_dtype: DTypeLike,
        narrow: Sum | None,
    ) -> Float[Array, "*batch N"]:
        """What adapters add to the product with this device's rows and columns."""
        sizes = [size for _, (size, _) in self.shapes] if rows is None else list(map(len, rows))
        if self.bank is not None and all(adapter is None for adapter in self.adapters):
            return self.bank(x, narrow, sizes, None, target, out_dtype)
        changes, value = [], x.value()
        for index, (adapter, size) in enumerate(zip(self.adapters, sizes, strict=True)):
            own_rows, unchanged = None if rows is None else rows[index], jnp.zeros((*x.tokens, size), jnp.float32)
            changes.append(unchanged if adapter is None else adapter(value, own_rows, columns, target))
        own = jnp.concatenate(changes, axis=-1)
        return own if self.bank is None else self.bank(x, narrow, sizes, own, target, out_dtype)

    def _project(
        self, x: Sum, linears: Sequence[Linear], target: Target, out_dtype: DTypeLike | None
    ) -> tuple[Sum, Sum, Sum | None]:
        """What `project` gives, and then what a bank narrows `x` to, if the same launch may do that."""
        if self.bank is None or (narrowing := self.bank.narrowing(x)) is None:
            return *project(x, linears, target, out_dtype=out_dtype), None
        (y, narrow), stream = project_each(x, [linears, [narrowing]], target, [out_dtype, jnp.float32])
        return y, stream, narrow


class ColumnParallel(Projections):
    """Projections of one input, such as q, k and v, in as few matmuls as their schemes allow.

    Each device computes some outputs of each, and `rows` lists which. Without it, it computes all. Parts that are
    `apart` share no launch.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, int]],
        parts: Sequence[QuantizedLinear],
        rows: tuple[Int32[Array, " share"], ...] | None,
        *,
        apart: bool = False,
    ) -> None:
        super().__init__(shapes)
        self.apart = apart
        self.parts = nnx.List(parts)
        self.rows = nnx.data(rows)

    def __call__(self, x: Sum, *, out_dtype: DTypeLike | None = None) -> tuple[Sum, Sum]:
        """The projections side by side, and `x` as `project` gives it back."""
        target, linears = self.parts[0].target, [part.taking(x.dtype) for part in self.parts]
        y, stream, narrow = self._project(x, linears[:1] if self.apart else linears, target, out_dtype)
        if self.apart:
            others = (project(x, [each], target, out_dtype=out_dtype)[0] for each in linears[1:])
            y = Sum.of(jnp.concatenate([each.total() for each in (y, *others)], axis=-1), x.dtype)
        if not self.is_adapted:
            return y, stream
        return y.plus(self._change(x, self.rows, None, target, out_dtype or x.dtype, narrow)), stream

    def product(self, x: Float[Array, "*batch K"], out_dtype: DTypeLike) -> Float32[Array, "*batch N"]:
        return self(Sum.of(x), out_dtype=out_dtype)[0].total()


def side_by_side(x: Sum, modules: Sequence[tuple[ColumnParallel, DTypeLike | None]]) -> tuple[list[Sum], Sum]:
    """What each module gives with its `out_dtype`, and `x` as the first gives it back."""
    if not any(module.is_adapted or module.apart for module, _ in modules):
        groups = [[part.taking(x.dtype) for part in module.parts] for module, _ in modules]
        return project_each(x, groups, modules[0][0].parts[0].target, [dtype for _, dtype in modules])
    results = [module(x, out_dtype=dtype) for module, dtype in modules]
    return [y for y, _ in results], results[0][1]


class RowParallel(Projections):
    """A projection of which each device holds some columns. They sum their products, and add the bias once.

    Attributes:
        linear: This device's columns, with no bias.
        inputs: How the whole input is rounded.
        columns: Which columns those are. Without it, all.
        gathers: Whether the input's columns lie on other devices than the weight's, as act-order can make them.
        norm: Of the result, before it is added to the stream.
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
        norm: Norm | None,
    ) -> None:
        super().__init__(shapes)
        self.linear = nnx.data(linear)
        self.bias = nnx.data(bias)
        self.inputs = nnx.data(inputs)
        self.columns = nnx.data(columns)
        self.gathers = gathers
        self.axis_name = axis_name
        self.norm = nnx.data(norm)

    def __call__(self, x: Sum, *, onto: Sum) -> Sum:
        takes_bias = self.bias is None or math.prod(x.tokens) == 1  # the kernels for a few tokens take none
        if takes_bias and self.axis_name is None and self.norm is None and not self.is_adapted:
            return project(x, [self.linear.taking(x.dtype)._replace(bias=self.bias)], self.linear.target, onto=onto)[0]
        needs_float32 = self.bias is not None or self.axis_name is not None or self.is_adapted
        y = self._own_product(x, jnp.float32 if needs_float32 else x.dtype)
        if self.axis_name is not None:
            y = jax.lax.psum(y, self.axis_name)
        y = (y if self.bias is None else y + self.bias).astype(x.dtype)
        return onto.plus(y if self.norm is None else self.norm(y))

    def plain_share(self, x: Sum) -> tuple[Sum, Linear] | None:
        """A lone token's `own_share` for another launch to take, if it is nothing but this product."""
        is_cut = self.gathers or (self.inputs is not None and self.axis_name is not None)
        is_plain = math.prod(x.tokens) == 1 and self.bias is None and not self.is_adapted and not is_cut
        return (x, self.linear.taking(x.dtype)) if is_plain else None

    def own_share(self, x: Sum) -> Float32[Array, "*batch N"]:
        """This device's term of the result, for a caller that has more to sum across devices."""
        y, devices = self._own_product(x, jnp.float32), jax.lax.axis_size(self.axis_name) if self.axis_name else 1
        return y if self.bias is None else y + self.bias.astype(jnp.float32) / devices

    def _own_product(self, x: Sum, out_dtype: DTypeLike) -> Float32[Array, "*batch N"]:
        target, unrounded, cut = self.linear.target, x, None
        if self.gathers:
            rounded = value = jax.lax.all_gather(x.value(), self.axis_name, axis=len(x.tokens), tiled=True)
            if self.inputs is not None:
                rounded = self.inputs.rounded_values(value.reshape(-1, value.shape[-1])).reshape(value.shape)
            unrounded, x = Sum.of(value[..., self.columns]), Sum.of(rounded[..., self.columns].astype(x.dtype))
        elif self.inputs is not None and self.axis_name is not None:
            _, cut = self.inputs.across(self.axis_name, x.width)
        linears, narrow = [self.linear.taking(x.dtype)], None
        if self.gathers or cut is not None:
            y, _ = project(x, linears, target, out_dtype=out_dtype, cut=cut)
        else:
            y, _, narrow = self._project(x, linears, target, out_dtype)
        if not self.is_adapted:
            return y.total()
        return y.total() + self._change(unrounded, None, self.columns, target, out_dtype, narrow)
