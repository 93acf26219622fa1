"""Self-attention, with or without a cache."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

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
from qjax.model.mixers.rotary import Rotary
from qjax.model.projections import ColumnParallel, RowParallel
from qjax.model.state import LayerState, Pages


class Attention(nnx.Module):
    """Each device has some of the heads.

    Attributes:
        pool: Which of a batch's tables lists its pages.
        norms: Of each query and each key.
        gated: Each head's query is followed by the gates of its output.
    """

    def __init__(
        self,
        expand: ColumnParallel,
        contract: RowParallel,
        *,
        norms: tuple[Norm, Norm] | None,
        gated: bool,
        declared: Pages,
        rotary: Rotary | None,
        scoring: Scoring,
        kv_format: KVFormat,
        pool: int,
        target: Target,
    ) -> None:
        if norms is not None and not all(norm.is_rms for norm in norms):
            raise ValueError("queries and keys can only have an RMS norm, with no bias")
        self.expand = expand
        self.contract = contract
        self.norms = nnx.data(norms)
        self.gated = gated
        self.declared = declared
        self.head_size = declared.row_width // 2
        self.rotary = rotary
        self.scoring = scoring
        self.kv_format = nnx.data(kv_format)
        self.pool = pool
        self.target = target

    def choice(self, dtype: np.dtype) -> AttentionChoice:
        return explain_attention(dtype, self.kv_format.dtype, self.head_size, self.scoring.soft_cap, self.target)

    def notes(self, dtype: np.dtype) -> tuple[str, ...]:
        return self.choice(dtype).notes

    def mix(self, qkv: Sum, batch: Batch, state: LayerState | None) -> tuple[Sum, LayerState | None]:
        """All that lies between the two projections."""
        terms, kv_heads, gates = qkv.without_residual().terms, self.declared.heads, None
        terms = terms.reshape(*terms.shape[:3], -1, self.head_size)
        if self.gated:
            pairs, rest = jnp.split(terms, [terms.shape[3] - 2 * kv_heads], axis=3)
            terms, gates = jnp.concatenate([pairs[:, :, :, ::2], rest], 3), Sum(pairs[:, :, :, 1::2], qkv.dtype).total()
        rotation = None if self.rotary is None else self.rotary(batch.positions)
        heads = Heads(terms, terms.shape[3] - 2 * kv_heads, kv_heads, qkv.dtype, rotation, self.norms)
        if state is None:
            assert batch.texts is not None
            mixed = attend_texts(heads, self.kv_format, batch.texts, self.scoring, self.target)
        else:
            pages = KVPages(state.reshape(-1, *state.shape[2:]), self.kv_format)
            mixed, pages = attend(heads, pages, batch.places(self.pool), self.scoring, self.target)
            state = pages.rows.reshape(state.shape)
        if gates is not None:
            mixed = (mixed * jax.nn.sigmoid(gates)).astype(mixed.dtype)
        return Sum.of(mixed.reshape(*qkv.tokens, -1)), state
