"""The two checks of `qjax.testing`, as the rows apply them."""

import warnings

from qjax.testing import check_logprobs_close, greedy_outputs


def check_greedy(outputs, expected):
    with warnings.catch_warnings():
        # Near ties are common, and stored references have no text.
        warnings.filterwarnings("ignore", r"prompt \d+")
        check_logprobs_close(outputs_0_lst=outputs, outputs_1_lst=expected, name_0="qjax", name_1="the reference")


def check_generates(llm, expected):
    """`llm` continues the same prompts for as many tokens, and lists as many at each step."""
    prompts = [output.prompt_token_ids for output in expected]
    max_tokens = max(len(output.token_ids) for output in expected)
    outputs = greedy_outputs(llm, prompts, max_tokens=max_tokens, num_logprobs=len(expected[0].logprobs[0]))
    check_greedy(outputs, expected)
