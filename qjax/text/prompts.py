"""Turns text and token ids into checked prompts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qjax import checks
from qjax.text.conventions import CALLS, THOUGHTS, Calls, Reasoning, Thought

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

Prompt = str | Sequence[int]
Chat = Sequence[Mapping[str, Any]]

# A tokenizer takes some 300 bytes for each character, so a long text is first counted in parts of this many.
_PART_LENGTH = 2**15
# Far more tokens than a cut in a text adds to it.
_TOKENS_PER_CUT = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatPrompt:
    """A rendered chat, and what its template says about the reply.

    Attributes:
        continues: Whether the reply goes on from the middle of a text, so that its leading space counts.
    """

    token_ids: list[int]
    tools: Sequence[Mapping[str, Any]] = ()
    reasoning: Reasoning = "none"
    continues: bool = False
    thought: Thought = THOUGHTS["think"]
    calls: Calls = CALLS["hermes"]

    @property
    def markers(self) -> tuple[str, ...]:
        """What the reply cannot be split without."""
        return self.thought.markers + (self.calls.markers if self.tools else ())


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
        if tokenizer is None:
            raise ValueError(f"This model has no tokenizer, so {name} must be a list of token ids.")
        refuse_unfit_text(prompt, tokenizer, name, max_model_len)
        prompt = tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False)
        prompt = with_one_bos(prompt, tokenizer) if add_special_tokens else prompt
    if len(prompt) == 0:
        raise ValueError(f"{name.capitalize()} is empty. Give it at least one token.")
    if len(prompt) >= max_model_len:
        raise _too_long(name, str(len(prompt)), max_model_len)
    return checks.token_ids(name, prompt, vocab_size)


def refuse_unfit_text(text: str, tokenizer: "PreTrainedTokenizerBase", name: str, max_model_len: int) -> None:
    """Refuses invalid text, and text of over twice the context's tokens, of which it tokenizes only that much."""
    refuse_surrogates(text, name.capitalize())
    if len(text) <= _PART_LENGTH or len(text.encode()) <= 4 * max_model_len:
        return
    count = 0
    for start in range(0, len(text), _PART_LENGTH):
        part = tokenizer.encode(text[start : start + _PART_LENGTH], add_special_tokens=False, verbose=False)
        count += max(0, len(part) - _TOKENS_PER_CUT)
        if count > 2 * max_model_len:
            raise _too_long(name, f"more than {max_model_len}", max_model_len)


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


def _too_long(name: str, num_tokens: str, max_model_len: int) -> ValueError:
    return ValueError(
        f"{name.capitalize()} has {num_tokens} tokens, but max_model_len={max_model_len} must hold it and at "
        "least one more. Shorten it, or load the model with a larger max_model_len."
    )
