"""A `transformers` tokenizer from a GGUF file's own vocabulary, special tokens and chat template."""

import collections
import re
from typing import TYPE_CHECKING

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, processors

from checkpoints_convert.errors import CheckpointError, first_line
from checkpoints_convert.families import completed
from checkpoints_convert.files.gguf_container import read_header
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.files.weight_file import WeightFile
from checkpoints_convert.tokenizers.lazy_transformers import import_transformers
from checkpoints_convert.tokenizers.models import SUGGESTION, build_model
from checkpoints_convert.tokenizers.vocabulary import END_SPELLINGS, per_token_numbers, special_token_id

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# From the names that transformers uses to GGUF's.
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A vocabulary has one id for each spelling, so the other ids of a repeated token start with this noncharacter.
REPEAT_MARK = "\uffff"
MARKER = re.compile(r"<.+>|\[.+\]")


def read_tokenizer(file: WeightFile) -> "PreTrainedTokenizerBase":
    path, header = file.path, read_header(file)
    metadata = completed(header.metadata)
    tokens = metadata.texts("tokenizer.ggml.tokens", [])
    if not tokens:
        raise CheckpointError(f"{path} holds no vocabulary; {SUGGESTION}")
    types = per_token_numbers(metadata, "tokenizer.ggml.token_type", len(tokens))
    template = _chat_template(metadata)
    ids = {name: i for name, role in ROLES.items() if (i := special_token_id(metadata, role)) is not None}
    # Converters copy these from config.json, where a padding token of 0 may be "!". Named, it would no longer be text.
    named = {
        name: tokens[i]
        for name, i in ids.items()
        if types[i] != TokenType.NORMAL or MARKER.fullmatch(tokens[i]) or name in str(template)
    }
    try:
        backend = _build_backend(metadata, tokens, types, ids, set(named.values()))
    except CheckpointError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise CheckpointError(f"{path} has an inconsistent vocabulary ({first_line(error)}); {SUGGESTION}") from error
    # transformers would copy it, which takes as long as building it did.
    vars(backend)["__deepcopy__"] = lambda _: backend
    tokenizer = import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, clean_up_tokenization_spaces=False, **named
    )
    del vars(backend)["__deepcopy__"]
    return tokenizer


def _build_backend(
    metadata: Settings, tokens: list[str], types: list[int], ids: dict[str, int], named: set[str]
) -> Tokenizer:
    # Converters pad the list to the embedding's height. Left out, that padding decodes to nothing, as in llama.cpp.
    count = 1 + max(i for i, kind in enumerate(types) if kind != TokenType.UNUSED or tokens[i] in named)
    spellings = _distinct(tokens[:count])
    vocabulary = {token: i for i, token in enumerate(spellings)}
    backend, adds_bos = build_model(metadata, vocabulary)
    if spellings != tokens[:count]:
        backend.decoder = decoders.Sequence([decoders.Replace(REPEAT_MARK, ""), backend.decoder])
    kinds = dict(zip(spellings, types, strict=False))
    control = {token for token, kind in kinds.items() if kind in (TokenType.CONTROL, TokenType.UNKNOWN)}
    control |= END_SPELLINGS.intersection(kinds) | named
    whole = [token for token, kind in kinds.items() if kind == TokenType.USER_DEFINED or token in control]
    # No key says that Phi-3's added tokens swallow the spaces after them. llama.cpp goes by the model's name.
    is_phi3 = re.search("phi-?3", metadata.text("general.name", "").lower())
    greedy = set(whole) - {"<unk>", "<s>", "<|endoftext|>"} if is_phi3 else set()
    backend.add_tokens(
        [AddedToken(token, normalized=False, special=token in control, rstrip=token in greedy) for token in whole]
    )

    def added(name: str, default: bool) -> list[str]:
        # Gemma 4's first files say not to add a BOS, which the model cannot do without.
        is_needed = name == "bos_token" and metadata.get("tokenizer.ggml.model") == "gemma4"
        return [name] if (is_needed or metadata.flag(f"tokenizer.ggml.add_{name}", default)) and name in ids else []

    # The template refers to tokens by role, since its syntax cannot hold every spelling.
    before, after = added("bos_token", adds_bos), added("eos_token", False)
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[{"id": n, "ids": [ids[n]], "tokens": [spellings[ids[n]]]} for n in before + after],
    )
    return backend


def _distinct(tokens: list[str]) -> list[str]:
    """Text is encoded to the last of a token's ids, as in llama.cpp."""
    later: collections.Counter[str] = collections.Counter()
    spellings = []
    for token in reversed(tokens):
        spellings.append(REPEAT_MARK * later[token] + token)
        later[token] += 1
    return spellings[::-1]


def _chat_template(metadata: Settings) -> str | dict[str, str] | None:
    """One template, or several by name, such as "default" and "tool_use"."""
    key = "tokenizer.chat_template"
    default = metadata.text(key, None)
    others = {
        name.removeprefix(f"{key}."): metadata.text(name) for name in metadata.values if name.startswith(f"{key}.")
    }
    if not others:
        return default
    return others if default is None else {"default": default, **others}
