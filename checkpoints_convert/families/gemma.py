"""Gemma and Gemma 2, and what Gemma 3 shares with them."""

import dataclasses
from typing import Any

from checkpoints_convert.families.common import gguf, hf
from checkpoints_convert.families.common.family import Architecture, Family, changed
from checkpoints_convert.families.common.rope import Scaled
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.tensor_pool import TensorPool
from checkpoints_convert.spec import Activation, ModelConfig

_DEFAULTS = {"max_position_embeddings": 8192, "head_dim": 256, "tie_word_embeddings": True}
LATER_DEFAULTS = {**_DEFAULTS, "num_key_value_heads": 4, "query_pre_attn_scalar": 256, "sliding_window": 4096}


def _common(settings: Settings, activation: Activation, rope: Scaled | None = None) -> ModelConfig:
    config = changed(hf.llama(settings, rope, activation), mixer=hf.biases(settings), norms={"adds_one": True})
    return dataclasses.replace(config, embedding_scale=config.hidden_size**0.5)


def _gemma(settings: Settings) -> ModelConfig:
    # The first releases wrote "gelu" for the tanh form, which is the only one that Gemma has.
    for key in ("hidden_act", "hidden_activation"):
        settings.choice(key, ("gelu", "gelu_pytorch_tanh"), "gelu")
    return hf.without_window(settings, _common(settings, "gelu_tanh"))


def _gemma2(settings: Settings) -> ModelConfig:
    return later_gemma(settings, 2, None, soft_cap=settings.positive("attn_logit_softcapping", None))


def later_gemma(settings: Settings, period: int, rope: Scaled | None, **attention: Any) -> ModelConfig:
    """Every `period`-th layer has no window."""
    config = _common(settings, hf.activation(settings, "hidden_activation", "gelu_pytorch_tanh"), rope)
    config = hf.with_window(settings, config, lambda layer: (layer + 1) % period != 0)
    cap = settings.positive("final_logit_softcapping", None)
    return _with_output_norms(config, cap, scale=settings.positive("query_pre_attn_scalar") ** -0.5, **attention)


def _with_output_norms(config: ModelConfig, logit_soft_cap: float | None, **attention: Any) -> ModelConfig:
    """The name that Llama gives the MLP's norm then belongs to the norm of attention's output."""
    config = changed(config, mixer=attention, norms={"outputs": True}).named({"mlp_norm": "pre_feedforward_layernorm"})
    return dataclasses.replace(config, logit_soft_cap=logit_soft_cap)


def _gemma_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    """Its norms are stored with the 1 already added."""
    config = changed(gguf.llama(settings, pool), mlp={"activation": "gelu_tanh"})
    return dataclasses.replace(config, embedding_scale=config.hidden_size**0.5)


def _gemma2_gguf(settings: Settings, pool: TensorPool) -> ModelConfig:
    settings = settings.over({gguf.WINDOW: 4096, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0})
    return later_gguf(settings, pool, period=2, layers_of_27b=46, soft_cap=settings.positive("attn_logit_softcapping"))


def later_gguf(
    settings: Settings, pool: TensorPool, *, period: int, layers_of_27b: int, **attention: Any
) -> ModelConfig:
    """No key says that the 27B models scale their scores differently. llama.cpp knows them by their depth."""
    config, slides = _gemma_gguf(settings, pool), settings.get(gguf.PATTERN)
    if not isinstance(slides, list):
        slides = [(layer + 1) % settings.count(gguf.PATTERN, period) != 0 for layer in range(len(config.layers))]
    elif len(slides) != len(config.layers):
        raise settings.invalid(gguf.PATTERN, "a period, or a list with an entry for each layer")
    width_per_head = max(config.hidden_size // config.num_attention_heads, 1)
    scale = (width_per_head if len(config.layers) == layers_of_27b else config.head_dim) ** -0.5
    config = gguf.with_window(settings, config, lambda layer: slides[layer])
    return _with_output_norms(config, settings.unless_zero("final_logit_softcapping"), scale=scale, **attention)


FAMILIES = (
    Family("gemma", "GemmaForCausalLM", _gemma, {**_DEFAULTS, "num_key_value_heads": 16}),
    Family(
        "gemma2",
        "Gemma2ForCausalLM",
        _gemma2,
        {**LATER_DEFAULTS, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    ),
)
ARCHITECTURES = (
    Architecture("gemma", _gemma_gguf),
    Architecture("gemma2", _gemma2_gguf, (gguf.PATTERN, "attn_logit_softcapping", "final_logit_softcapping")),
)
