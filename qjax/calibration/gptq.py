"""GPTQ (Frantar et al., 2022): columns are rounded in turn, and those still to come make up for each one's error.

The columns with the largest inputs go first. Scales are fixed beforehand, so the result is stored in the usual order.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from pallas_kernels import QuantizedArray, Scheme, pad_to, restacked, round_up, round_weights, stackable, to_codes

# The columns whose errors reach later ones in one matmul.
_RUN = 32
_EXPERTS_AT_ONCE = 8
_dot = functools.partial(jnp.matmul, precision="highest")


@functools.partial(jax.jit, static_argnames=("scheme", "search"))
def gptq(
    w: Float[Array, "N K"], products: Float32[Array, "K K"], tokens: Float32[Array, ""], scheme: Scheme, search: bool
) -> QuantizedArray:
    """`products` is `x.T @ x`, for inputs `x` of so many `tokens`. With none, each weight takes its nearest code."""
    hessian, (height, width) = _damped(products, tokens), w.shape
    nearest = round_weights(w, scheme, search, jnp.diag(hessian))
    rows, columns = scheme.block((height, width))
    order = jnp.argsort(-jnp.diag(hessian))

    def by_column(grid: Float[Array, "R C"]) -> Float32[Array, "C N"]:
        return grid.astype(jnp.float32).repeat(rows, axis=0)[:height].T

    scales = by_column(nearest.scale)
    zero_points = jnp.zeros_like(scales) if nearest.zero_point is None else by_column(nearest.zero_point)
    padded = round_up(width, _RUN)
    weights, groups = pad_to(w.T[order].astype(jnp.float32), (padded, height)), pad_to(order // columns, (padded,))
    shares = pad_to(_shares(hessian[order][:, order]), (padded, padded))

    def round_run(errors: Float32[Array, "K N"], start: Array) -> tuple[Float32[Array, "K N"], Array]:
        own, own_groups, own_shares = (
            lax.dynamic_slice_in_dim(each, start, _RUN) for each in (weights, groups, shares)
        )
        wanted, within = own + _dot(own_shares, errors), lax.dynamic_slice_in_dim(own_shares, start, _RUN, axis=1)

        def round_column(recent: Float32[Array, "run N"], at: Array) -> tuple[Float32[Array, "run N"], Array]:
            scale, zero_point = scales[own_groups[at]], zero_points[own_groups[at]]
            codes = to_codes(wanted[at] + _dot(within[at], recent), scale, zero_point, scheme)
            # Without the barrier, XLA drops a narrowing that is undone at once.
            codes = lax.optimization_barrier(codes).astype(jnp.float32)
            return recent.at[at].set(own[at] - (codes - zero_point) * scale), codes

        recent, codes = lax.scan(round_column, jnp.zeros_like(own), jnp.arange(_RUN))
        return lax.dynamic_update_slice_in_dim(errors, recent, start, axis=0), codes.astype(scheme.dtype)

    _, codes = lax.scan(round_run, jnp.zeros_like(weights), jnp.arange(0, padded, _RUN))
    return nearest._replace(codes=codes.reshape(padded, height)[jnp.argsort(order)].T).packed(scheme)


@functools.partial(jax.jit, static_argnames=("scheme", "search"))
def gptq_each(
    stack: Float[Array, "stacked K"],
    products: Float32[Array, "experts K K"],
    tokens: Float32[Array, " experts"],
    scheme: Scheme,
    search: bool,
) -> QuantizedArray:
    """Each expert of a stack, by the tokens that chose it."""
    experts = stack.reshape(len(tokens), -1, stack.shape[1]), products, tokens
    at_once = math.gcd(len(tokens), _EXPERTS_AT_ONCE)
    return restacked(lax.map(lambda each: stackable(gptq(*each, scheme, search)), experts, batch_size=at_once))


def _damped(products: Float32[Array, "K K"], tokens: Float32[Array, ""]) -> Float32[Array, "K K"]:
    """The fewer tokens there are for each column, the less their correlations are trusted.

    The usual damping, by the diagonal's mean, would let a few huge inputs drown all the others.
    """
    products /= jnp.maximum(jnp.diag(products).mean(), 1e-30)
    diagonal, distrust = jnp.diag(products), 0.01 + 0.5 * len(products) / jnp.maximum(tokens, 1)
    return products + jnp.diag(distrust * (diagonal + jnp.median(diagonal)) / 2 + 1e-8)


def _shares(hessian: Float32[Array, "K K"]) -> Float32[Array, "K K"]:
    """Row k has the share of each earlier column's error that column k takes on.

    With `hessian = R @ R.T` for an upper triangular R, these give GPTQ's updates without its inverse.
    """
    upper = jnp.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1]
    return jnp.tril((upper / jnp.diag(upper)).T, -1)
