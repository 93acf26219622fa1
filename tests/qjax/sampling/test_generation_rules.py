"""What `generation_config.json` and a GGUF's `general.sampling.*` do to the choice of tokens."""

import json
import re
import shutil

import numpy as np
import pytest

import qjax
from checkpoints_convert import GenerationDefaults, load_checkpoint, load_tokenizer
from checkpoints_convert.files.settings import Settings
from checkpoints_convert.formats.common.generation import (
    read_generation,
    read_generation_defaults,
    read_gguf_generation,
    write_generation,
)
from qjax.engine.request_builder import RequestBuilder


def saved_and_read(defaults):
    assert read_generation(Settings(json.loads(json.dumps(write_generation(defaults))), "saved")) == defaults
    return defaults


def from_json(**settings):
    config = Settings({"eos_token_id": 2}, "config.json")
    return saved_and_read(read_generation_defaults(config, Settings(settings, "generation_config.json"), 512))


def from_gguf(**settings):
    metadata = Settings({f"general.sampling.{key}": value for key, value in settings.items()}, "model.gguf")
    return saved_and_read(read_gguf_generation(metadata, (2,)))


@pytest.fixture(scope="module")
def request_for(zoo):
    tokenizer = load_tokenizer(zoo / "ct-w4a16-group128")

    def request_for(defaults, prompt=(5,), **options):
        return RequestBuilder(tokenizer, defaults, vocab_size=512, max_model_len=99).build([prompt], 1, options)[0]

    return request_for


def banned(request):
    bits = np.unpackbits(request.constraint.allowed().view(np.uint8), bitorder="little")
    return np.flatnonzero(bits == 0).tolist()


# The bans before each of the tokens 7, 5, 6, 7 and after the last, behind the prompt 5, 6. They are those of the logits
# processors in transformers 5.27.
BANS = [
    ({"begin_suppress_tokens": [3, 4]}, [[3, 4], [], [], [], []]),
    ({"bad_words_ids": [[2], [9], [6, 8], [5, 6, 7, 4], [1, 5, 6, 3]]}, [[8, 9], [4, 9], [9], [8, 9], [4, 9]]),
    ({"no_repeat_ngram_size": 1}, [[5, 6], [5, 6, 7], [5, 6, 7], [5, 6, 7], [5, 6, 7]]),
    ({"no_repeat_ngram_size": 2}, [[], [], [6], [7], [5]]),
    ({"no_repeat_ngram_size": 3, "suppress_tokens": [1, 999]}, [[1], [1], [1], [1, 7], [1, 5]]),
    ({"no_repeat_ngram_size": 9}, [[], [], [], [], []]),
]


@pytest.mark.parametrize(("settings", "expected"), BANS)
def test_bans_follow_the_prompt_and_the_completion(request_for, settings, expected):
    request = request_for(from_json(**settings), [5, 6])
    found = [banned(request)]
    for token_id in (7, 5, 6, 7):
        request.constraint.advance(token_id)
        found.append(banned(request))
    assert found == expected


def test_a_grammar_and_bans_hold_together_unless_nothing_is_left(request_for):
    schema = {"enum": [1, 7]}
    free = sorted({*range(512)} - {*banned(request_for(from_json(), response_format=schema))})
    for suppressed, expected in ((free[:1], free[1:]), (free, free)):
        request = request_for(from_json(suppress_tokens=suppressed), response_format=schema)
        assert sorted({*range(512)} - {*banned(request)}) == expected


def test_penalties_and_endings_are_defaults(request_for):
    defaults = from_json(presence_penalty=1.5, min_length=4, stop_strings="the")
    request = request_for(defaults)
    assert (request.sampling.presence_penalty, request.min_tokens) == (1.5, 3)
    assert request_for(defaults, presence_penalty=0).sampling.presence_penalty == 0
    assert request_for(from_json(min_new_tokens=6, min_length=4)).min_tokens == 6
    the = request_for(defaults, "the", add_special_tokens=False).prompt_token_ids
    for stop, reason in ((None, "stop"), ([], None)):
        request = request_for(defaults, min_tokens=0, stop=stop)
        for token_id in the:
            request.append(token_id)
        assert request.finish_reason == reason


