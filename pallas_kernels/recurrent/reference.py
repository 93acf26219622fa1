"""The delta rule in XLA, in float32. Every loop has a fixed length."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels.arrays.basics import pad_to, round_up
from pallas_kernels.attention.pages import PAGE_SIZE
from pallas_kernels.attention.places import STRIP, Places, Texts
from pallas_kernels.recurrent.strips import Strip
from pallas_kernels.recurrent.tokens import DeltaState, DeltaTokens, Updates

Outputs = Float32[Array, "B T heads V"]


def rows(tokens: DeltaTokens, state: DeltaState, places: Places) -> tuple[Outputs, DeltaState]:
    """Row b continues sequence b, by one token or by many."""
    positions = places.positions
    sources, targets = _slots(places.table, jnp.arange(len(positions)), positions, len(state.tails))
    updates, tails = tokens.updates(state.tails.at[sources].get(mode="clip"), positions)
    matrices = _if_begun(state.matrices.at[sources].get(mode="clip"), positions[:, 0])
    matrices, out = _one_token(updates, matrices) if positions.shape[1] == 1 else _along(updates, positions, matrices)
    pairs = zip(state, (tails, matrices), strict=True)
    return out, DeltaState(*(old.at[targets].set(new, mode="drop") for old, new in pairs))


def strips(tokens: DeltaTokens, state: DeltaState, places: Places) -> tuple[Outputs, DeltaState]:
    """The chunks of a mixed step, which start where pages do. Any other token must be padding."""
    assert places.strips is not None
    count, kept = state.tails.shape[:2]
    tokens = tokens.rearranged(lambda each: each.reshape(-1, STRIP, each.shape[-1]))
    positions = places.positions.reshape(-1, STRIP)
    sources, targets = _slots(places.table, places.strips, positions, count)
    follows = (jnp.diff(places.strips, prepend=-1) == 0)[:, None, None]
    before = jnp.roll(tokens.qkv[:, -kept:], 1, axis=0)
    updates, tails = tokens.updates(jnp.where(follows, before, state.tails.at[sources].get(mode="clip")), positions)

    def advance(held: Array, own: tuple[Strip, Array, Array, Array]) -> tuple[Array, Array]:
        strip, source, target, start = own
        matrices, out = strip.advance(_if_begun(held.at[source].get(mode="clip"), start))
        return held.at[target].set(matrices, mode="drop"), out

    each = Strip.of(updates, positions), sources, targets, positions[:, 0]
    matrices, out = jax.lax.scan(advance, state.matrices, each)
    last_targets = jnp.where(jnp.diff(targets, append=count) == 0, count, targets)
    return out.reshape(1, -1, *out.shape[2:]), DeltaState(
        state.tails.at[last_targets].set(tails, mode="drop"), matrices
    )


def texts(tokens: DeltaTokens, texts: Texts) -> Outputs:
    """Each row is sorted so that its texts are whole and its padding comes last."""
    batch, width, heads = tokens.strength.shape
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
    updates, _ = tokens.updates(jnp.zeros((batch, taps - 1, channels), jnp.float32), positions)
    _, out = _along(updates, positions, jnp.zeros((batch, heads, tokens.key_size, updates.v.shape[-1]), jnp.float32))
    return out if order is None else jnp.take_along_axis(out, jnp.argsort(order)[..., None, None], axis=1)


def _slots(
    table: Int32[Array, "sequences W"], sequences: Int32[Array, " B"], positions: Int32[Array, "B T"], count: int
) -> tuple[Int32[Array, " B"], Int32[Array, " B"]]:
    """The slot that each row starts from, and the one that it ends in. Padding ends beyond the `count` that exist."""
    ends = jnp.maximum(positions[:, 0] - 1, 0), positions.max(axis=1)
    sources, targets = (table.at[sequences, each // PAGE_SIZE].get(mode="clip") for each in ends)
    return sources, jnp.where(positions[:, 0] >= 0, targets, count)


def _if_begun(matrices: Float32[Array, "*batch heads K V"], start: Int32[Array, "*batch"]) -> Array:
    """A slot may hold anything that its last sequence left."""
    return jnp.where(start[..., None, None, None] > 0, matrices, 0)


def _one_token(updates: Updates, matrices: Float32[Array, "B heads K V"]) -> tuple[Array, Outputs]:
    """Both reductions read the old matrices, so that XLA makes them one pass."""
    q, k, v, log_decay, strength = (each[:, 0] for each in updates)
    decayed = matrices * jnp.exp(log_decay)[..., None, None]
    recalled, known = ((each[..., None] * decayed).sum(-2) for each in (q, k))
    correction = strength[..., None] * (v - known)
    out = recalled + (q * k).sum(-1, keepdims=True) * correction
    return decayed + k[..., None] * correction[..., None, :], out[:, None]


def _along(
    updates: Updates, positions: Int32[Array, "B T"], matrices: Float32[Array, "B heads K V"]
) -> tuple[Array, Outputs]:
    batch, width = positions.shape
    size = min(width, STRIP)

    def cut(each: Array, fill: int = 0) -> Array:
        padded = pad_to(each, (round_up(width, size), *each.shape[2:]), fill)
        return padded.reshape(batch, -1, size, *each.shape[2:]).swapaxes(0, 1)

    each = jax.vmap(Strip.of)(jax.tree.map(cut, updates), cut(positions, -1))
    matrices, out = jax.lax.scan(lambda matrices, strip: strip.advance(matrices), matrices, each)
    return matrices, out.swapaxes(0, 1).reshape(batch, -1, *out.shape[3:])[:, :width]
