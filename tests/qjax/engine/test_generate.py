"""`generate`, `chat` and `stream` against the model's own forward pass."""

import collections

import jax
import numpy as np
import pytest

import qjax

PROMPT = "If the exception is not handled,"
CHAT = [{"role": "user", "content": "What is a class?"}]
SAMPLED = {"temperature": 1.5, "max_tokens": 12, "ignore_eos": True}


def tokens_of(completions):
    return [completion.token_ids for completion in completions]


def random_prompts(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(3, 512, length).tolist() for length in lengths]


def test_greedy_text_continues_the_prompt(llm, assert_greedy):
    out = llm.generate(PROMPT, max_tokens=70, ignore_eos=True)
    assert_greedy(llm.model, out)
    assert (len(out.token_ids), out.finish_reason, out.logprobs) == (70, "length", None)
    assert PROMPT + out.text == llm.tokenizer.decode(out.prompt_token_ids + out.token_ids, skip_special_tokens=True)


def test_more_prompts_than_fit_end_at_different_steps_and_return_in_order(llm, assert_greedy):
    prompts = random_prompts(5, 64, 1, 63, 30, 17, 50)
    common = collections.Counter(llm.generate(PROMPT, max_tokens=60).token_ids).most_common(2)
    outs = llm.generate(prompts, max_tokens=40, stop_token_ids=[token for token, _ in common])

    assert [out.prompt_token_ids for out in outs] == prompts
    assert len({len(out.token_ids) for out in outs}) > 2
    for out in outs:
        assert_greedy(llm.model, out)
    assert llm.engine.stats().free_pages == llm.engine.capacity.num_pages


def test_no_limit_means_the_rest_of_the_context(llm, assert_greedy):
    """On the way, the sequence outgrows its first page table."""
    out = llm.generate(PROMPT, max_tokens=None, ignore_eos=True)
    assert (len(out.prompt_token_ids) + len(out.token_ids), out.finish_reason) == (12 * 64, "length")
    assert_greedy(llm.model, out)


def test_arrays_are_prompts(llm):
    prompts = np.array(random_prompts(6, 6))
    expected = llm.generate(prompts.tolist(), max_tokens=3)
    assert llm.generate(prompts, max_tokens=np.int64(3)) == llm.generate(list(prompts), max_tokens=3) == expected
    assert qjax.generate(llm, jax.numpy.asarray(prompts[0]), max_tokens=3) == expected[0]


@pytest.mark.parametrize("num_top", [0, 3, 600])
def test_logprobs_are_the_models_own(llm, reference_logits, num_top):
    out = llm.generate(PROMPT, logprobs=num_top, seed=0, top_k=50, repetition_penalty=1.5, **SAMPLED)
    expected = np.asarray(jax.nn.log_softmax(reference_logits(llm.model, out)))
    for token, reported, row in zip(out.token_ids, out.logprobs, expected, strict=True):
        assert set(reported) == {token, *np.argsort(-row)[:num_top].tolist()}
        np.testing.assert_allclose(list(reported.values()), row[list(reported)], atol=1e-3)


def test_bias_and_penalties(llm, reference_logits):
    bias = {300: 4.0, 301: -100.0}
    penalties = {"repetition_penalty": 1.3, "presence_penalty": -3.0, "frequency_penalty": 0.7, "logit_bias": bias}
    for out in llm.generate([PROMPT, "A class", "Return a"], max_tokens=40, ignore_eos=True, **penalties):
        for step, logits in enumerate(reference_logits(llm.model, out)):
            logits[list(bias)] += list(bias.values())
            for token in {*out.prompt_token_ids, *out.token_ids[:step]}:
                logits[token] *= 1 / 1.3 if logits[token] > 0 else 1.3
            for token, count in collections.Counter(out.token_ids[:step]).items():
                logits[token] -= -3.0 + 0.7 * count
            assert out.token_ids[step] == logits.argmax()


def test_samples_follow_the_filtered_distribution(llm, reference_logits):
    outs = llm.generate(PROMPT, n=400, max_tokens=1, temperature=2.0, top_k=4, seed=0)
    logits = reference_logits(llm.model, outs[0])[0]
    weights = np.where(logits >= np.sort(logits)[-4], np.exp(logits / 2), 0)
    expected = 400 * weights / weights.sum()
    assert np.all(np.abs(np.bincount(np.ravel(tokens_of(outs)), minlength=512) - expected) <= 4 * np.sqrt(expected))


def test_a_seed_fixes_each_sample_of_each_prompt(llm):
    first, second = llm.generate([PROMPT, PROMPT], n=2, seed=7, **SAMPLED)
    assert len({tuple(tokens) for tokens in tokens_of(first + second)}) == 4
    assert llm.generate(PROMPT, seed=7, **SAMPLED) == first[0]
    assert llm.generate([PROMPT, PROMPT], seed=7, **SAMPLED) == [first[0], second[0]]
    assert llm.generate(PROMPT, **SAMPLED) != llm.generate(PROMPT, **SAMPLED)


