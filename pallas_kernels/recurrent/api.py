"""The gated delta rule, and the choice of what runs it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int32

from pallas_kernels.arrays.basics import ceil_div, mapped_as
from pallas_kernels.attention.pages import PAGE_SIZE
from pallas_kernels.attention.places import STRIP, Places, Texts
from pallas_kernels.recurrent import reference
from pallas_kernels.recurrent.tokens import (
    CARRIED,
    NO_SLOT,
    Convolved,
    DeltaState,
    DeltaTokens,
    Matrices,
    Outputs,
    Route,
)
from pallas_kernels.target import Target, dtype_obstacle

KERNEL_KEY_SIZES = (64, 128)
KERNEL_VALUE_MULTIPLE = 64
# Up to so many tokens of a row are taken one after another, as a round of drafts has them.
MOST_IN_TURN = 16
# There the value heads of a key head are one cluster, and each one's matrix is in one block's registers.
MOST_SHARING, WIDEST_IN_TURN = 8, 256

Table = Int32[Array, "sequences W"]


def explain_delta(dtype: DTypeLike, key_size: int, value_size: int, target: Target) -> str | None:
    """Why `delta_rule` is not on its kernels, if it is not."""
    fits = key_size in KERNEL_KEY_SIZES and value_size % KERNEL_VALUE_MULTIPLE == 0
    sizes = f"keys of {KERNEL_KEY_SIZES} and values of a multiple of {KERNEL_VALUE_MULTIPLE}"
    misfit = f"the delta rule's kernels take {sizes}, not {key_size} and {value_size}"
    if not target.is_hopper and not target.why_no_kernel():
        return "the delta rule has kernels only for Hopper"
    return target.why_no_kernel(dtype_obstacle(dtype), None if fits else misfit)


def delta_rule(
    tokens: DeltaTokens,
    state: DeltaState,
    places: Places,
    target: Target,
    *,
    keeps: bool = True,
    out_dtype: DTypeLike = jnp.float32,
    upcoming: Sequence[Any] = (),
) -> tuple[Float[Array, "B T heads V"], DeltaState]:
    """Continues sequences, and gives their gated outputs. Padding changes no slot, and position 0 reads none.

    A table lists slots in place of pages: entry n is where the state lies after a token of page n. Entries are mostly
    equal. Where the next one differs, a slot is left with the state at its page's end, for any sequence to go on from.
    A row of several tokens, outside a mixed step, writes only the slot of its last, and that only if it `keeps`
    them. So tokens can be tried, and then those that stay given again. A kernel may prefetch `upcoming` weights.
    """
    if places.strips is None:
        return _rows(tokens, state, places.positions, places.table, target, out_dtype, keeps, upcoming)
    assert keeps
    table, is_chunk = places.table, places.strips.repeat(STRIP) >= 0
    out, state = _chunks(tokens, state, jnp.where(is_chunk, places.positions, -1), table, places.strips, target)
    out = tokens.gated(out).astype(out_dtype)
    if not (most := places.most_singles):
        return out, state
    singles, positions = tokens.rearranged(lambda each: each[0, :most, None]), places.positions[0, :most, None]
    positions = jnp.where(is_chunk[:most, None], -1, positions)
    from_singles, state = _rows(singles, state, positions, table[:most], target, out_dtype)
    out = jax.lax.optimization_barrier(out)  # or XLA fails as it tries to fuse the update with the kernel
    return out.at[0, :most].set(jnp.where(is_chunk[:most, None, None], out[0, :most], from_singles[:, 0])), state


def delta_rule_texts(tokens: DeltaTokens, texts: Texts) -> Outputs:
    """With no state before or after. It is differentiable."""
    return tokens.gated(reference.texts(tokens, texts))


def _rows(
    tokens: DeltaTokens,
    state: DeltaState,
    positions: Int32[Array, "B T"],
    table: Table,
    target: Target,
    out_dtype: DTypeLike,
    keeps: bool = True,
    upcoming: Sequence[Any] = (),
) -> tuple[Float[Array, "B T heads V"], DeltaState]:
    """Row b continues sequence b."""
    sources, targets = _slots(table, jnp.arange(len(positions)), positions, len(state.tails))
    targets = targets if keeps else jnp.full_like(targets, NO_SLOT)
    strips = jnp.arange(ceil_div(positions.shape[1], STRIP))
    route = Route(
        jnp.where(strips == 0, sources[:, None], CARRIED),
        jnp.where(strips == len(strips) - 1, targets[:, None], NO_SLOT),
    )
    is_few, has_kernels = positions.shape[1] <= MOST_IN_TURN, _has_kernels(tokens, state, target)

    def one_by_one(
        tokens: DeltaTokens, positions: Array, state: DeltaState, route: Route, _: Any = ()
    ) -> tuple[Array, DeltaState]:
        convolved, tails = tokens.convolved(state.tails[route.sources[:, 0]], positions)
        # Unless the old tails have all been read first, XLA copies every slot to write the new ones.
        convolved, tails, held = jax.lax.optimization_barrier((convolved, tails, state.tails))
        out, matrices = _advance(convolved, state.matrices, route, in_a_kernel=has_kernels and not is_few)
        held = reference.stored(held, route.targets[:, -1], tails) if keeps else held
        return tokens.gated(out).astype(out_dtype), DeltaState(held, matrices)

    _, heads, value_size, _ = state.matrices.shape
    if not (is_few and has_kernels and heads <= MOST_SHARING * tokens.key_heads and value_size <= WIDEST_IN_TURN):
        return one_by_one(tokens, positions, state, route)
    from pallas_kernels.recurrent.sm90 import in_turn

    at_once = functools.partial(in_turn.advance, out_dtype=jnp.dtype(out_dtype))
    return mapped_as(at_once, one_by_one)(tokens, positions, state, route, upcoming)


def _chunks(
    tokens: DeltaTokens,
    state: DeltaState,
    positions: Int32[Array, "1 T"],
    table: Table,
    sequences: Int32[Array, " T/64"],
    target: Target,
) -> tuple[Outputs, DeltaState]:
    """Those of a mixed step, which start where pages do. Any other token must be padding."""
    tokens = tokens.rearranged(lambda each: each.reshape(-1, STRIP, each.shape[-1]))
    positions = positions.reshape(-1, STRIP)
    sources, targets = _slots(table, sequences, positions, len(state.tails))
    follows = (jnp.diff(sequences, prepend=-1) == 0) & (positions[:, 0] >= 0)
    before = jnp.roll(tokens.qkv[:, -state.tails.shape[1] :], 1, axis=0)
    convolved, tails = tokens.convolved(jnp.where(follows[:, None, None], before, state.tails[sources]), positions)
    targets = jnp.where(jnp.diff(targets, append=NO_SLOT) == 0, NO_SLOT, targets)
    route = Route(jnp.where(follows, CARRIED, sources)[None], targets[None])
    convolved = jax.tree.map(lambda each: each.reshape(1, -1, each.shape[2]), convolved)
    out, matrices = _advance(convolved, state.matrices, route, in_a_kernel=_has_kernels(tokens, state, target))
    return out, DeltaState(reference.stored(state.tails, targets, tails), matrices)


def _slots(
    table: Table, sequences: Int32[Array, " B"], positions: Int32[Array, "B T"], count: int
) -> tuple[Int32[Array, " B"], Int32[Array, " B"]]:
    """The slot that each row starts from, and the one that it ends in, of `count`."""

    def after(position: Int32[Array, " B"]) -> Int32[Array, " B"]:
        slot = table.at[sequences, position // PAGE_SIZE].get(mode="clip")
        return jnp.where((position >= 0) & (slot < count), slot, NO_SLOT)

    return after(positions[:, 0] - 1), after(positions.max(axis=1))


def _has_kernels(tokens: DeltaTokens, state: DeltaState, target: Target) -> bool:
    return not explain_delta(tokens.dtype, tokens.key_size, state.matrices.shape[2], target)


def _advance(tokens: Convolved, matrices: Matrices, route: Route, *, in_a_kernel: bool) -> tuple[Outputs, Matrices]:
    def plain(tokens: Convolved, matrices: Matrices, route: Route) -> tuple[Outputs, Matrices]:
        return (reference.single if tokens.qkv.shape[1] == 1 else reference.strips)(tokens.updates(), matrices, route)

    if not in_a_kernel:
        return plain(tokens, matrices, route)
    from pallas_kernels.recurrent.sm90 import chunk

    return mapped_as(chunk.advance, plain)(tokens, matrices, route)  # a kernel that writes in place cannot be mapped
