"""Turns a grammar into the tokens that each step allows, with llguidance."""

import copy
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import UInt32
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from qjax import grammar, prompts
from qjax.chat import markers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LIMITS = LLParserLimits(verbose_errors=False)


class GrammarCompiler:
    """Building one indexes the vocabulary, which takes about a second for a large one.

    Attributes:
        whole_markers: The ids of the markers that a grammar must name as tokens, since no text matches them.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", end_token_ids: Collection[int], vocab_size: int) -> None:
        if not end_token_ids:
            raise ValueError("Constrained decoding needs an end token, and this model has none.")
        backend = copy.copy(prompts.backend_of(tokenizer, "Constrained decoding"))
        backend.no_padding()
        backend.no_truncation()
        size = max(vocab_size, max(backend.get_vocab().values()) + 1)
        self._vocabulary = LLTokenizer(backend.to_str(), n_vocab=size, eos_token=sorted(end_token_ids))
        self._end_token_ids = frozenset(end_token_ids)
        self._vocab_size = vocab_size
        self.whole_markers = {
            spelling: token_id
            for spelling in (*markers.REASONING, *markers.CALLS)
            if (token_id := backend.token_to_id(spelling)) is not None and self._vocabulary.is_special_token(token_id)
        }

    def check(self, schemas: Mapping[str, grammar.Schema]) -> None:
        for name, schema in schemas.items():
            try:
                self._matcher(f"start: {grammar.json_rule(schema)}")
            except (ValueError, TypeError, RecursionError) as error:
                raise ValueError(f"{name} cannot be enforced: {error}.") from None

    def compile(self, lark: str) -> "GrammarConstraint":
        try:
            return GrammarConstraint(self._matcher(lark), self._end_token_ids, self._vocab_size)
        except ValueError as error:
            raise ValueError(f"The schemas cannot be enforced together: {error}.") from None

    def _matcher(self, lark: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
        # A warning means that a part of the schema would be ignored. Some errors show only in the first mask.
        problems = matcher.get_grammar_warnings()
        matcher.compute_bitmask()
        if matcher.is_error() or problems:
            raise ValueError(_reason(matcher.get_error() or problems[0]))
        return matcher


class GrammarConstraint:
    """The place of one completion in a grammar. `copy.copy` of an unused one starts another completion."""

    def __init__(self, start: LLMatcher, end_token_ids: frozenset[int], vocab_size: int) -> None:
        self._start = start
        self._end_token_ids = end_token_ids
        self._num_words = -(-vocab_size // 32)
        self._own: LLMatcher | None = None

    def allowed(self) -> UInt32[np.ndarray, " words"]:
        mask = self._matcher.compute_bitmask()
        self._raise_if_lost()
        return np.frombuffer(mask, np.uint32)[: self._num_words]

    def advance(self, token_id: int) -> None:
        if token_id in self._end_token_ids and self._matcher.is_accepting():
            self._own = None
            return
        self._matcher.consume_token(token_id)
        self._raise_if_lost()

    @property
    def _matcher(self) -> LLMatcher:
        # Copied at first use, so that requests that wait hold no parser.
        if self._own is None:
            self._own = self._start.deep_copy()
        return self._own

    def _raise_if_lost(self) -> None:
        # llguidance would go on by allowing the end token, and the answer would look finished.
        if self._matcher.is_error():
            raise ValueError(f"The schema could not be enforced to the end: {_reason(self._matcher.get_error())}.")


def _reason(message: str) -> str:
    """llguidance's message without its quotation of the grammar, or its advice on options that qjax lacks."""
    message = re.split(r"\n +\d+ \| |\. Enable '|<non-verbose/>", message)[0]
    message = message.replace("NoExtensionBias", "no token can satisfy it")
    return " ".join(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message).split())
