"""The spellings with which models set reasoning and tool calls apart from their answer."""

from typing import Literal

# "open" if a prompt ends inside `<think>`, and "possible" if the model may start with one.
Reasoning = Literal["open", "possible", "none"]

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

REASONING = (THINK_OPEN, THINK_CLOSE)
CALLS = (CALL_OPEN, CALL_CLOSE, PYTHON_TAG)
