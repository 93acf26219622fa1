"""Small helpers for arrays. They keep a host array on the host and a device array on its device."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.target import Target

AnyArray = jax.Array | np.ndarray


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, else `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def straight_through(rounding: Callable[..., Any], x: Any, *settings: Any) -> Any:
    """`rounding(x, *settings)`, with the derivative of a function that changes nothing."""
    rounded = jax.custom_jvp(rounding)

    @rounded.defjvp
    def _(primals: tuple, tangents: tuple) -> tuple:
        y = rounded(*primals)
        return y, jax.tree.map(lambda tangent, like: tangent.astype(like.dtype), tangents[0], y)

    return rounded(x, *settings)


def pad_to(array: Any, shape: tuple[int, ...], value: float = 0) -> Any:
    """Pad the last `len(shape)` axes at their ends."""
    target = array.shape[: array.ndim - len(shape)] + tuple(shape)
    if target == array.shape:
        return array
    widths = [(0, new - old) for old, new in zip(array.shape, target, strict=True)]
    return namespace(array).pad(array, widths, constant_values=np.asarray(value, array.dtype))


def sum_terms(terms: Float[Array, "terms *shape"]) -> Float32[Array, "*shape"]:
    """Written as additions, which XLA folds into whatever comes next."""
    return functools.reduce(operator.add, terms.astype(jnp.float32))


def dot(
    x: Float[Array, "M K"], w: Float[Array, "N K"], out_dtype: DTypeLike, target: Target, *, transposed: bool = False
) -> Float[Array, "M N"]:
    """`x @ w.T`, or `x @ w` if `transposed`."""
    precision = "highest" if x.dtype == jnp.float32 else None
    # A GPU sums in float32 whatever it writes, and writing float32 would cost it another pass.
    written = jnp.float32 if target.is_cpu or x.dtype != out_dtype else out_dtype
    axes = "mk,kn->mn" if transposed else "mk,nk->mn"
    return jnp.einsum(axes, x, w, precision=precision, preferred_element_type=written).astype(out_dtype)


def mapped_as(fused: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """`fused`, which under `jax.vmap` gives way to `plain`. They must give the same results."""
    mapped = custom_vmap(fused)

    @mapped.def_vmap
    def _(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, list(batched))
        results = jax.vmap(lambda own: plain(*own), [axes])(list(arguments))
        return results, jax.tree.map(lambda _: True, results)

    return mapped


def standing_in(fused: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """`mapped_as`, where `plain` also gives the derivative."""
    function = jax.custom_jvp(mapped_as(fused, plain))

    def derivative(primals: tuple, tangents: tuple) -> tuple:
        structure: Any
        leaves, structure = jax.tree.flatten(primals)
        moving = {i: t for i, t in enumerate(structure.flatten_up_to(tangents)) if not isinstance(t, SymbolicZero)}

        def of_moving(own: dict[int, Array]) -> Any:  # frozen weights stay constants, so nothing is kept for them
            return plain(*structure.unflatten([own.get(i, leaf) for i, leaf in enumerate(leaves)]))

        return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))

    function.defjvp(derivative, symbolic_zeros=True)
    return function