def test_a_list_of_seeds_gives_each_prompt_what_it_gets_alone(llm):
    prompts, seeds = [PROMPT, "A class", PROMPT], [3, -4, 2**70]
    alone = [llm.generate(prompt, seed=seed, **SAMPLED) for prompt, seed in zip(prompts, seeds, strict=True)]
    assert llm.generate(prompts, seed=seeds, **SAMPLED) == alone


def test_every_option_takes_a_value_for_each_prompt(llm):
    own = [
        {"temperature": 0, "max_tokens": 9, "stop": ["e"], "stop_token_ids": None, "logit_bias": {300: 3.0}},
        {"temperature": 1.5, "max_tokens": 5, "stop": None, "stop_token_ids": [7, 8], "logit_bias": None},
        {"temperature": 0.5, "max_tokens": 7, "stop": "a", "stop_token_ids": [], "logit_bias": {7: 99}},
    ]
    lists = {name: [each[name] for each in own] for name in own[0]} | {"top_k": np.array([5, 5, 5]), "seed": [1] * 3}
    assert llm.generate([PROMPT] * 3, **lists) == [llm.generate(PROMPT, top_k=5, seed=1, **each) for each in own]
    first, second = llm.generate([PROMPT] * 2, stop=["e", "a"], stop_token_ids=[7, 8], max_tokens=9)
    assert first == second
    chats = [CHAT, [*CHAT, {"role": "assistant", "content": "It"}]]
    alone = [llm.chat(chats[0], max_tokens=2), llm.chat(chats[1], max_tokens=3, continue_final_message=True)]
    assert llm.chat(chats, max_tokens=[2, 3], continue_final_message=[False, True]) == alone


def test_other_servers_spellings_of_off_and_of_greedy(llm):
    assert llm.generate(PROMPT, top_k=-1, seed=0, **SAMPLED) == llm.generate(PROMPT, top_k=0, seed=0, **SAMPLED)
    assert llm.generate(PROMPT, top_p=0, **SAMPLED) == llm.generate(PROMPT, **SAMPLED | {"temperature": 0})
    (request,) = llm._builder.build([[1, 5]], 1, {"max_tokens": -1})
    assert request.max_tokens == 768 - 2


def test_no_prompts_give_no_results(llm):
    assert llm.generate([]) == llm.generate([], n=2, seed=[]) == llm.chat([]) == llm.score([]) == []


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("min_new_tokens", "Did you mean 'min_tokens'"),
        ("max_length", "Did you mean 'max_tokens'"),
        ("temprature", "Did you mean 'temperature'"),
        ("max_p", "The options are"),
        ("top_a", "The options are"),
        ("length_penalty", "The options are"),
        ("prompt_logprobs", "The options are"),
    ],
)
def test_a_hint_never_names_an_option_that_means_something_else(llm, name, hint):
    with pytest.raises(TypeError, match=hint):
        llm.generate(PROMPT, **{name: 1})


def test_a_huge_prompt_is_refused_after_its_start(llm, monkeypatch):
    lengths, encode, huge = [], llm.tokenizer.encode, "a <s> b " * 2**17
    monkeypatch.setattr(llm.tokenizer, "encode", lambda text, **more: lengths.append(len(text)) or encode(text, **more))
    for call, prompt in ((llm.generate, huge), (llm.score, huge), (llm.chat, [{"role": "user", "content": huge}])):
        with pytest.raises(ValueError, match="more than 768 tokens, but max_model_len=768"):
            call(prompt)
    assert sum(lengths) < len(huge) / 8


def test_the_end_token_is_in_the_ids_but_not_in_the_text(llm):
    forced = {"logit_bias": {llm.tokenizer.eos_token_id: 100}, "max_tokens": 2, "skip_special_tokens": False}
    out = llm.generate(PROMPT, **forced)
    assert (out.token_ids, out.text, out.finish_reason) == ([2], "", "stop")
    out = llm.generate(PROMPT, ignore_eos=True, **forced)
    assert (out.token_ids, out.text, out.finish_reason) == ([2, 2], "</s></s>", "length")


