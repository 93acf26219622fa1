"""From the option `draft` to a drafter."""

import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from checkpoints_convert import Checkpoint, read_source, read_tokenizer, resolve
from qjax.drafting.drafter import Drafter
from qjax.drafting.ngram import NGram
from qjax.drafting.small_model import SmallModel
from qjax.model import Decoder
from qjax.weights import ModelOptions, build_model
from qjax.weights.saving import with_saved_options

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Draft = str | os.PathLike[str] | None
# Given the target, it reads any weights.
Builder = Callable[[Decoder], Drafter]
# Models of one family often differ in a few control tokens.
_LEAST_SHARED_TOKENS = 0.98


def open_drafter(
    draft: Draft, target: Checkpoint, options: ModelOptions, tokenizer: Callable[[], "PreTrainedTokenizerBase | None"]
) -> Builder | None:
    """Refuses one that does not fit its target. It reads no weights."""
    if draft is None:
        return None
    if draft in ("auto", "ngram"):
        return lambda model: NGram()
    files = resolve(draft, None)
    checkpoint = read_source(files)
    if (own := tokenizer()) is not None:
        _check_vocabulary(str(draft), read_tokenizer(files), own)
    return lambda model: SmallModel(build_model(checkpoint, with_saved_options(beside(model, options), checkpoint)))


def beside(target: Decoder, options: ModelOptions) -> ModelOptions:
    """For weights that run as they are stored, where the target does."""
    placed = {"mesh": target.mesh, "tensor_axis": target.axes.tensor, "data_axis": None, "tensor_parallel_size": 1}
    return dataclasses.replace(options, dtype=target.dtype, quantization=None, adapter=None, **placed)  # type: ignore[arg-type]


def _check_vocabulary(name: str, theirs: "PreTrainedTokenizerBase", ours: "PreTrainedTokenizerBase") -> None:
    tokens = theirs.get_vocab().items(), ours.get_vocab().items()
    if (shared := len(tokens[0] & tokens[1])) < _LEAST_SHARED_TOKENS * min(map(len, tokens)):
        raise ValueError(
            f"draft={name!r} has another vocabulary: only {shared} of its {len(tokens[0])} tokens have the same id in "
            "this model. Use a smaller model of the same family, or draft='ngram'."
        )
