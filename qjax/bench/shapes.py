"""The sizes of published models, for timing them without their weights."""

from checkpoints_convert import ModelConfig, Settings, read_architecture


def _shape(
    layers: int,
    width: int,
    mlp: int,
    heads: int,
    kv_heads: int,
    vocabulary: int,
    positions: int,
    rope_theta: float,
    tied: bool = False,
    model_type: str = "llama",
) -> ModelConfig:
    head_dim = width // heads
    return ModelConfig(
        model_type=model_type,
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=positions,
        tie_word_embeddings=tied,
        dtype="bfloat16",
        rope_frequencies=tuple(rope_theta ** (-i / head_dim) for i in range(0, head_dim, 2)),
    )


def _published(**keys: object) -> ModelConfig:
    """From the keys of its `config.json` that differ from the family's defaults."""
    return read_architecture(Settings({"dtype": "bfloat16", **keys}, "config.json")).config


SHAPES = {
    "llama-3-8b": _shape(32, 4096, 14336, 32, 8, 128256, 131072, 5e5),
    "llama-3-70b": _shape(80, 8192, 28672, 64, 8, 128256, 131072, 5e5),
    "llama-3.2-1b": _shape(16, 2048, 8192, 32, 8, 128256, 131072, 5e5, tied=True),
    "qwen2.5-7b": _shape(28, 3584, 18944, 28, 4, 152064, 32768, 1e6, model_type="qwen2"),
    "qwen3-30b-a3b": _published(
        model_type="qwen3_moe",
        num_hidden_layers=48,
        hidden_size=2048,
        intermediate_size=6144,
        num_attention_heads=32,
        head_dim=128,
        vocab_size=151936,
        max_position_embeddings=40960,
        rope_theta=1e6,
        norm_topk_prob=True,
    ),
    "gemma-3-12b": _published(
        model_type="gemma3_text",
        num_hidden_layers=48,
        hidden_size=3840,
        intermediate_size=15360,
        num_attention_heads=16,
        num_key_value_heads=8,
        sliding_window=1024,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "smollm2-135m": _shape(30, 576, 1536, 9, 3, 49152, 8192, 1e5, tied=True),
    "tiny": _shape(2, 256, 512, 4, 2, 512, 4096, 1e4),
}
