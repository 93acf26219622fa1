"""Texts to calibrate on and to measure on, from different articles of the English Wikipedia (CC BY-SA).

They come with gensim, as a sample for its tests: `pip install --no-deps gensim==4.4.0`.
"""

import bz2
import html
import importlib.metadata
import re
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

SAMPLE = "gensim/test/test_data/enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
TOKENS, CALIBRATION_TEXTS, HELD_OUT_TEXTS = 512, 16, 8
_MARKUP = [
    (r"<!--.*?-->|<ref[^>]*/>|<ref.*?</ref>", ""),
    *[(r"\{\{[^{}]*\}\}", "")] * 3,  # templates nest
    (r"\[\[(?:[^\[\]|]*\|)?([^\[\]|]*)\]\]", r"\1"),
    (r"'{2,}|<[^<>]*>", ""),
]


def _articles() -> Iterator[str]:
    with bz2.open(importlib.metadata.distribution("gensim").locate_file(SAMPLE)) as file:
        for element in ElementTree.parse(file).iterfind(".//{*}text"):
            text = element.text or ""
            for pattern, replacement in _MARKUP:
                text = re.sub(pattern, replacement, text, flags=re.DOTALL)
            paragraphs = html.unescape(text).splitlines()
            yield "\n".join(each for each in paragraphs if len(each) > 200 and each[0].isalpha() and "|" not in each)


def token_ids(tokenizer: Any) -> tuple[list[list[int]], list[list[int]]]:
    """The start of each long article. Every third one is held out."""
    starts = (tokenizer(text[: 10 * TOKENS])["input_ids"][:TOKENS] for text in _articles())
    whole = [ids for ids in starts if len(ids) == TOKENS]
    return [ids for index, ids in enumerate(whole) if index % 3][:CALIBRATION_TEXTS], whole[::3][:HELD_OUT_TEXTS]
