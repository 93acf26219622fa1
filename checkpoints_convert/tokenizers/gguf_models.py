"""llama.cpp's two tokenizer models, SentencePiece and byte-level BPE, built from parts of the `tokenizers` library."""

from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE

from checkpoints_convert.files.settings import Settings
from checkpoints_convert.tokenizers.pre_tokenizers import PRE_TOKENIZERS
from checkpoints_convert.tokenizers.vocabulary import per_token_numbers

SPACE = "\u2581"
SUGGESTION = "pass tokenizer= with the Hub id or folder of the original model"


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
    name = metadata.text("tokenizer.ggml.pre", "")
    if name in ("", "default") and vocabulary.get("<|eot_id|>") == 128009:  # Llama 3's first files, still in Ollama
        name = "llama-bpe"
    pre = PRE_TOKENIZERS.get(name)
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
