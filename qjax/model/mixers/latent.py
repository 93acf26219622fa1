"""Latent attention. Each query is brought into the latent's space, so no head's keys or values are ever made."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from pallas_kernels import Heads, Norm, Sum
from qjax.model.batch import Batch
from qjax.model.head_parallel import HeadParallel
from qjax.model.linear import Weight
from qjax.model.mixers.attention import Attending
from qjax.model.projections import ColumnParallel
from qjax.model.state import LayerState


class Latent(Attending):
    """`expand` gives the queries or their latent, then the latent of the keys and values, then the rotated key.

    Attributes:
        kv_up: What would give each head's still key and its value, in one matrix or in two.
    """

    def __init__(
        self,
        *parts: Any,
        q_norm: Norm | None,
        q_up: ColumnParallel | None,
        kv_norm: Norm,
        kv_up: Sequence[HeadParallel],
        **shared: Any,
    ) -> None:
        super().__init__(*parts, **shared)
        self.q_norm = nnx.data(q_norm)
        self.q_up = nnx.data(q_up)
        self.kv_norm = nnx.data(kv_norm)
        self.kv_up = nnx.List(kv_up)

    def notes(self, dtype: np.dtype) -> tuple[str, ...]:
        own = "XLA multiplies the latent's up-projection head by head. If it is packed, each step widens it first."
        return *super().notes(dtype), own

    def mix(
        self, down: Sum, batch: Batch, state: LayerState | None, upcoming: Sequence[Weight] = ()
    ) -> tuple[Sum, LayerState | None]:
        """All that lies between the first projections and the last."""
        part, dtype, rotated = self.part, down.dtype, self.part.head_size - self.part.latent
        q, latent, key = jnp.split(down.total(), [down.width - part.head_size, down.width - rotated], axis=-1)
        if self.q_up is not None:
            q = self.q_up(Sum.of(q, dtype).normed(self.q_norm))[0].total()
        still, turning = jnp.split(q.reshape(*down.tokens, -1, part.still_size + rotated), [part.still_size], axis=-1)
        turning = jnp.concatenate([turning, key[:, :, None]], axis=2)
        if part.interleaved:
            turning = jnp.concatenate([turning[..., ::2], turning[..., 1::2]], axis=-1)
        still, weight = self.kv_up[0].widened(still.astype(dtype))
        rows = slice(None if part.split else part.still_size)
        queries = self.kv_up[0].by_heads(still, weight, rows, transposed=not part.split)
        latents = jnp.concatenate([queries, self.kv_norm(latent)[:, :, None]], axis=2)
        assert self.rotary is not None
        heads = jnp.concatenate([turning, latents], axis=-1)[None]
        mixed, state = self.attend(
            Heads(heads, still.shape[2], 1, dtype, self.rotary(batch.positions)), batch, state, upcoming
        )
        mixed, weight = self.kv_up[1].widened(mixed) if part.split else (mixed, weight)
        values = self.kv_up[-1].by_heads(mixed, weight, slice(-part.value_size, None))
        return Sum.of(values.reshape(*down.tokens, -1).astype(dtype)), state