def test_a_stop_string_ends_the_text_and_the_stream(llm):
    whole = llm.generate(PROMPT, max_tokens=30)
    stop = whole.text[14:21]
    out = llm.generate(PROMPT, max_tokens=30, stop=stop, logprobs=1)
    assert (out.text, out.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert stop in llm.tokenizer.decode(out.token_ids) and stop not in llm.tokenizer.decode(out.token_ids[:-1])

    pieces = list(llm.stream(PROMPT, max_tokens=30, stop=[stop], logprobs=1))
    assert "".join(piece.text for piece in pieces) == out.text
    assert [token for piece in pieces for token in piece.token_ids] == out.token_ids
    assert [step for piece in pieces for step in piece.logprobs] == out.logprobs
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["stop"]


def test_the_bos_is_never_doubled(llm):
    def count(prompt, **options):
        return llm.generate(prompt, max_tokens=1, **options).prompt_token_ids.count(llm.tokenizer.bos_token_id)

    assert [count("A"), count("<s>A")] == [1, 1]
    assert [count("A", add_special_tokens=False), count("<s>A", add_special_tokens=False)] == [0, 1]


def test_chat_goes_through_the_template(llm, assert_greedy):
    out = llm.chat(CHAT, max_tokens=8)
    assert out.prompt_token_ids == llm.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert_greedy(llm.model, out)
    assert out.text == llm.tokenizer.decode(out.token_ids, skip_special_tokens=True)
    assert llm.chat([CHAT, CHAT], n=1, max_tokens=8) == [[out], [out]]
    assert "".join(piece.text for piece in llm.stream(CHAT, max_tokens=8)) == out.text

    template = "{{ greeting }} {{ messages[0].content }}"
    out = llm.chat(CHAT, chat_template=template, chat_template_kwargs={"greeting": "Hi"}, max_tokens=1)
    assert llm.tokenizer.decode(out.prompt_token_ids) == "Hi What is a class?"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "The prompt is empty"),
        ([[]], {}, "The prompt is empty"),
        (["A", []], {}, "Prompt 1 is empty"),
        (None, {}, "must be text or a list of token ids"),
        (b"A", {}, "must be text or a list of token ids"),
        (CHAT, {}, "llm.chat"),
        ("A\ud800", {}, "lone surrogate at index 1"),
        ([1, 512], {}, "Token id 512 in the prompt is out of range"),
        ([1, -1], {}, "Token id -1"),
        ([1, 2.0], {}, "must be an integer"),
        ([1] * 768, {}, "768 tokens, but max_model_len=768"),
        ("A", {"temperature": float("nan")}, "temperature must be a finite number"),
        ("A", {"temperature": -1}, "temperature must be at least 0"),
        ("A", {"temperature": "hot"}, "temperature must be a finite number"),
        ("A", {"top_k": 0.5}, "top_k must be an integer"),
        ("A", {"top_k": -2}, "top_k must be at least -1"),
        ("A", {"top_p": -0.1}, "top_p must be at least 0"),
        ("A", {"min_tokens": 257}, "min_tokens must be at most max_tokens=256"),
        ("A", {"continue_final_message": True}, "needs a list of messages"),
        (["A", "B"], {"top_p": [1, 1, 1]}, "top_p must have one entry for each prompt: got 3 for 2"),
        (["A", "B"], {"stop": [["a"]]}, "stop must have one entry for each prompt"),
        (["A", "B"], {"temperature": [0, "hot"]}, "temperature must be a finite number, got 'hot'"),
        ("A", {"min_p": 2}, "min_p must be at most 1"),
        ("A", {"repetition_penalty": 0}, "repetition_penalty must be above 0"),
        ("A", {"presence_penalty": float("inf")}, "presence_penalty must be a finite number"),
        ("A", {"logit_bias": {512: 1}}, "Token id 512 in logit_bias"),
        ("A", {"logit_bias": {5: float("nan")}}, r"logit_bias\[5\]"),
        ("A", {"max_tokens": 0}, "max_tokens must be at least 1"),
        ("A", {"max_tokens": True}, "max_tokens must be an integer"),
        ("A", {"n": 0}, "n must be at least 1"),
        ("A", {"logprobs": -1}, "logprobs must be at least 0"),
        ("A", {"seed": [1, 2]}, "one entry for each prompt"),
        ("A", {"stop": [""]}, "stop must be a non-empty string"),
        ("A", {"stop_token_ids": 2}, "stop_token_ids must be a list"),
        ("A", {"ignore_eos": "no"}, "ignore_eos must be True or False"),
    ],
)
def test_bad_arguments_are_named(llm, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(prompt, **options)


def test_bad_chats_and_streams_are_refused_at_the_call(llm):
    with pytest.raises(TypeError, match=r"Unknown option 'max_new_tokens'\. Did you mean 'max_tokens'"):
        llm.stream(PROMPT, max_new_tokens=3)
    with pytest.raises(ValueError, match="one completion of one prompt"):
        llm.stream([PROMPT, PROMPT])
    for messages in ("Hello", [[]]):
        with pytest.raises(ValueError, match="messages must be"):
            llm.chat(messages)
    with pytest.raises(ValueError, match="roles must alternate"):
        llm.chat(CHAT, chat_template="{{ raise_exception('roles must alternate') }}")
