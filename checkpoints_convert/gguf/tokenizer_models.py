"""llama.cpp's two tokenizer models, SentencePiece and byte-level BPE, built from parts of the `tokenizers` library."""

from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from checkpoints_convert.gguf.vocabulary import per_token_numbers
from checkpoints_convert.settings import Settings

SPACE = "\u2581"
SUGGESTION = "pass tokenizer= with the Hub id or folder of the original model"


class PreTokenizer(NamedTuple):
    """What a name in `tokenizer.ggml.pre` stands for. With `whole_words`, a piece in the vocabulary skips merging."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    adds_bos: bool = False


def _word_pattern(digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_TEKKEN = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_GPT4O = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = PreTokenizer((_word_pattern(r"\p{N}{1,3}"),), whole_words=True, adds_bos=True)

PRE_TOKENIZERS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3"), _LLAMA3),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((_word_pattern(r"\p{N}"),))),
    "dbrx": PreTokenizer(_LLAMA3.patterns),  # Phi-4
    "gpt-4o": PreTokenizer((_GPT4O,)),  # Phi-4-mini
    "gpt-2": PreTokenizer((_GPT2,)),
    "smollm": PreTokenizer((r"\p{N}", _GPT2)),
    "tekken": PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
}


class TokenizerModel(NamedTuple):
    """`adds_bos` holds where the file does not say."""

    backend: Tokenizer
    adds_bos: bool


def build_model(metadata: Settings, vocabulary: dict[str, int]) -> TokenizerModel:
    kind = metadata.get("tokenizer.ggml.model")
    if kind == "llama":
        return _sentencepiece(metadata, vocabulary)
    if kind == "gpt2":
        return _byte_level(metadata, vocabulary)
    raise metadata.unsupported("tokenizer.ggml.model", f"qjax knows only 'llama' and 'gpt2', so {SUGGESTION}")


def _byte_level(metadata: Settings, vocabulary: dict[str, int]) -> TokenizerModel:
    pre = PRE_TOKENIZERS.get(metadata.text("tokenizer.ggml.pre", ""))
    if pre is None:
        raise metadata.unsupported("tokenizer.ggml.pre", f"qjax does not know how that splits text, so {SUGGESTION}")
    merges = [merge.partition(" ")[::2] for merge in metadata.texts("tokenizer.ggml.merges")]
    backend = Tokenizer(BPE(vocabulary, merges, ignore_merges=pre.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return TokenizerModel(backend, pre.adds_bos)


def _sentencepiece(metadata: Settings, vocabulary: dict[str, int]) -> TokenizerModel:
    scores = per_token_numbers(metadata, "tokenizer.ggml.scores", len(metadata.values["tokenizer.ggml.tokens"]))
    backend = Tokenizer(BPE(vocabulary, _merges_by_score(vocabulary, scores), byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.flag("tokenizer.ggml.add_space_prefix", True):
        # A normalizer sees each stretch between special tokens, and llama.cpp starts every one with a space.
        encoding.append(normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return TokenizerModel(backend, adds_bos=True)


def _merges_by_score(vocabulary: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair whose result scores highest, so every way to cut a token in two is a merge."""
    merges = [
        (token[:cut], token[cut:])
        for token in vocabulary
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    # Runs of spaces share one score, and ties go to the leftmost pair: the piece that has already grown.
    return sorted(merges, key=lambda pair: (-scores[vocabulary[pair[0] + pair[1]]], -len(pair[0])))
