"""The tokens that a checkpoint's own rules forbid, with the meanings that transformers gives those rules."""

import collections
import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import UInt32

from qjax.sampling.options import Constraint, Sampling


class Bans:
    """Only ids below `num_tokens` can be chosen, so no others need a ban."""

    def __init__(
        self, rules: Mapping[str, Any], end_token_ids: Collection[int], num_tokens: int, vocab_size: int
    ) -> None:
        def known(token_ids: Sequence[int]) -> list[int]:
            return [token_id for token_id in token_ids if 0 <= token_id < num_tokens]

        self.always = known(rules.get("suppress_tokens", ()))
        self.at_first = known(rules.get("begin_suppress_tokens", ()))
        self.ngram_size: int = rules.get("no_repeat_ngram_size", 0)
        self.after: dict[tuple[int, ...], list[int]] = {}
        for *start, last in rules.get("bad_words_ids", ()):
            if start:
                self.after.setdefault(tuple(start), []).extend(known([last]))
            elif last not in end_token_ids:
                self.always += known([last])
        self.start_lengths = {len(start) for start in self.after}
        self.usable = np.arange(-(-vocab_size // 32) * 32) < num_tokens
        self.usable[self.always] = False
        self._bias = dict.fromkeys(self.always, -math.inf)

    def with_bias(self, sampling: Sampling) -> Sampling:
        """The bans that always hold, in a form that lets the device run ahead of the host."""
        if not self._bias:
            return sampling
        return dataclasses.replace(sampling, logit_bias={**sampling.logit_bias, **self._bias})

    def constraint(self, prompt: Sequence[int], grammar: Constraint | None) -> Constraint | None:
        """The bans that depend on the history. With a grammar, all of them."""
        if self.at_first or self.after or self.ngram_size or (grammar and self.always):
            return _BanConstraint(self, prompt, grammar)
        return grammar


class _BanConstraint:
    """Where a grammar allows only banned tokens, it has its way, so that the JSON gets to its end."""

    def __init__(self, bans: Bans, prompt: Sequence[int], grammar: Constraint | None) -> None:
        self._bans = bans
        self.grammar = grammar
        self._history = list(prompt)
        self._prompt_length = len(prompt)
        self._followers: dict[tuple[int, ...], set[int]] = collections.defaultdict(set)
        self._num_ngrams = 0

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        usable = self._bans.usable.copy()
        usable[self._banned_now()] = False
        mask = np.packbits(usable, bitorder="little").view("<u4")
        if self.grammar is None:
            return mask
        fitting = self.grammar.allowed()
        return both if (both := mask & fitting).any() else fitting

    def advance(self, token_id: int) -> None:
        self._history.append(token_id)
        if self.grammar is not None:
            self.grammar.advance(token_id)

    def _banned_now(self) -> list[int]:
        bans, history = self._bans, self._history
        banned = list(bans.at_first) if len(history) == self._prompt_length else []
        for length in bans.start_lengths:
            banned += bans.after.get(tuple(history[-length:]), ()) if length <= len(history) else ()
        if size := bans.ngram_size:
            while self._num_ngrams + size <= len(history):
                *start, last = history[self._num_ngrams : self._num_ngrams + size]
                self._followers[tuple(start)].add(last)
                self._num_ngrams += 1
            banned += self._followers.get(tuple(history[self._num_ngrams :]), ())
        return banned
