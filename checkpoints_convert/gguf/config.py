"""GGUF metadata, read into a `ModelConfig` or refused."""

from checkpoints_convert import rope
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.model_config import ModelConfig
from checkpoints_convert.modules import check_heads
from checkpoints_convert.scales import read_divisor
from checkpoints_convert.settings import Settings
from checkpoints_convert.tensor_pool import TensorPool

ARCHITECTURES = ("llama", "qwen2", "qwen3")

# Keys under an architecture's name nearly all change its arithmetic, so any other that is set is refused.
UNDERSTOOD_KEYS = {
    "attention.causal",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.key_length",
    "attention.layer_norm_rms_epsilon",
    "attention.sliding_window",
    "attention.value_length",
    "block_count",
    "context_length",
    "embedding_length",
    "feed_forward_length",
    "rope.dimension_count",
    "rope.freq_base",
    "rope.scale_linear",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
    "tensor_data_layout",
    "vocab_size",
}


def read_config(metadata: Settings, pool: TensorPool) -> ModelConfig:
    metadata.choice("general.type", ("model",), "model")
    architecture = metadata.choice("general.architecture", ARCHITECTURES)
    settings = _keys_under(metadata, f"{architecture}.")
    width, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    kv_heads = settings.count("attention.head_count_kv", heads)
    head_dim = settings.count("attention.key_length", width // heads)
    context = settings.count("context_length")
    check_heads(heads, kv_heads, head_dim, settings.file)
    frequencies = _rope_frequencies(settings, pool, head_dim)
    _refuse_variations(settings, head_dim, context)
    embedding = pool.peek("token_embd.weight")
    if not embedding.shape[0]:
        raise CheckpointError(f"{embedding} has no rows")
    return ModelConfig(
        model_type=architecture,
        vocab_size=embedding.shape[0],
        hidden_size=width,
        intermediate_size=settings.count("feed_forward_length"),
        num_hidden_layers=settings.count("block_count"),
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=head_dim,
        max_position_embeddings=context,
        tie_word_embeddings="output.weight" not in pool,
        norm_eps=settings.positive("attention.layer_norm_rms_epsilon"),
        qk_norm=architecture == "qwen3",
        rope_frequencies=tuple(frequencies.tolist()),
    )


def _keys_under(metadata: Settings, prefix: str) -> Settings:
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    return Settings(values, metadata.file, prefix)


def _refuse_variations(settings: Settings, head_dim: int, context: int) -> None:
    for key, value in settings.values.items():
        if value and key not in UNDERSTOOD_KEYS:
            raise settings.unsupported(key, "this changes the model's arithmetic in a way that qjax does not implement")
    settings.choice("attention.causal", (True,), True)
    settings.choice("attention.value_length", (head_dim,), head_dim)
    settings.choice("rope.dimension_count", (head_dim,), head_dim)
    if settings.get("attention.sliding_window") and settings.count("attention.sliding_window") < context:
        raise settings.unsupported("attention.sliding_window", "qjax runs only full attention, with no sliding window")


def _rope_frequencies(settings: Settings, pool: TensorPool, head_dim: int) -> rope.Frequencies:
    frequencies = rope.base_frequencies(head_dim, settings.positive("rope.freq_base", 10000.0))
    if settings.choice("rope.scaling.type", ("none", "linear"), "linear") == "linear":
        key = "rope.scaling.factor" if "rope.scaling.factor" in settings else "rope.scale_linear"
        if settings.get(key):  # zero means unscaled
            frequencies = frequencies / settings.positive(key)
    if "rope_freqs.weight" in pool:  # Llama 3's scaling
        frequencies = frequencies / read_divisor(pool.take("rope_freqs.weight", (head_dim // 2,)))
    return frequencies
