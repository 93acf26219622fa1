"""Turns a grammar into the tokens that each step allows, with llguidance."""

import copy
import functools
import itertools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import UInt32
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from qjax.sampling import grammar, schema_trial
from qjax.text import prompts
from qjax.text.conventions import CALLS, THOUGHTS
from qjax.text.prompts import ChatPrompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# For a replay and the spelling after it, since only a whole mask refills the lexer's fuel. It lasts a few seconds.
_FUEL_TO_RECOVER = 20_000_000
# A pattern or a long string. Otherwise forcing is worth having: it gives fixed text its usual tokens.
_MAY_FORCE_MUCH = re.compile(r'"pattern(Properties)?": | & /|(?<!\\)"(?:[^"\\]|\\.){4096}')
# llguidance takes a slice of the vocabulary whole where it fits. Near a `maxLength`, none of its usual ones does.
_STRING_LENGTHS = (*range(1, 13), 14, 16, 20, 30, "")
_SLICES = [r"[\x20\x0A\x0D\x09]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{most}}}' for most in _STRING_LENGTHS)]
_THREADS = min(16, os.cpu_count() or 1)


class GrammarCompiler:
    """Building one indexes the vocabulary, which takes about a second for a large one."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", end_token_ids: Collection[int], vocab_size: int) -> None:
        if not end_token_ids:
            raise ValueError("Constrained decoding needs an end token, and this model has none.")
        backend = copy.copy(prompts.backend_of(tokenizer, "Constrained decoding"))
        backend.no_padding()
        backend.no_truncation()
        size = max(vocab_size, max(backend.get_vocab().values()) + 1)
        self._vocabulary = LLTokenizer(backend.to_str(), n_vocab=size, eos_token=sorted(end_token_ids), slices=_SLICES)
        self.end_token_ids = frozenset(end_token_ids)
        self.vocab_size = vocab_size
        self.threads = LLExecutor(_THREADS)
        self.mask_words = -(-size // 32)
        # A grammar must name these as tokens, since no text matches them.
        self._whole_markers = {
            spelling: token_id
            for markers in [each.markers for each in THOUGHTS.values()] + [each.markers for each in CALLS.values()]
            for spelling in markers
            if (token_id := backend.token_to_id(spelling)) is not None and self._vocabulary.is_special_token(token_id)
        }

    def compile(
        self, schemas: Mapping[str, grammar.Schema], chat: ChatPrompt | None, choice: grammar.ToolChoice
    ) -> "GrammarConstraint":
        rules = dict(zip(schemas, schema_trial.rules_for(list(schemas.values()), self._whole_markers), strict=True))
        lark = grammar.write_grammar(rules, chat, choice, self._whole_markers)
        if _MAY_FORCE_MUCH.search(lark) or not all(isinstance(each.value, Mapping) for each in schemas.values()):
            lark = schema_trial.NO_FORCING + lark
        try:
            return GrammarConstraint(functools.partial(schema_trial.started_matcher, self._vocabulary, lark), self)
        except ValueError as error:
            raise ValueError(f"The schemas cannot be enforced together: {error}.") from None

    @functools.cached_property
    def smallest_tokens(self) -> list[int]:
        """Those of one byte, which can spell anything, and the markers that no text can stand for."""
        ids = range(self.vocab_size)
        single = [token_id for token_id in ids if len(self._vocabulary.decode_bytes([token_id])) == 1]
        return [*single, *self._whole_markers.values()]


class GrammarConstraint:
    """The place of one completion in a grammar. `copy.copy` of an unused one starts another completion.

    llguidance gives up on a step in which trying every token is too much work, as it is for some patterns. Then only
    the smallest tokens are tried for a while: they lead to all the same texts, and no other request has to wait.
    """

    def __init__(self, new_matcher: Callable[..., LLMatcher], compiler: GrammarCompiler) -> None:
        self._new_matcher = new_matcher
        self._start = new_matcher()
        # Copies of a matcher take turns at its lexer, so each thread needs one of its own.
        self._starts, self._copies = {0: self._start}, itertools.count()
        self._ready: UInt32[np.ndarray, " words"] | None = None
        self._compiler = compiler
        self._num_words = -(-compiler.vocab_size // 32)
        self._own: LLMatcher | None = None
        self._taken: list[int] = []
        self._spells_until = 0

    def __copy__(self) -> "GrammarConstraint":
        if (turn := next(self._copies) % _THREADS) not in self._starts:
            self._starts[turn] = self._new_matcher()
        other = object.__new__(GrammarConstraint)
        vars(other).update(vars(self), _start=self._starts[turn])
        return other

    @property
    def grammar(self) -> "GrammarConstraint":
        return self

    def work_ahead(self, batch: Sequence["GrammarConstraint"]) -> None:
        """Works out the next masks of a batch that shares this one's vocabulary, side by side."""
        batch = [each for each in batch if len(each._taken) >= each._spells_until]
        batch.sort(key=lambda each: id(each._start))  # a thread takes a run of neighbours, so give it one lexer
        if len(batch) > 1:
            masks = np.empty((len(batch), self._compiler.mask_words), np.int32)
            fill_next_token_bitmask_par(self._compiler.threads, [(c._matcher, i) for i, c in enumerate(batch)], masks)
            own = masks.view(np.uint32)[:, : self._num_words]
            for each, mask, largest in zip(batch, own, own.max(axis=1).tolist(), strict=True):
                each._ready = mask if largest and not each._matcher.is_error() else None

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        if self._ready is not None:
            return self._ready
        mask = self._mask()
        if self._matcher.is_error() or not mask.max():
            self._recover()
            mask = self._mask()
            self._raise_if_lost()
        return mask

    def advance(self, token_id: int) -> None:
        self._ready = None
        if token_id in self._compiler.end_token_ids and self._matcher.is_accepting():
            self._own = None
            return
        is_taken = self._matcher.consume_token(token_id)
        self._taken.append(token_id)
        if not is_taken:
            self._recover()
            self._raise_if_lost()

    def _mask(self) -> UInt32[np.ndarray, " words"]:
        matcher = self._matcher
        if len(self._taken) >= self._spells_until:
            return np.frombuffer(matcher.compute_bitmask(), np.uint32)[: self._num_words]
        fits = np.zeros(32 * self._num_words, bool)
        fits[[each for each in self._compiler.smallest_tokens if matcher.validate_tokens([each])]] = True
        fits[list(self._compiler.end_token_ids)] = matcher.is_accepting()
        return np.packbits(fits, bitorder="little").view("<u4")

    def _recover(self) -> None:
        """A matcher never leaves its error, and its copies share the lexer that failed."""
        self._own = self._new_matcher(initial_lexer_fuel=_FUEL_TO_RECOVER)
        self._own.consume_tokens(self._taken)
        self._spells_until = len(self._taken) * 5 // 4 + 16  # so that replays stay a small part of the work

    @property
    def _matcher(self) -> LLMatcher:
        # Copied at first use, so that requests that wait hold no parser.
        if self._own is None:
            self._own, self._taken = self._start.deep_copy(), []
        return self._own

    def _raise_if_lost(self) -> None:
        # llguidance would go on by allowing the end token, and the answer would look finished.
        if self._matcher.is_error():
            reason = schema_trial.reason(self._matcher.get_error())
            raise ValueError(f"The schema could not be enforced to the end: {reason}.")
