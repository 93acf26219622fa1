"""The gated delta rule, and the choice of what runs it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.attention.places import STRIP, Places, Texts
from pallas_kernels.recurrent import reference
from pallas_kernels.recurrent.reference import Outputs
from pallas_kernels.recurrent.tokens import DeltaState, DeltaTokens
from pallas_kernels.target import Target

Form = Callable[[DeltaTokens, DeltaState, Places], tuple[Outputs, DeltaState]]


class Implementation(NamedTuple):
    """Its forms take `single` tokens, one in each row, and the `chunks` of a mixed step.

    Attributes:
        obstacle: Why it cannot take activations of a type, with keys and values of these sizes, if it cannot.
    """

    backend: str
    single: Form
    chunks: Form
    obstacle: Callable[[DTypeLike, int, int], str | None] = lambda dtype, key_size, value_size: None


# Tried in order.
KERNELS: tuple[Implementation, ...] = ()
XLA = Implementation("xla", reference.rows, reference.strips)


def explain_delta(dtype: DTypeLike, key_size: int, value_size: int, target: Target) -> str | None:
    """Why `delta_rule` is not on a kernel, if it is not."""
    return _choose(dtype, key_size, value_size, target)[1]


def delta_rule(tokens: DeltaTokens, state: DeltaState, places: Places, target: Target) -> tuple[Outputs, DeltaState]:
    """Continues sequences. Padding gives zeros and changes no slot, and a sequence reads none at position 0.

    A table lists slots in place of pages: entry n is where the state lies after a token of page n. Entries are mostly
    equal. Where the next one differs, a slot is left with the state at its page's end, for any sequence to go on from.
    A row of several tokens, outside a mixed step, writes only the slot of its last.
    """
    chosen, _ = _choose(tokens.qkv.dtype, *state.matrices.shape[2:], target)
    if places.strips is None:
        return (chosen.single if places.positions.shape[1] == 1 else reference.rows)(tokens, state, places)
    is_chunk = places.strips.repeat(STRIP) >= 0
    chunks = dataclasses.replace(places, positions=jnp.where(is_chunk, places.positions, -1))
    out, state = chosen.chunks(tokens, state, chunks)
    if not (most := places.most_singles):
        return out, state
    singles = Places(jnp.where(is_chunk, -1, places.positions[0])[:most, None], places.table[:most])
    from_singles, state = chosen.single(tokens.rearranged(lambda each: each[0, :most, None]), state, singles)
    return out.at[0, :most].add(from_singles[:, 0]), state


def delta_rule_texts(tokens: DeltaTokens, texts: Texts) -> Outputs:
    """With no state before or after. It is differentiable."""
    return reference.texts(tokens, texts)


def _choose(dtype: DTypeLike, key_size: int, value_size: int, target: Target) -> tuple[Implementation, str | None]:
    reason = "the delta rule has no kernel"
    for kernel in KERNELS:
        if (obstacle := kernel.obstacle(dtype, key_size, value_size)) is None and target.why_no_kernel() is None:
            return kernel, None
        reason = obstacle or reason
    return XLA, target.why_no_kernel(reason)
