"""Outputs that `transformers` gave, in the layout of the zoo's expected.npz."""

import functools
from pathlib import Path

import numpy as np
import pytest

import qjax

FOLDER = Path(__file__).resolve().parents[2] / "data" / "references"


def stored(name):
    return dict(np.load(FOLDER / f"{name}.npz"))


@functools.cache
def live(source, **options):
    """For a checkpoint with no stored reference."""
    pytest.importorskip("torch", reason="the reference needs PyTorch")
    from tests.parity.matrix.make_references import make_reference

    return make_reference(source, **options)


def completions(reference, max_tokens=None):
    """Each row's continuation of its prompt. Text is not stored."""
    columns = (reference[key].tolist() for key in ("input_ids", "prompt_lengths", "top_ids", "top_logprobs"))
    return [_completion(*row, max_tokens) for row in zip(*columns, strict=True)]


def _completion(token_ids, length, top_ids, top_logprobs, max_tokens):
    steps = range(length, len(token_ids))[:max_tokens]
    return qjax.Completion(
        text="",
        prompt_token_ids=token_ids[:length],
        token_ids=[token_ids[step] for step in steps],
        logprobs=[dict(zip(top_ids[step - 1], top_logprobs[step - 1], strict=True)) for step in steps],
        finish_reason="length",
    )


def tolerance(reference, llm):
    """float16 rounds less than bfloat16, and shares its tolerance."""
    return float(reference["tolerance_float32" if llm.summary().dtype == np.float32 else "tolerance_bf16"])
