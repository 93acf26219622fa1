"""llama.cpp's tokenizer models, built from parts of the `tokenizers` library."""

from collections.abc import Callable
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from checkpoints_convert.files.settings import Settings
from checkpoints_convert.tokenizers.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from checkpoints_convert.tokenizers.vocabulary import per_token_numbers

Merges = list[tuple[str, str]]

SPACE = "\u2581"
SUGGESTION = "pass tokenizer= with the Hub id or folder of the original model"


class TokenizerModel(NamedTuple):
    """`adds_bos` holds where the file does not say."""

    backend: Tokenizer
    adds_bos: bool


def build_model(metadata: Settings, vocabulary: dict[str, int]) -> TokenizerModel:
    kind = metadata.get("tokenizer.ggml.model")
    if kind == "llama":
        scores = per_token_numbers(metadata, "tokenizer.ggml.scores", len(metadata.values["tokenizer.ggml.tokens"]))
        merges = _every_merge(vocabulary, lambda token_id: -scores[token_id])
        adds_space = metadata.flag("tokenizer.ggml.add_space_prefix", True)
        return _sentencepiece(vocabulary, merges, "always" if adds_space else "never")
    if kind == "gemma4":
        first_space = metadata.choice("tokenizer.ggml.metaspace.prepend_scheme", ("never", "first"), "never")
        return _sentencepiece(vocabulary, _listed_merges(metadata), first_space)
    if kind != "gpt2":
        known = "qjax knows only 'llama', 'gemma4' and 'gpt2'"
        raise metadata.unsupported("tokenizer.ggml.model", f"{known}, so {SUGGESTION}")
    name = metadata.text("tokenizer.ggml.pre", "")
    if name in ("", "default") and vocabulary.get("<|eot_id|>") == 128009:  # Llama 3's first files, still in Ollama
        name = "llama-bpe"
    pre = PRE_TOKENIZERS.get(name)
    if pre is None:
        raise metadata.unsupported("tokenizer.ggml.pre", f"qjax does not know how that splits text, so {SUGGESTION}")
    has_ranks_only = name == "kimi-k2" and "tokenizer.ggml.merges" not in metadata
    merges = merges_by_rank(vocabulary) if has_ranks_only else _listed_merges(metadata)
    backend = byte_level(vocabulary, merges, pre)
    if metadata.flag("tokenizer.ggml.normalizer.nfc", False):
        backend.normalizer = normalizers.NFC()
    return TokenizerModel(backend, pre.adds_bos)


def byte_level(vocabulary: dict[str, int], merges: Merges, pre: PreTokenizer) -> Tokenizer:
    backend = Tokenizer(BPE(vocabulary, merges, ignore_merges=pre.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def merges_by_rank(vocabulary: dict[str, int]) -> Merges:
    return _every_merge(vocabulary, lambda token_id: token_id)


def _sentencepiece(vocabulary: dict[str, int], merges: Merges, first_space: str) -> TokenizerModel:
    backend = Tokenizer(BPE(vocabulary, merges, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if first_space == "always":
        # A normalizer sees each stretch between special tokens, and llama.cpp starts every one with a space.
        encoding.append(normalizers.Prepend(SPACE))
    elif first_space == "first":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    if first_space != "never":
        decoding.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(encoding)
    backend.decoder = decoders.Sequence(decoding)
    return TokenizerModel(backend, adds_bos=True)


def _listed_merges(metadata: Settings) -> Merges:
    return [merge.partition(" ")[::2] for merge in metadata.texts("tokenizer.ggml.merges")]


def _every_merge(vocabulary: dict[str, int], rank: Callable[[int], float]) -> Merges:
    """SentencePiece and tiktoken join the pair whose result ranks first, so every cut of a token in two is a merge."""
    merges = [
        (token[:cut], token[cut:])
        for token in vocabulary
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    # Runs of spaces share one score, and ties go to the leftmost pair: the piece that has already grown.
    return sorted(merges, key=lambda pair: (rank(vocabulary[pair[0] + pair[1]]), -len(pair[0])))
