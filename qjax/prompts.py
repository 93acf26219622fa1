"""Turns text, token ids and chats into checked prompts."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jinja2

from qjax.engine import checks

if TYPE_CHECKING:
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


def render_chat(
    messages: Any,
    tokenizer: "PreTrainedTokenizerBase | None",
    chat_template: str | None,
    chat_template_kwargs: Mapping[str, Any] | None,
) -> str:
    """The text of a chat, up to where the assistant's answer starts."""
    if not is_chat(messages) or not all(_is_message(message) for message in messages):
        raise checks.refusal("messages", "a non-empty list of dicts with text under 'role' and 'content'", messages)
    if not isinstance(chat_template, str | None):
        raise checks.refusal("chat_template", "the text of a Jinja template", chat_template)
    if not isinstance(chat_template_kwargs, Mapping | None):
        raise checks.refusal("chat_template_kwargs", "a dict", chat_template_kwargs)
    if tokenizer is None or not (chat_template or tokenizer.chat_template):
        raise ValueError("This model has no chat template. Pass chat_template=, or give llm.generate plain text.")
    arguments: dict[str, Any] = {"add_generation_prompt": True, **(chat_template_kwargs or {})}
    arguments |= {"chat_template": chat_template, "tokenize": False}
    try:
        return str(tokenizer.apply_chat_template([dict(message) for message in messages], **arguments))
    except jinja2.TemplateError as error:
        raise ValueError(f"The chat template failed on these messages: {error}") from error


def _is_message(message: object) -> bool:
    return isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))


def _tokenize(text: str, tokenizer: "PreTrainedTokenizerBase | None", name: str, add_special_tokens: bool) -> list[int]:
    if tokenizer is None:
        raise ValueError(f"This model has no tokenizer, so {name} must be a list of token ids.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name.capitalize()} has a lone surrogate at index {error.start}.") from None
    token_ids = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
    # Text that came out of a chat template has its own BOS.
    if add_special_tokens and token_ids[:2] == [tokenizer.bos_token_id] * 2:
        return token_ids[1:]
    return token_ids
