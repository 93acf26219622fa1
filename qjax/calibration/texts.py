"""From what `calibration=` is given to rows of tokens."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from checkpoints_convert import ModelConfig
from pallas_kernels import round_up
from qjax import checks
from qjax.model.batch import Batch
from qjax.text import prompts
from qjax.text.files import decode

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some two million tokens, whose activations the host has to hold.
MOST_CHARACTERS = 2**23
SHORTEST_ROW, LONGEST_ROW = 256, 1024


def read_texts(calibration: Any) -> list[prompts.Prompt]:
    """A file is one long text."""
    if isinstance(calibration, str | os.PathLike):
        calibration = [_read_file(os.path.expanduser(calibration))]
    texts = checks.plain(calibration)
    texts = [checks.plain(text) for text in texts] if checks.is_list(texts) else []
    if not texts or not all(isinstance(text, str) or checks.is_list(text) for text in texts):
        raise checks.refusal("calibration", "a text file, or a list of texts or of lists of token ids", calibration)
    if any(map(prompts.is_chat, texts)):
        raise ValueError("calibration takes texts. Render each chat first, with the tokenizer's apply_chat_template.")
    if not any(text.strip() if isinstance(text, str) else text for text in texts):
        raise ValueError("calibration has no text in it.")
    if sum(map(len, texts)) > MOST_CHARACTERS:
        raise _too_much()
    return texts


def _read_file(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(4 * MOST_CHARACTERS + 1)
    except OSError as error:
        raise ValueError(
            f"calibration names the file {path!r:.200}, which cannot be read: {error.strerror}. Texts go in a list."
        ) from None
    if len(data) > 4 * MOST_CHARACTERS:
        raise _too_much()
    if b"\0" in data:
        raise ValueError(f"{path} is not UTF-8 text: it has NUL bytes, as UTF-16 and binary files do.")
    return decode(data, path)


def _too_much() -> ValueError:
    return ValueError(f"calibration takes at most {MOST_CHARACTERS:,} characters or token ids. Give it a sample.")


def batches(
    texts: Sequence[prompts.Prompt], tokenizer: "PreTrainedTokenizerBase | None", config: ModelConfig
) -> list[Batch]:
    """Rows of one length. Short texts share a row without seeing each other, and long ones are cut."""
    settings: dict[str, Any] = {"add_special_tokens": True, "vocab_size": config.vocab_size}
    encoded = [
        prompts.encode(text, tokenizer, name=f"calibration[{index}]", max_model_len=sys.maxsize, **settings)
        for index, text in enumerate(texts)
        if len(text)
    ]
    longest = round_up(max(map(len, encoded)), 64)
    length = min(max(longest, SHORTEST_ROW), LONGEST_ROW, config.max_position_embeddings)
    rows: list[list[list[int]]] = [[]]
    for ids in encoded:
        start = ids[:1] if ids[:1] == [getattr(tokenizer, "bos_token_id", None)] else []  # which every piece needs
        step = length - len(start)
        for piece in (start + ids[at : at + step] for at in range(len(start), len(ids), step)):
            if sum(map(len, rows[-1])) + len(piece) > length:
                rows.append([])
            rows[-1].append(piece)
    if not rows[0]:
        raise ValueError("calibration has no text in it.")
    return [_batch(row, length) for row in rows]


def _batch(pieces: list[list[int]], length: int) -> Batch:
    segments = np.repeat(np.arange(1, len(pieces) + 1), [len(piece) for piece in pieces])
    both = np.pad([np.concatenate(pieces), segments], ((0, 0), (0, length - len(segments))))
    token_ids, segment_ids = both.astype(np.int32)[:, None]
    return _of_texts(token_ids, segment_ids != 0, None, segment_ids)


_of_texts = jax.jit(Batch.of_texts)
