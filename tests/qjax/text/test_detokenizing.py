import random

import pytest

from checkpoints_convert import load_tokenizer
from qjax.text.detokenizing import Detokenizer, TextStream

TEXT = "Hello  world! It's 12345 café\n\n\t日本語 🙂 x+=1; "


@pytest.fixture(scope="module")
def byte_level(zoo):
    return load_tokenizer(zoo / "ct-kv-scales-matter")


@pytest.fixture(scope="module")
def sentencepiece(zoo):
    return load_tokenizer(zoo / "ct-w4a16-group128")


@pytest.fixture(params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def pieces(detokenizer, token_ids, stop=(), starts_text=True, skipped=frozenset()):
    stream = TextStream(detokenizer, stop, skipped=skipped, starts_text=starts_text)
    return [*(stream.push(token_id) for token_id in token_ids if not stream.stopped), stream.finish()]


def test_pieces_are_whole_characters_that_add_up_to_the_text(tokenizer):
    streamed = pieces(Detokenizer(tokenizer), tokenizer.encode(TEXT, add_special_tokens=False))
    assert "".join(streamed) == TEXT
    assert {"日", "🙂"} <= set(streamed)


def test_a_continuation_keeps_its_leading_space(sentencepiece):
    token_ids = sentencepiece.encode("the end", add_special_tokens=False)
    assert "".join(pieces(Detokenizer(sentencepiece), token_ids, starts_text=False)) == " the end"


def test_random_tokens_decode_as_they_do_all_at_once(byte_level):
    rng, detokenizer = random.Random(0), Detokenizer(byte_level)
    high_bytes = [i for i in range(256) if byte_level.decode([i]) == "\ufffd"]
    for choices in [range(512), high_bytes] * 50:
        token_ids = rng.choices(choices, k=40)
        expected = byte_level.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert "".join(pieces(detokenizer, token_ids, skipped=detokenizer.special_ids())) == expected


def test_a_run_of_invalid_bytes_is_decoded_a_few_tokens_at_a_time(tokenizer):
    detokenizer, lengths = Detokenizer(tokenizer), []

    def measured(token_ids, starts_text):
        lengths.append(len(token_ids))
        return detokenizer(token_ids, starts_text)

    last_byte = tokenizer.encode("🙂", add_special_tokens=False)[-1]
    assert "".join(pieces(measured, [last_byte] * 300)) == "\ufffd" * 300
    assert max(lengths) <= 8


def test_nothing_of_a_stop_string_is_released(tokenizer):
    detokenizer, token_ids = Detokenizer(tokenizer), tokenizer.encode(TEXT, add_special_tokens=False)
    for start in range(len(TEXT) - 3):
        stop = TEXT[start : start + 4]
        assert "".join(pieces(detokenizer, token_ids, [stop, "never"])) == TEXT[: TEXT.index(stop)]


def test_a_false_start_of_a_stop_string_is_released(tokenizer):
    token_ids = tokenizer.encode(TEXT, add_special_tokens=False)
    assert "".join(pieces(Detokenizer(tokenizer), token_ids, ["world?", "1; more"])) == TEXT
