"""A gated delta net, whose state does not grow with the sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from pallas_kernels import DeltaState, DeltaTokens, Sum, Target, delta_rule, delta_rule_texts, explain_delta
from qjax.model.batch import Batch
from qjax.model.linear import Weight
from qjax.model.projections import ColumnParallel, RowParallel, side_by_side
from qjax.model.state import LayerState, Slots, Unsettled


class Expanded(NamedTuple):
    """Queries, keys, values and the gates of the output; and each head's strength and step, before their squashing."""

    wide: Sum
    narrow: Sum


class Delta(nnx.Module):
    """Each device has some of the key heads, which `key_heads` counts, and their value heads.

    Attributes:
        narrow: Apart from `wide`, since its weights are often floats, which would keep a batch of both from a kernel.
        gain: Of the RMS norm of each head's output.
        pool: Which of a batch's tables lists its slots.
    """

    def __init__(
        self,
        wide: ColumnParallel,
        narrow: ColumnParallel,
        *,
        taps: Float[Array, "channels taps"],
        log_rate: Float[Array, " heads"],
        step_bias: Float[Array, " heads"],
        gain: Float[Array, " V"],
        contract: RowParallel,
        eps: float,
        key_heads: int,
        declared: Slots,
        pool: int,
        target: Target,
    ) -> None:
        self.wide = wide
        self.narrow = narrow
        self.taps = nnx.data(taps)
        self.log_rate = nnx.data(log_rate)
        self.step_bias = nnx.data(step_bias)
        self.gain = nnx.data(gain)
        self.contract = contract
        self.eps = eps
        self.key_heads = key_heads
        self.declared = declared
        self.pool = pool
        self.target = target

    def notes(self, dtype: np.dtype) -> tuple[str, ...]:
        _, value_size, key_size = self.declared.shapes[1]
        reason = explain_delta(dtype, key_size, value_size, self.target)
        return (f"Delta layers mix their tokens on XLA: {reason}.",) if reason else ()

    def expand(self, x: Sum) -> tuple[Expanded, Sum]:
        both, stream = side_by_side(x, [(self.wide, None), (self.narrow, jnp.float32)])
        return Expanded(*both), stream

    def mix(
        self, expanded: Expanded, batch: Batch, state: LayerState | None, upcoming: Sequence[Weight] = ()
    ) -> tuple[Sum, LayerState | None]:
        """All that lies between the projections."""
        (wide, narrow), key_size = (each.without_residual() for each in expanded), self.declared.shapes[1][2]
        weights = self.taps, self.log_rate, self.step_bias, self.gain, self.eps
        tokens = DeltaTokens(wide.terms, narrow.terms, *weights, self.key_heads, key_size, wide.dtype)
        if state is None:
            assert batch.texts is not None
            mixed = delta_rule_texts(tokens, batch.texts).astype(wide.dtype)
        elif isinstance(state, Unsettled):
            mixed, slots = self._advance(tokens, state.slots, batch, upcoming, keeps=False)
            state = Unsettled(slots, tokens)
        else:
            mixed, state = self._advance(tokens, state, batch, upcoming, keeps=True)
        return Sum.of(mixed.reshape(*wide.tokens, -1)), state

    def settle(self, state: Unsettled, kept: Batch) -> LayerState:
        """Adds those of its tokens that are not padding in `kept`."""
        return self._advance(state.tokens, state.slots, kept, (), keeps=True)[1]

    def _advance(
        self, tokens: DeltaTokens, state: LayerState, batch: Batch, upcoming: Sequence[Weight], *, keeps: bool
    ) -> tuple[Array, LayerState]:
        slots = DeltaState(*(each.reshape(-1, *each.shape[2:]) for each in state))
        places = batch.places(self.pool)
        mixed, slots = delta_rule(
            tokens, slots, places, self.target, keeps=keeps, out_dtype=tokens.dtype, upcoming=upcoming
        )
        return mixed, tuple(new.reshape(old.shape) for new, old in zip(slots, state, strict=True))
