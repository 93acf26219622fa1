from types import SimpleNamespace

import pytest

from qjax.testing import check_logprobs_close

pytestmark = pytest.mark.filterwarnings("error")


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
