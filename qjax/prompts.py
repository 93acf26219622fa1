"""Turns text and token ids into checked prompts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qjax.engine import checks

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

Prompt = str | Sequence[int]
Chat = Sequence[Mapping[str, Any]]


def is_chat(value: Any) -> bool:
    return checks.is_list(value) and len(value) > 0 and isinstance(value[0], Mapping)


def is_batch(value: Any) -> bool:
    """Whether this is a list of prompts or of chats, and not a single one."""
    if not checks.is_list(value) or len(value) == 0:
        return False
    return isinstance(value[0], str) or checks.is_list(checks.plain(value[0]))


def encode(
    prompt: Any,
    tokenizer: "PreTrainedTokenizerBase | None",
    *,
    name: str,
    add_special_tokens: bool,
    vocab_size: int,
    max_model_len: int,
) -> list[int]:
    """The token ids of a prompt, which errors call `name`."""
    prompt = checks.plain(prompt)
    if is_chat(prompt):
        raise ValueError(f"Found chat messages in place of {name}. Pass them to llm.chat.")
    if not (isinstance(prompt, str) or checks.is_list(prompt)):
        raise checks.refusal(name.capitalize(), "text or a list of token ids", prompt)
    if isinstance(prompt, str) and prompt:
        prompt = _tokenize(prompt, tokenizer, name, add_special_tokens)
    if len(prompt) == 0:
        raise ValueError(f"{name.capitalize()} is empty. Give it at least one token.")
    if len(prompt) >= max_model_len:
        raise ValueError(
            f"{name.capitalize()} has {len(prompt)} tokens, but max_model_len={max_model_len} must hold it and at "
            "least one more. Shorten it, or load the model with a larger max_model_len."
        )
    return checks.token_ids(name, prompt, vocab_size)


def refuse_surrogates(text: str, name: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has a lone surrogate at index {error.start}, which is not valid text.") from None


def with_one_bos(token_ids: list[int], tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """Text that came out of a chat template has its own BOS, besides the one that the tokenizer adds."""
    return token_ids[1:] if token_ids[:2] == [tokenizer.bos_token_id] * 2 else token_ids


def backend_of(tokenizer: "PreTrainedTokenizerBase", purpose: str) -> "Tokenizer":
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        raise ValueError(f"{purpose} needs a tokenizer with a tokenizer.json, not a {type(tokenizer).__name__}.")
    return backend


def _tokenize(text: str, tokenizer: "PreTrainedTokenizerBase | None", name: str, add_special_tokens: bool) -> list[int]:
    if tokenizer is None:
        raise ValueError(f"This model has no tokenizer, so {name} must be a list of token ids.")
    refuse_surrogates(text, name.capitalize())
    token_ids = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    return with_one_bos(token_ids, tokenizer) if add_special_tokens else token_ids
