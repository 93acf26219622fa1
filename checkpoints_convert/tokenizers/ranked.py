"""Vocabularies for tiktoken, which list tokens by rank and have no merges: Moonshot's and Mistral's."""

import base64
import codecs
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, processors

from checkpoints_convert.files.local import read_json
from checkpoints_convert.tokenizers.models import SUGGESTION, byte_level, merges_by_rank
from checkpoints_convert.tokenizers.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer

TEKKEN_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# What a tekken.json has if it lists no special tokens.
_FIRST_TEKKEN_TOKENS = """<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS]
[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT]
[/SYSTEM_PROMPT] [TOOL_CONTENT]"""
_MOONSHOT_CLASSES = ("tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer")
# The ids after its vocabulary that the class keeps for special tokens. Older copies have two more.
_MOONSHOT_RESERVED = 256, 258
# Byte-level BPE spells each byte that does not print as a character from U+0100 on.
_UNPRINTABLE = (*range(33), *range(127, 161), 173)
_SPELLINGS = {byte: 256 + index for index, byte in enumerate(_UNPRINTABLE)}


def read_tiktoken(path: Path, config_path: Path) -> Tokenizer:
    """How text is split is only in the checkpoint's code, which is never run. So its class must be a known one."""
    config = read_json(config_path)
    if not any(name in str(config.section("auto_map").get("AutoTokenizer")) for name in _MOONSHOT_CLASSES):
        raise config.unsupported("auto_map", f"qjax reads only Kimi's and Moonlight's tiktoken.model, so {SUGGESTION}")
    lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
    vocabulary = {_spelled(token): int(rank) for token, rank in map(bytes.split, filter(bytes.strip, lines))}
    if sorted(vocabulary.values()) != list(range(len(vocabulary))):
        raise ValueError(f"the ranks in {path.name} have a gap")
    named = {int(key): token for key, token in config.section("added_tokens_decoder").values.items()}
    spans = [range(len(vocabulary), len(vocabulary) + count) for count in _MOONSHOT_RESERVED]
    reserved = next((span for span in spans if span[0] in named and named.keys() <= set(span)), None)
    if reserved is None:
        raise ValueError(f"the added tokens do not follow the {len(vocabulary)} in {path.name}")
    tokens = [named.get(index, {"content": f"<|reserved_token_{index}|>", "special": True}) for index in reserved]
    backend = byte_level(vocabulary, merges_by_rank(vocabulary), PRE_TOKENIZERS["kimi-k2"])
    backend.add_tokens([AddedToken(**{"normalized": False, **token}) for token in tokens])
    return backend


def read_tekken(path: Path) -> Tokenizer:
    """Special tokens come first. The file lists more tokens than its model has."""
    file = read_json(path)
    config = file.section("config")
    size, first = config.count("default_vocab_size"), config.count("default_num_special_tokens")
    entries = file.checked("vocab", lambda found: len(found) >= size - first > 0, f"a list of {size - first} tokens")
    vocabulary = {_spelled(entry["token_bytes"]): first + entry["rank"] for entry in entries[: size - first]}
    listed = {entry["rank"]: entry["token_str"] for entry in file.get("special_tokens") or ()}
    named = listed or dict(enumerate(_FIRST_TEKKEN_TOKENS.split()))
    special = {named.get(index, f"<SPECIAL_{index}>"): index for index in range(first)}
    pre = PreTokenizer((config.text("pattern"),), whole_words=True)
    backend = byte_level(vocabulary | special, merges_by_rank(vocabulary), pre)
    backend.add_tokens([AddedToken(token, normalized=False, special=True) for token in special])
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A <s> $B", special_tokens=[("<s>", special["<s>"])]
    )
    return backend


def _spelled(encoded: str | bytes) -> str:
    return base64.b64decode(encoded, validate=True).decode("latin-1").translate(_SPELLINGS)
