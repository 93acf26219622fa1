import copy
import functools

import pytest
from tokenizers import AddedToken

from checkpoints_convert import load_tokenizer

SOURCES = {
    "byte_level": "fp8-block",
    "sentencepiece": "ct-w4a16-group128",
    "gguf_byte_level": "gguf-llama3-q8_0/model.gguf",
    "gguf_sentencepiece": "gguf-llama-split/model-00001-of-00002.gguf",
}
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>")


@pytest.fixture(scope="session")
def tokenizer_of(zoo):
    """`markers` adds the markers of reasoning and calls to the vocabulary, as "special" or "ordinary" tokens."""

    @functools.cache
    def tokenizer_of(kind, markers=None):
        if markers is None:
            return load_tokenizer(zoo / SOURCES[kind])
        tokenizer = copy.deepcopy(tokenizer_of(kind))
        tokenizer.add_tokens([AddedToken(each, special=markers == "special", normalized=False) for each in MARKERS])
        return tokenizer

    return tokenizer_of


@pytest.fixture(params=SOURCES)
def tokenizer(request, tokenizer_of):
    return tokenizer_of(request.param)