@pytest.mark.parametrize(
    ("defaults", "named", "also_greedy"),
    [
        (from_json(num_beams=4), "num_beams=4", True),
        (from_json(sequence_bias=[[[5], -2.0]]), "sequence_bias=", True),
        (from_json(bad_words_ids=[5]), r"bad_words_ids=\[5\]", True),
        (from_json(typical_p=0.9), "typical_p=0.9", False),
        (from_gguf(mirostat=2), "mirostat=2", False),
        (from_gguf(xtc_probability=0.5), "xtc_probability=0.5", False),
        (from_gguf(penalty_repeat=1.1, penalty_last_n=64), "penalty_last_n=64", True),
        (from_gguf(temp=0.5, top_p=0.9, sequence="top_p;temperature"), "sequence=", False),
    ],
)
def test_what_cannot_be_followed_is_refused_where_it_would_count(request_for, defaults, named, also_greedy):
    for temperature in (1, 0) if also_greedy else (1,):
        with pytest.raises(ValueError, match=f"{named}.*generation_config=None"):
            request_for(defaults, temperature=temperature)
    if not also_greedy:
        assert request_for(defaults, temperature=0).constraint is None


def test_every_key_of_transformers_is_accounted_for():
    from transformers import GenerationConfig

    assert from_json(**GenerationConfig._get_default_generation_params()) == GenerationDefaults(
        (2,), top_k=50, top_p=1, repetition_penalty=1
    )
    read = {"do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "eos_token_id"}
    idle = {key for key in GenerationConfig().to_dict().keys() - read if from_json(**{key: 3}) == from_json()}
    lengths_and_beams = "max_|early_stopping|length_penalty|num_beam_groups|diversity_penalty|num_return_sequences"
    drafts = "assistant|lookbehind|prompt_lookup|use_mtp|speculation"
    running = "cache|compile|output_|return_dict|batching|low_memory|prefill|renormalize|remove_invalid"
    labels = "^(pad|bos|decoder_start)_token_id|^_|transformers_version"
    assert [key for key in idle if not re.search(f"{lengths_and_beams}|{drafts}|{running}|{labels}", key)] == []


def test_a_ggufs_settings():
    settings = {"temp": float(np.float32(0.7)), "top_k": 20, "top_p": 0.8, "min_p": 0.0, "penalty_repeat": 1.05}
    idle = {"mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.0, "sequence": "penalties;top_k;temperature;top_p"}
    assert from_gguf(**settings, **idle, penalty_last_n=-1) == GenerationDefaults((2,), 0.7, 20, 0.8, 0.0, 1.05)
    assert from_gguf(temp=-1.0, top_k=-1, penalty_repeat=1.1, penalty_last_n=0) == GenerationDefaults((2,), 0, 0)


def test_a_model_follows_its_rules_and_keeps_them_when_saved(zoo, tmp_path):
    folder = shutil.copytree(zoo / "ct-w4a16-group128", tmp_path / "model")
    (folder / "generation_config.json").write_text('{"suppress_tokens": [300], "bad_words_ids": [[301]]}')
    options = {"logit_bias": {300: 400, 301: 300, 302: 200, 303: 100}, "max_tokens": 3}
    llm = qjax.load(folder, dtype="float32", max_num_seqs=1, max_model_len=64)
    assert llm.generate([5], **options).token_ids == [302, 302, 302]
    llm.save(tmp_path / "saved")
    assert load_checkpoint(tmp_path / "saved").generation == load_checkpoint(folder).generation

    (folder / "generation_config.json").write_text('{"begin_suppress_tokens": [300], "bad_words_ids": [[300, 300]]}')
    builder = RequestBuilder(llm.tokenizer, load_checkpoint(folder).generation, vocab_size=512, max_model_len=64)
    assert llm.engine.complete(builder.build([[5]], 1, options))[0].token_ids == [301, 300, 301]
