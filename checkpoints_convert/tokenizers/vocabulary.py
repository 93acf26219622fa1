"""The tokens that GGUF metadata lists, and which of them end a generation."""

from typing import Any

from checkpoints_convert.files.settings import Settings, is_index, is_integer, list_of

# Files name only one end token, and often not the one that ends a turn. llama.cpp knows those by their spelling.
END_SPELLINGS = frozenset(
    {
        "<|eot_id|>",
        "<|eom_id|>",
        "<|im_end|>",
        "<|end|>",
        "<end_of_turn>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<EOT>",
        "<end_of_utterance>",
        *("<|return|>", "<|call|>"),  # gpt-oss
        *("<eos>", "<turn|>", "<|tool_response>"),  # Gemma 4
        *("[EOS]", "[EOT]"),  # Kimi
        "<\uff5cend\u2581of\u2581sentence\uff5c>",  # DeepSeek's, with full-width bars
    }
)
# SentencePiece vocabularies have these unless they say otherwise.
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}


def special_token_id(metadata: Settings, role: str) -> int | None:
    """The id of the "bos", "eos", "padding" or similar token. Some writers store -1 or 2^32 - 1 for none."""
    default = SENTENCEPIECE_IDS.get(role) if metadata.get("tokenizer.ggml.model") == "llama" else None
    token_id = metadata.checked(f"tokenizer.ggml.{role}_token_id", is_integer, "a token id", default)
    tokens = metadata.get("tokenizer.ggml.tokens")
    if token_id is None or token_id < 0 or (isinstance(tokens, list) and token_id >= len(tokens)):
        return None
    return token_id


def end_token_ids(metadata: Settings) -> tuple[int, ...]:
    tokens = metadata.texts("tokenizer.ggml.tokens", [])
    named = [special_token_id(metadata, role) for role in ("eos", "eot", "eom")]
    are_ids = list_of(lambda i: is_index(i) and i < len(tokens))
    listed = metadata.checked("tokenizer.ggml.eos_token_ids", are_ids, "a list of token ids", [])  # Ollama's
    spelled = {token: i for i, token in enumerate(tokens) if token in END_SPELLINGS}
    found = dict.fromkeys([*named, *listed, *(i for i, token in enumerate(tokens) if token in spelled)])
    # With gpt-oss's channels, this only ends one of them, and the answer is still to come.
    passed = spelled.get("<|end|>") if spelled.keys() >= {"<|return|>", "<|call|>"} else None
    return tuple(i for i in found if i not in (None, passed))


def per_token_numbers(metadata: Settings, key: str, count: int) -> list[Any]:
    def accepts(values: Any) -> bool:  # a GGUF array has one type throughout
        return isinstance(values, list) and len(values) == count and not any(isinstance(v, str) for v in values[:1])

    return metadata.checked(key, accepts, f"a list of {count} numbers, one for each token")
