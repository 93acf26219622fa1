import dataclasses
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import qjax
from qjax.testing import check_logprobs_close, check_teacher_forced, greedy_outputs
from tests.parity.matrix import references

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def output(token_ids, *tops, text="text"):
    return token_ids, text, [dict.fromkeys(top, -1.0) for top in tops]


def check(first, second):
    check_logprobs_close(outputs_0_lst=[first], outputs_1_lst=[second], name_0="ours", name_1="theirs")


def test_equal_tokens_pass_up_to_the_shorter_length():
    check(output([1, 2], [1], [2]), ([1], "text", None))


def test_a_near_tie_warns_and_ends_the_comparison():
    with pytest.warns(UserWarning, match="prompt 0, step 1"):
        check(output([1, 2, 7], [1], [2, 3], [7]), output([1, 3, 8], [1], [3, 2], [8]))


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ([2, 3], [3, 4], "ours chose 2, which is not in theirs"),
        ([2, 4], [3, 2], "theirs chose 3, which is not in ours"),
    ],
)
def test_each_token_must_be_in_the_other_top(ours, theirs, message):
    with pytest.raises(AssertionError, match=message):
        check(output([2], ours), output([3], theirs))


def test_completions_compare_with_tuples():
    completion = SimpleNamespace(token_ids=[2], text="text", logprobs=[{2: -0.1}])
    check(completion, output([2], [2]))
    with pytest.raises(AssertionError, match="theirs chose 3"):
        check(completion, output([3], [3, 2]))


def test_a_difference_needs_logprobs():
    with pytest.raises(AssertionError, match="theirs has no logprobs"):
        check(output([2], [2, 3]), ([3], "text", None))


def test_other_text_only_warns():
    with pytest.warns(UserWarning, match="texts differ"):
        check(output([1], [1], text="a"), output([1], [1], text="b"))


def test_prompt_logprobs_must_list_the_same_tokens():
    same = output([1], [1])
    check((*same, [None, {4: -1.0, 5: -2.0}]), (*same, [None, {5: -0.5, 4: -3.0}]))
    with pytest.raises(AssertionError, match="within the prompt"):
        check((*same, [None, {4: -1.0}]), (*same, [None, {5: -1.0}]))


def test_counts_and_forms_are_checked():
    with pytest.raises(AssertionError, match="ours has 1 outputs, but theirs has 0"):
        check_logprobs_close(outputs_0_lst=[output([])], outputs_1_lst=[], name_0="ours", name_1="theirs")
    with pytest.raises(ValueError, match="not 2 entries"):
        check(([1], "text"), output([1], [1]))


def test_empty_output_fails():
    with pytest.raises(AssertionError, match="prompt 0: ours has no tokens"):
        check(output([]), output([1], [1]))
    with pytest.raises(AssertionError, match="prompt 0: theirs has no tokens"):
        check(output([1], [1]), output([]))
    with pytest.raises(AssertionError, match="ours has no outputs"):
        check_logprobs_close(outputs_0_lst=[], outputs_1_lst=[], name_0="ours", name_1="theirs")


# What the zoo allows this checkpoint in bfloat16, which a GPU runs it in.
TOLERANCE = 0.026


@pytest.fixture(scope="module")
def llm(zoo, tmp_path_factory):
    """A checkpoint whose sampling defaults are far from greedy."""
    folder = shutil.copytree(zoo / "ct-w4a16-group128", tmp_path_factory.mktemp("sampling") / "model")
    defaults = {"do_sample": True, "temperature": 5.0, "top_k": 400, "top_p": 0.99, "repetition_penalty": 10.0}
    defaults |= {"presence_penalty": -20.0, "frequency_penalty": -20.0, "stop_strings": list("aeiou")}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    with qjax.load(folder, max_model_len=128, max_num_seqs=4, progress=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(zoo):
    return references.completions(np.load(zoo / "ct-w4a16-group128" / "expected.npz"), max_tokens=8)


def with_last_step(outputs, change):
    *others, last = outputs
    return [*others, dataclasses.replace(last, logprobs=[*last.logprobs[:-1], change(last.logprobs[-1])])]


def test_greedy_outputs_ignore_the_sampling_defaults(llm, expected):
    prompts = [output.prompt_token_ids for output in expected]
    for found in greedy_outputs(llm, prompts, max_tokens=8, num_logprobs=3):
        assert [len(top) for top in found.logprobs] == [3] * 8
        assert [top[token] for token, top in zip(found.token_ids, found.logprobs, strict=True)] == [
            max(top.values()) for top in found.logprobs
        ]


@pytest.mark.parametrize("prompts", ["One text", [], [5, 6], [{"role": "user", "content": "One chat"}]])
def test_greedy_outputs_take_a_list(llm, prompts):
    with pytest.raises(ValueError, match="non-empty list of prompts"):
        greedy_outputs(llm, prompts, max_tokens=1, num_logprobs=1)


def test_teacher_forcing_measures_the_mean_gap(llm, expected):
    gap = check_teacher_forced(llm, expected, tolerance=TOLERANCE)
    # One step of 32 is then off by 32.
    shifted = with_last_step(expected, lambda top: {token: value - 32 for token, value in top.items()})
    assert check_teacher_forced(llm, shifted, tolerance=2) == pytest.approx(1, abs=gap + 1e-6)
    with pytest.raises(AssertionError, match=r"tolerance is 0\.5.* at prompt 3, step 7"):
        check_teacher_forced(llm, shifted, tolerance=0.5)


def test_teacher_forcing_takes_tuples_of_any_lengths(llm, expected):
    tuples = [
        (
            each.token_ids[:count],
            "",
            [
                {token: SimpleNamespace(logprob=top[token]) for token in list(top)[: 16 - step]}
                for step, top in enumerate(each.logprobs[:count])
            ],
        )
        for each, count in zip(expected, (8, 1, 5, 8), strict=True)
    ]
    prompts = [each.prompt_token_ids for each in expected]
    check_teacher_forced(llm, tuples, tolerance=TOLERANCE, prompt_token_ids=prompts)
    with pytest.raises(ValueError, match="pass prompt_token_ids"):
        check_teacher_forced(llm, tuples, tolerance=TOLERANCE)
    with pytest.raises(ValueError, match="for each of the 4 outputs"):
        check_teacher_forced(llm, tuples, tolerance=TOLERANCE, prompt_token_ids=prompts[1:])
    with pytest.raises(ValueError, match="take 1031 positions, but the model has 1024"):
        check_teacher_forced(llm, tuples, tolerance=TOLERANCE, prompt_token_ids=[[5] * 1024] * 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda top: dict.fromkeys(top, np.nan), "differ by nan"),
        (lambda top: {}, "prompt 3: the reference needs logprobs"),
        (lambda top: {512: -1.0}, "token 512 is outside the model's vocabulary"),
    ],
)
def test_teacher_forcing_fails_on_a_broken_step(llm, expected, change, message):
    with pytest.raises(AssertionError, match=message):
        check_teacher_forced(llm, with_last_step(expected, change), tolerance=np.inf)


def test_teacher_forcing_fails_on_empty_output(llm):
    with pytest.raises(AssertionError, match="has no outputs"):
        check_teacher_forced(llm, [], tolerance=1)
    with pytest.raises(AssertionError, match="has no tokens"):
        check_teacher_forced(llm, [output([])], tolerance=1, prompt_token_ids=[[5]])
