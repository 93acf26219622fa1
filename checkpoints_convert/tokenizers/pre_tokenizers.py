"""How each name in `tokenizer.ggml.pre` cuts text into words, before byte-level merging."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    """Each pattern cuts the pieces of the one before. With `whole_words`, a word in the vocabulary skips merging."""

    patterns: tuple[str, ...]
    whole_words: bool = False
    adds_bos: bool = False


_DIGIT, _TRIPLE = r"\p{N}", r"\p{N}{1,3}"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def _words(digits: str, *, letters: str = r"\p{L}+", signs: str = rf"{_SIGNS}[\r\n]*", spaces: str = _SPACES) -> str:
    """GPT-4's pattern, and the parts in which its descendants differ."""
    return f"{_ENDING}|{_LEAD}{letters}|{digits}|{signs}|{spaces}"


def _cased_words(digits: str, ending: str = "", *, only: str = "", after_signs: str = r"\r\n/") -> str:
    """A capital starts a new word. `only` narrows the classes of letters."""
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    letters = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return f"{letters}|{digits}|{_SIGNS}[{after_signs}]*|{_SPACES}"


_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_GPT4O = _cased_words(_TRIPLE, f"{_ENDING}?")
# Moonshot's own pattern. llama.cpp only comes near it: it cuts at combining marks, and not at capitals.
_KIMI = r"\p{Han}+|" + _cased_words(_TRIPLE, f"{_ENDING}?", only=r"&&[^\p{Han}]", after_signs=r"\r\n")
_BLOOM = r" ?[^(\s|.,!?\x{2026}\x{3002}\x{FF0C}\x{3001}\x{964}\x{6D4}\x{60C})]+"
_DEEPSEEK_SCRIPTS = r"[\x{800}-\x{9FA5}\x{AC00}-\x{D7FF}]+"
# The letters that have a case, but for those that the vocabulary's makers left out.
_DEEPSEEK_LETTERS = (
    r"\s?[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10C7}-\x{10FF}\x{1C80}-\x{1C8A}\x{2D00}-\x{2D2D}\x{A790}-\x{A7FA}"
    r"\x{AB30}-\x{AB68}\x{10570}-\x{105BC}\x{10D50}-\x{10D85}\x{16E40}-\x{1DF2A}]]+"
)
_DEEPSEEK_SIGNS = r"\s?[!-/:-~\x{FF01}-\x{FF0F}\x{FF1A}-\x{FF5E}\x{2018}-\x{201F}\x{3000}-\x{3002}]+"
_HAN_AND_KANA = r"[\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+"
_DEEPSEEK3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES

# Each key lists the names that mean the same.
_KINDS = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling gigachat a.x-4.0 mellum exaone4": PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer((_words(_TRIPLE),), True, True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_words(_TRIPLE),)),
    "glm4 glm5": PreTokenizer((_words(_TRIPLE),), whole_words=True),
    "minicpm5": PreTokenizer((_TRIPLE, _words(r"\p{N}+")), whole_words=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": PreTokenizer(
        (_words(_DIGIT),)
    ),
    "qwen35": PreTokenizer((_words(_DIGIT, letters=r"[\p{L}\p{M}]+", signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "k2-horizon": PreTokenizer((_words(_TRIPLE, letters=r"[\p{L}\p{M}\x{200C}\x{200D}]+"),)),
    "seed-coder": PreTokenizer((_words(_DIGIT, signs=_SIGNS),)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_words(_DIGIT, spaces=r"\s*[\r\n]|\s+(?!\S)|\s+"),)),
    "ufakzeka": PreTokenizer((_words(_DIGIT).removeprefix(f"{_ENDING}|"),)),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O,)),
    "kimi-k2": PreTokenizer((_KIMI,), whole_words=True),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), True, True),
    "tekken-num3": PreTokenizer((_cased_words(rf"{_TRIPLE}(?=(?:\p{{N}}{{3}})*(?!\p{{N}}))"),), True, True),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
    "deepseek-llm": PreTokenizer(
        (r"[\r\n]", _DEEPSEEK_LETTERS, _DEEPSEEK_SIGNS, r"\s+$", _DEEPSEEK_SCRIPTS, r"\p{N}+")
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_SCRIPTS, _DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer((_TRIPLE, _HAN_AND_KANA, _DEEPSEEK3)),
}
PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names.split()}
