"""The delta rule in XLA, in float32. Every loop has a fixed length."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels.arrays.basics import pad_to, round_up
from pallas_kernels.attention.places import STRIP, Texts
from pallas_kernels.recurrent.strips import Strip
from pallas_kernels.recurrent.tokens import CARRIED, DeltaTokens, Matrices, Outputs, Route, Updates

# A decay to exactly nothing, which unlike an infinite one may be multiplied by 0.
_FORGETS = -1e4


def single(updates: Updates, held: Matrices, route: Route) -> tuple[Outputs, Matrices]:
    """One token in each row. Both reductions read the old matrices, so that XLA makes them one pass."""
    q, k, v, log_decay, strength = (each[:, 0] for each in updates.ungrouped())
    decayed = _loaded(held, route.sources[:, 0]) * jnp.exp(log_decay)[..., None, None]
    recalled, known = ((each[..., None, :] * decayed).sum(-1) for each in (q, k))
    correction = strength[..., None] * (v - known)
    out = recalled + (q * k).sum(-1, keepdims=True) * correction
    return out[:, None], stored(held, route.targets[:, 0], decayed + correction[..., None] * k[..., None, :])


def strips(updates: Updates, held: Matrices, route: Route) -> tuple[Outputs, Matrices]:
    def advance(carry: tuple[Matrices, Array], own: tuple[Strip, Array, Array]) -> tuple[tuple[Matrices, Array], Array]:
        (held, matrices), (strip, sources, targets) = carry, own
        matrices = jnp.where(sources[:, None, None, None] == CARRIED, matrices, _loaded(held, sources))
        matrices, out = strip.advance(matrices)
        return (stored(held, targets, matrices), matrices), out

    nothing = jnp.zeros((len(updates.v), *held.shape[1:]), held.dtype)
    (held, _), out = jax.lax.scan(advance, (held, nothing), (_cut(updates), route.sources.T, route.targets.T))
    return _joined(out, updates.v.shape[1]), held


def texts(tokens: DeltaTokens, texts: Texts) -> Outputs:
    """Each row is sorted so that its texts are whole and its padding comes last."""
    (batch, width), heads = tokens.wide.shape[1:3], len(tokens.log_rate)
    columns = jnp.broadcast_to(jnp.arange(width), (batch, width))
    order, positions = None, columns
    if texts.real is not None or texts.segments is not None:
        is_padding = jnp.zeros((batch, width), bool) if texts.real is None else ~texts.real
        segments = jnp.zeros_like(columns) if texts.segments is None else texts.segments
        is_padding, segments, order = jax.lax.sort((is_padding, segments, columns), num_keys=2)
        starts = jax.lax.cummax(jnp.where(jnp.diff(segments, prepend=segments[:, :1]) != 0, columns, 0), axis=1)
        positions = jnp.where(is_padding, -1, columns - starts)
        tokens = tokens.rearranged(lambda each: jnp.take_along_axis(each, order[..., None], axis=1))
    channels, taps = tokens.taps.shape
    updates = tokens.convolved(jnp.zeros((batch, taps - 1, channels), jnp.float32), positions)[0].updates()
    updates = updates._replace(log_decay=jnp.where(positions[..., None] == 0, _FORGETS, updates.log_decay))
    nothing = jnp.zeros((batch, heads, updates.v.shape[-1], tokens.key_size), jnp.float32)
    out = _joined(jax.lax.scan(lambda matrices, strip: strip.advance(matrices), nothing, _cut(updates))[1], width)
    return out if order is None else jnp.take_along_axis(out, jnp.argsort(order)[..., None, None], axis=1)


def stored(held: Float32[Array, "slots *S"], targets: Int32[Array, " B"], new: Float32[Array, "B *S"]) -> Array:
    return held.at[targets].set(new, mode="drop", wrap_negative_indices=False)


def _loaded(held: Matrices, sources: Int32[Array, " B"]) -> Float32[Array, "B heads V K"]:
    return held.at[sources].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _cut(updates: Updates) -> Strip:
    """With the strips in front."""
    batch, width = updates.v.shape[:2]
    size = min(width, STRIP)

    def cut(each: Array) -> Array:
        padded = pad_to(each, (round_up(width, size), *each.shape[2:]))
        return padded.reshape(batch, -1, size, *each.shape[2:]).swapaxes(0, 1)

    return jax.vmap(Strip.of)(jax.tree.map(cut, updates))


def _joined(out: Float32[Array, "strips B T heads V"], width: int) -> Outputs:
    return out.swapaxes(0, 1).reshape(out.shape[1], -1, *out.shape[3:])[:, :width]
