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
    # Radians per position for each pair (i, i + head_dim / 2), with any scaling applied. None means learned positions.
    rope_frequencies: tuple[float, ...] | None = dataclasses.field(default=None, repr=False)
    # Learned positions start at this row of their table.
    position_offset: int = 0
