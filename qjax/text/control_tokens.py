"""Keeps text that spells a control token from becoming that token.

Before the template runs, each such spelling is swapped for a random stand-in. Afterwards the two trade places: the
spelling is back where the message had it, the template's own control tokens are stand-ins, and a copy of the tokenizer
that knows control tokens only by their stand-ins reads the result.
"""

import functools
import json
import re
import secrets
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from qjax import checks
from qjax.text import prompts

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_DEPTH = 100


class ControlTokens:
    """The tokenizer's special tokens, and the other added tokens that `template` writes."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", template: str) -> None:
        self._tokenizer = tokenizer
        self._ids = {
            token.content: token_id
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if token.special or (token.content.strip() and token.content in template)
        }
        # Digits pass unchanged through filters such as `tojson` and `upper`.
        self._secret = f"{secrets.randbelow(10**30):030}"
        self._stand_ins = {spelling: f"{self._secret}{token_id:09}" for spelling, token_id in self._ids.items()}
        self._spellings = {stand_in: spelling for spelling, stand_in in self._stand_ins.items()}
        spelled = "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        self._spelled = re.compile(spelled)
        self._hidden = re.compile(rf"{self._secret}\d{{9}}")

    def hide(self, value: Any, name: str, allowed: Collection[str] = (), depth: int = 0) -> Any:
        """A copy of nested data with stand-ins for all control tokens but the `allowed` ones, in keys too."""
        if depth > _MAX_DEPTH:
            raise ValueError(f"{name.partition('.')[0]} is nested more than {_MAX_DEPTH} levels deep.")
        if isinstance(value, str):
            prompts.refuse_surrogates(value, name)
            return self._spelled.sub(
                lambda found: found[0] if found[0] in allowed else self._stand_ins[found[0]], value
            )
        if isinstance(value, Mapping):
            return {
                self.hide(key, f"A key of {name}", allowed): self.hide(item, f"{name}.{key!s:.40}", allowed, depth + 1)
                for key, item in value.items()
            }
        if checks.is_list(value):
            return [self.hide(item, f"{name}[{index}]", allowed, depth + 1) for index, item in enumerate(value)]
        return value

    def hides_any(self, text: str) -> bool:
        return self._secret in text

    def reveal(self, text: str) -> str:
        return self._hidden.sub(lambda found: self._spellings.get(found[0], found[0]), text)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """The ids of a rendered chat, in which each stand-in is read as the plain text that it hides."""
        traded = self._spelled.sub(lambda found: f"{self._secret}x{self._ids[found[0]]}x", text)
        backend, own_ids = self._renamed
        # Unlike `encode`, this lets other threads run.
        (encoding,) = backend.encode_batch_fast([self.reveal(traded)], add_special_tokens=False)
        token_ids = [own for token_id in encoding.ids for own in own_ids.get(token_id, (token_id,))]
        if add_special_tokens:
            marked = self._tokenizer("a", return_special_tokens_mask=True)
            mask, ids = marked["special_tokens_mask"], marked["input_ids"]
            return [*ids[: mask.index(0)], *token_ids, *ids[len(mask) - mask[::-1].index(0) :]]
        return token_ids

    @functools.cached_property
    def _renamed(self) -> tuple[Tokenizer, dict[int | None, list[int]]]:
        """The copy of the tokenizer, and what those of its ids that differ mean in the original."""
        description = json.loads(prompts.backend_of(self._tokenizer, "A message that spells a control token").to_str())
        added = description["added_tokens"]
        for token in added:
            if token["content"] in self._ids:
                token["content"] = f"{self._secret}x{token['id']}x"
        backend = Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))
        # Where a control token is in the vocabulary proper, merging its characters can still lead to it.
        own_ids: dict[int | None, list[int]] = {
            token_id: [piece.id for character in spelling for piece in backend.model.tokenize(character)]
            for spelling, token_id in self._ids.items()
            if backend.model.token_to_id(spelling) == token_id and token_id != self._tokenizer.unk_token_id
        }
        return backend, own_ids | {backend.token_to_id(token["content"]): [token["id"]] for token in added}
