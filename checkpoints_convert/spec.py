"""What a decoder computes, whichever file described it."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """Sizes keep the names of Llama's `config.json`. The rest says how a family differs from Llama."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    tie_word_embeddings: bool = False
    # The checkpoint's own float type, or None if it has none (GGUF).
    dtype: str | None = None
    # Where it was loaded from. Models that differ only in this share their compiled programs.
    name_or_path: str | None = dataclasses.field(default=None, compare=False, repr=False)
    revision: str | None = dataclasses.field(default=None, compare=False, repr=False)

    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    # False puts each norm after its residual sum, not before its block.
    pre_norm: bool = True
    final_norm: bool = True
    # The embeddings' width, if they are projected to the model's and back.
    word_embed_proj_dim: int | None = None
    qk_norm: bool = False
    hidden_act: Literal["silu", "relu", "gelu", "gelu_tanh"] = "silu"
    gated_mlp: bool = True
    # Radians per position for each of n pairs (i, i + n), with any scaling applied. A head's elements from 2n on are
    # not rotated. None means learned positions.
    rope_frequencies: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    # Learned positions start at this row of their table.
    position_offset: int = 0

    # Multiplies the cosines and sines.
    rope_magnitude: float = 1.0
    # longrope's two sets, of which `rope_frequencies` is one. The short one serves up to `short_rope_context` tokens.
    short_rope_frequencies: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    long_rope_frequencies: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    short_rope_context: int | None = None
    # The longest context that scaled RoPE reaches on request, if that is beyond `max_position_embeddings`.
    extended_context: int | None = None
    # What the windowed layers rotate by, with a magnitude of 1, if they differ from the rest.
    window_rope_frequencies: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)

    # In `windowed_layers`, a token sees only this many: itself and those just before it.
    sliding_window: int | None = None
    windowed_layers: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    # Multiplies the scores. None means head_dim ** -0.5.
    attention_scale: float | None = None
    # A cap c turns x into c * tanh(x / c).
    attention_soft_cap: float | None = None
    logit_soft_cap: float | None = None
    embedding_scale: float = 1.0
    # Norms multiply by 1 + weight.
    norm_adds_one: bool = False
    # The output of attention and of the MLP has a norm too, before the residual sum.
    output_norms: bool = False

    # With experts, a router picks `num_experts_per_tok` gated MLPs for each token, except in `dense_layers`.
    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    # The chosen experts' weights are scaled to sum to 1.
    norm_topk_prob: bool = False
    # The width of an MLP that every token takes as well, weighed by a sigmoid.
    shared_expert_intermediate_size: int = 0
    dense_layers: tuple[int, ...] = ()

    @property
    def longest_context(self) -> int:
        return self.extended_context or self.max_position_embeddings

    def has_experts(self, layer: int) -> bool:
        return self.num_experts > 0 and layer not in self.dense_layers

    def window_of(self, layer: int) -> int | None:
        return self.sliding_window if layer in self.windowed_layers else None

    def for_context(self, length: int | None) -> "ModelConfig":
        """As set up for sequences of `length` tokens, by default for its own context. No later choice is lost.

        longrope's set is chosen here, once, so that no result depends on a request's length or on how it is cut up.
        """
        length, longest = length or self.max_position_embeddings, self.longest_context
        if self.short_rope_context is not None and length <= self.short_rope_context:
            context, frequencies = min(self.short_rope_context, longest), self.short_rope_frequencies
        else:
            context = self.max_position_embeddings if length <= self.max_position_embeddings else longest
            frequencies = self.long_rope_frequencies or self.rope_frequencies
        return dataclasses.replace(
            self,
            max_position_embeddings=context,
            extended_context=longest if longest > context else None,
            rope_frequencies=frequencies,
        )
