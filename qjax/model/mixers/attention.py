"""Self-attention, with or without a cache."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from checkpoints_convert import spec
from pallas_kernels import (
    AttentionChoice,
    Heads,
    KVFormat,
    KVPages,
    Norm,
    Scoring,
    Sum,
    Target,
    attend,
    attend_texts,
    explain_attention,
)
from qjax.model.batch import Batch
from qjax.model.linear import Weight
from qjax.model.mixers.rotary import Rotary
from qjax.model.projections import ColumnParallel, RowParallel
from qjax.model.state import Borrowed, LayerState, Pages


class Attending(nnx.Module):
    """What the mixers that see keys and values share. Each device has some of the heads.

    Attributes:
        pool: Which of a batch's tables lists its pages.
        lends: With no cache, it gives its `Heads` as its state, for the later layers that see its keys and values.
    """

    def __init__(
        self,
        part: spec.Attention | spec.Latent,
        expand: ColumnParallel,
        contract: RowParallel,
        *,
        declared: Pages | Borrowed,
        pool: int,
        lends: bool,
        rotary: Rotary | None,
        kv_format: KVFormat,
        target: Target,
    ) -> None:
        self.part: Any = part
        self.expand = expand
        self.contract = contract
        self.declared = declared
        self.pool = pool
        self.lends = lends
        self.rotary = rotary
        self.scoring = Scoring.of(part.head_size, part.scale, part.window, part.soft_cap)
        self.kv_format = nnx.data(kv_format)
        self.target = target

    def choice(self, dtype: np.dtype) -> AttentionChoice:
        part = self.part
        return explain_attention(dtype, self.kv_format, part.head_size, part.soft_cap, self.target, sinks=part.sinks)

    def notes(self, dtype: np.dtype) -> tuple[str, ...]:
        return self.choice(dtype).notes

    def attend(
        self, heads: Heads, batch: Batch, state: LayerState, upcoming: Sequence[Weight]
    ) -> tuple[Float[Array, "B T heads D"], LayerState]:
        """A layer that borrows is given its lender's state, and keeps none."""
        if batch.texts is not None:
            mixed = attend_texts(heads, self.kv_format, batch.texts, self.scoring, self.target, lender=state)
            return mixed, heads if self.lends else None
        pages = KVPages(state.reshape(-1, *state.shape[2:]), self.kv_format)
        mixed, pages = attend(heads, pages, batch.places(self.pool), self.scoring, self.target, upcoming)
        return mixed, pages.rows.reshape(state.shape) if isinstance(self.declared, Pages) else ()


class Attention(Attending):
    """`norms` are those of each query, and of each key if it has any."""

    def __init__(
        self, *parts: Any, norms: tuple[Norm, ...], sinks: Float[Array, " heads"] | None, eps: float, **shared: Any
    ) -> None:
        if not all(norm.is_rms for norm in norms):
            raise ValueError("queries and keys can only have an RMS norm, with no bias")
        super().__init__(*parts, **shared)
        self.norms = nnx.data(norms)
        self.sinks = nnx.data(sinks)
        self.eps = eps

    def mix(
        self, qkv: Sum, batch: Batch, state: LayerState | None, upcoming: Sequence[Weight] = ()
    ) -> tuple[Sum, LayerState | None]:
        """All that lies between the two projections."""
        part, terms, gates = self.part, qkv.without_residual().terms, None
        kv_heads = self.declared.heads if isinstance(self.declared, Pages) else 0
        terms = terms.reshape(*terms.shape[:3], -1, part.head_size)
        if part.keys_are_values:
            terms = jnp.concatenate([terms, terms[:, :, :, terms.shape[3] - kv_heads :]], 3)
        if part.gated:
            pairs, rest = jnp.split(terms, [terms.shape[3] - 2 * kv_heads], axis=3)
            terms, gates = jnp.concatenate([pairs[:, :, :, ::2], rest], 3), Sum(pairs[:, :, :, 1::2], qkv.dtype).total()
        queries = terms.shape[3] - 2 * kv_heads
        if part.sharpening or (part.value_norm and kv_heads):
            terms = self._rescaled(Sum(terms, qkv.dtype).total(), queries, kv_heads, batch)[None]
        rotation = None if self.rotary is None else self.rotary(batch.positions)
        norms = (self.norms[0], self.norms[-1]) if self.norms else None
        mixed, state = self.attend(
            Heads(terms, queries, kv_heads, qkv.dtype, rotation, norms, self.sinks), batch, state, upcoming
        )
        if gates is not None:
            mixed = (mixed * jax.nn.sigmoid(gates)).astype(mixed.dtype)
        return Sum.of(mixed.reshape(*qkv.tokens, -1)), state

    def _rescaled(
        self, heads: Float[Array, "B T all D"], queries: int, kv_heads: int, batch: Batch
    ) -> Float[Array, "B T all D"]:
        index = jnp.arange(heads.shape[2])[:, None]
        if by := self.part.sharpening:
            periods = jnp.maximum(batch.positions, 0)[..., None, None] // by.period
            heads *= jnp.where(index < queries, 1 + by.strength * jnp.log1p(periods), 1)
        if self.part.value_norm:
            heads = jnp.where(index < queries + kv_heads, heads, Norm(jnp.ones(()), eps=self.eps)(heads))
        return heads
