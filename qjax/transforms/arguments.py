"""Checking arguments that may be traced. Shapes and types are always checked, and values wherever they are known."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Int32, PRNGKeyArray, Shaped

from qjax.checks import refusal
from qjax.model import Decoder
from qjax.model.decoder import known_values


def check_model(model: object) -> None:
    if not isinstance(model, Decoder):
        raise ValueError(f"model must be a qjax model, such as llm.model; got a {type(model).__name__}")


def check_key(key: Any) -> PRNGKeyArray:
    """Either of JAX's kinds of key, as the typed kind."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ():
        return key
    if dtype == jnp.uint32 and shape is not None and len(shape) == 1:
        return jax.random.wrap_key_data(key)
    raise refusal("key", "one random key, such as jax.random.key(0)", key)


def check_batch(
    model: Decoder, token_ids: ArrayLike, lengths: ArrayLike
) -> tuple[Int32[Array, "B T"], Int32[Array, " B"]]:
    """Padding may be any integer, and becomes 0."""
    check_model(model)
    if np.ndim(token_ids) != 2:
        model.check_token_ids(token_ids)
    batch, width = np.shape(token_ids)
    if np.shape(lengths) != (batch,):
        raise ValueError(f"lengths must have one entry for each of the {batch} rows, not shape {np.shape(lengths)}")
    expected = f"integers from 0 to the width of token_ids, {width}"
    checked = per_row("lengths", lengths, batch, jnp.int32, lambda n: (n >= 0) & (n <= width), expected)
    ids, known = known_values(token_ids), known_values(lengths)
    if ids is not None and known is not None:
        return model.check_token_ids(ids * (np.arange(width) < known[:, None])), checked
    return model.check_token_ids(jnp.asarray(token_ids) * (jnp.arange(width) < checked[:, None])), checked


def per_row(
    name: str, value: Any, batch: int, dtype: DTypeLike, accepts: Callable[[np.ndarray], Any], expected: str
) -> Shaped[Array, " B"]:
    """One number for all rows, or one for each."""
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise refusal(name, expected, value) from error
    kinds = (jnp.integer,) if jnp.issubdtype(dtype, jnp.integer) else (jnp.integer, jnp.floating)
    known = known_values(value)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in kinds) or not (known is None or np.all(accepts(known))):
        raise refusal(name, expected, value)
    if array.shape not in ((), (batch,)):
        raise ValueError(f"{name} must be one number, or one for each of the {batch} rows; got shape {array.shape}")
    return jnp.broadcast_to(array.astype(dtype), (batch,))


def compiled(function: Callable[..., Any], *static: str) -> Callable[..., Any]:
    """`jax.jit`, with the engine's compiler options unless it is inside another `jit`, where only that one's count."""

    @functools.wraps(function)
    def run(model: Decoder, *arguments: Any, **keywords: Any) -> Any:
        options = model.target.compiler_options
        if options and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((jnp.zeros(()), model, arguments))):
            options = None
        return jax.jit(function, static_argnames=static, compiler_options=options)(model, *arguments, **keywords)

    return run
