"""The sizes of published models, for timing them without their weights."""

from typing import Any

from checkpoints_convert import ModelConfig, read_config

_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "max_position_embeddings",
    "rope_theta",
)


def _keys(model_type: str, *sizes: float, **others: Any) -> dict[str, Any]:
    return {"model_type": model_type, "dtype": "bfloat16", **dict(zip(_SIZES, sizes, strict=True)), **others}


_GEMMA_4 = {"sliding_window": 1024, "attention_k_eq_v": True, "final_logit_softcapping": 30.0} | {
    "hidden_size_per_layer_input": 0
}
_CONFIGS = {
    "llama-3-8b": _keys("llama", 32, 4096, 14336, 32, 8, 128256, 131072, 5e5),
    "llama-3-70b": _keys("llama", 80, 8192, 28672, 64, 8, 128256, 131072, 5e5),
    "llama-3.2-1b": _keys("llama", 16, 2048, 8192, 32, 8, 128256, 131072, 5e5, tie_word_embeddings=True),
    "qwen2.5-7b": _keys("qwen2", 28, 3584, 18944, 28, 4, 152064, 32768, 1e6),
    "qwen3-30b-a3b": _keys("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, 40960, 1e6, head_dim=128, norm_topk_prob=True),
    "qwen3.8-27b": _keys("qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, 262144, 1e7, linear_num_value_heads=48),
    "qwen3.6-35b-a3b": _keys("qwen3_5_moe_text", 40, 2048, 512, 16, 2, 248320, 262144, 1e7),
    "gemma-3-12b": _keys("gemma3_text", 48, 3840, 15360, 16, 8, 262208, 131072, 1e6)
    | {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma-4-31b": _keys("gemma4_text", 60, 5376, 21504, 32, 16, 262144, 262144, 1e6, **_GEMMA_4)
    | {"num_global_key_value_heads": 4},
    "gemma-4-26b-a4b": _keys("gemma4_text", 30, 2816, 2112, 16, 8, 262144, 262144, 1e6, **_GEMMA_4)
    | {"num_global_key_value_heads": 2, "enable_moe_block": True}
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    "gpt-oss-20b": _keys("gpt_oss", 24, 2880, 2880, 64, 8, 201088, 131072, 1.5e5, num_local_experts=32),
    "glm-4.7-flash": _keys("glm4_moe_lite", 47, 2048, 10240, 20, 20, 154880, 202752, 1e6),
    "smollm2-135m": _keys("llama", 30, 576, 1536, 9, 3, 49152, 8192, 1e5, tie_word_embeddings=True),
    "tiny": _keys("llama", 2, 256, 512, 4, 2, 512, 4096, 1e4),
}


def shape_of(name: str, **changes: Any) -> ModelConfig:
    """`changes` are keys of its `config.json`."""
    return read_config(_CONFIGS[name] | changes)


SHAPES = {name: shape_of(name) for name in _CONFIGS}
