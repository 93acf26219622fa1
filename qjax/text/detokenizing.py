"""Turns tokens into text as they arrive, with work that does not grow with the length of the text."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from qjax.text.prompts import ChatPrompt
from qjax.text.stops import StopStrings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# What a tokenizer prints for bytes that are not, or not yet, a character.
_REPLACEMENT = "\ufffd"
_MAX_CHARACTER_BYTES = 4


class Detokenizer:
    """Decodes short runs of tokens as they read in the middle of a text."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        # SentencePiece drops the space that starts a text, so runs are decoded behind a plain letter.
        letter = tuple(tokenizer.encode("a", add_special_tokens=False))

        @functools.lru_cache(maxsize=2**16)
        def decode(token_ids: tuple[int, ...]) -> str:
            return str(tokenizer.decode(list(token_ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

        special = {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}

        @functools.cache
        def special_ids(apart_from: tuple[str, ...] = ()) -> frozenset[int]:
            return frozenset(token_id for token_id, spelling in special.items() if spelling not in apart_from)

        @functools.lru_cache(maxsize=16)
        def spelled_in(strings: tuple[str, ...]) -> dict[int, str]:
            return {i: spelling for i, spelling in special.items() if any(spelling in string for string in strings)}

        self.special_ids = special_ids
        self.spelled_in = spelled_in
        self._letter = letter
        self._decode = decode

    def __call__(self, token_ids: Sequence[int], starts_text: bool) -> str:
        lead = () if starts_text else self._letter
        text = self._decode((*lead, *token_ids))
        return text[len(self._decode(lead)) :]


class TextStream:
    """The text of one completion. It holds back unfinished characters and whatever may become a stop string.

    The `skipped` tokens give no text. `chat` is None unless the text is its reply.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        stop: Sequence[str],
        *,
        skipped: frozenset[int],
        starts_text: bool,
        chat: ChatPrompt | None = None,
    ) -> None:
        self._decode = detokenizer
        spelled = detokenizer.spelled_in(tuple(stop)) if stop else {}
        self.stops = StopStrings(stop, {i: spelled[i] for i in skipped.intersection(spelled)}, chat)
        self._skipped = skipped
        self._starts_text = starts_text
        # The tokens since the text last ended on a whole character, and how many of their characters are passed on.
        self._open_tokens: list[int] = []
        self._passed_on = 0

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared. Neither it nor anything after it is released."""
        return self.stops.found is not None

    def push(self, token_id: int, *, may_stop: bool = True) -> str:
        """Adds a token and returns the text that has become certain."""
        fresh = self.stops.marks.get(token_id, "") if token_id in self._skipped else self._characters(token_id)
        return self.stops.release(fresh, may_stop=may_stop, is_last=False)

    def finish(self, *, may_stop: bool = True) -> str:
        """Returns the text that was still held back."""
        if self.stopped:
            return ""
        rest = self._decode(self._open_tokens, self._starts_text)[self._passed_on :]
        return self.stops.release(rest, may_stop=may_stop, is_last=True)

    def _characters(self, token_id: int) -> str:
        self._open_tokens.append(token_id)
        text = self._decode(self._open_tokens, self._starts_text)
        settled_tokens, settled_length = self._settled_prefix(text)
        certain = max(len(text.rstrip(_REPLACEMENT)), settled_length, self._passed_on)
        fresh = text[self._passed_on : certain]
        del self._open_tokens[:settled_tokens]
        self._passed_on = certain - settled_length
        self._starts_text = self._starts_text and not settled_tokens
        return fresh

    def _settled_prefix(self, text: str) -> tuple[int, int]:
        """How many of the open tokens, and of the characters of their `text`, no later token can change."""
        if not text.endswith(_REPLACEMENT):
            return len(self._open_tokens), len(text)
        # Invalid bytes never become a character, and a long run of them must not be decoded again and again.
        head, tail = self._open_tokens[:-_MAX_CHARACTER_BYTES], self._open_tokens[-_MAX_CHARACTER_BYTES:]
        head_text = self._decode(head, self._starts_text)
        if head and head_text + self._decode(tail, starts_text=False) == text:
            return len(head), len(head_text)
        return 0, 0
