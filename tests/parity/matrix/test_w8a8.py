"""int8 weights and activations in bfloat16 against `transformers`, over 32 tokens and the top 10."""

import pytest

from tests.parity.matrix import references
from tests.parity.matrix.checks import check_generates
from tests.parity.matrix.sources import is_on_hub, load, locate, row


@pytest.mark.parametrize("name", [row("ct-w8a8-dynamic-channel"), row("neuralmagic/Llama-3.2-1B-quantized.w8a8")])
def test_w8a8(name, teacher_forced):
    source = locate(name)
    if is_on_hub(name):
        pytest.importorskip("compressed_tensors", reason="transformers needs compressed-tensors for this checkpoint")
        reference = references.live(source, max_tokens=32, dtype="bfloat16")
    else:
        reference = references.stored("w8a8")
    expected = references.completions(reference, max_tokens=32)
    with load(source, dtype="bfloat16") as llm:
        teacher_forced(llm, expected, references.tolerance(reference, llm))
        check_generates(llm, expected)
