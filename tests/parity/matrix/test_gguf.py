"""GGUF files in float16 against the unquantized model, over 32 tokens of chats and the top 5."""

import functools
import shutil

import jax
import pytest

from qjax.testing import greedy_outputs
from tests.parity.matrix import llama_cpp
from tests.parity.matrix.checks import check_greedy
from tests.parity.matrix.gguf_writer import write_llama_gguf
from tests.parity.matrix.prompts import CHATS
from tests.parity.matrix.sources import SMOLLM2, load, locate, row

TINYLLAMA, QWEN2 = "TinyLlama/TinyLlama-1.1B-Chat-v1.0", "Qwen/Qwen2-1.5B-Instruct"
REAL_TOLERANCE = 0.6
# The unquantized model, and a tolerance. For the small files it is twice the loss that their references measured.
ORIGINALS = {
    "gguf-llama-q4_k_m": ("base-llama", 0.26),
    "gguf-llama-iq4_xs": ("base-llama", 0.28),
    "gguf-qwen2-q4_k_m": ("base-qwen2", 0.12),
    "gguf-qwen2-iq4_xs": ("base-qwen2", 0.15),
    "TheBloke/TinyLlama-1.1B-Chat-v1.0-GGUF:Q4_K_M": (TINYLLAMA, REAL_TOLERANCE),
    "duyntnet/TinyLlama-1.1B-Chat-v1.0-imatrix-GGUF:IQ4_XS": (TINYLLAMA, REAL_TOLERANCE),
    "Qwen/Qwen2-1.5B-Instruct-GGUF:Q4_K_M": (QWEN2, REAL_TOLERANCE),
    "legraphista/Qwen2-1.5B-Instruct-IMat-GGUF:IQ4_XS": (QWEN2, REAL_TOLERANCE),
}
SAMPLE = {("gguf-qwen2-q4_k_m", 1), ("gguf-qwen2-iq4_xs", 2)}


def answers(source, **options):
    with load(source, dtype="half", **options) as llm:
        return greedy_outputs(llm, CHATS, max_tokens=32, num_logprobs=5)


@functools.cache
def continuations(source, prompts):
    with load(source, dtype="half") as llm:
        return greedy_outputs(llm, prompts, max_tokens=32, num_logprobs=5)


def prompts_of(outputs):
    return tuple(tuple(output.prompt_token_ids) for output in outputs)


@pytest.mark.parametrize(
    ("name", "devices"), [row(name, count, sampled=(name, count) in SAMPLE) for name in ORIGINALS for count in (1, 2)]
)
def test_gguf(name, devices, teacher_forced):
    if jax.device_count() < devices:
        pytest.skip(f"tensor_parallel_size={devices} needs {devices} devices")
    original_name, tolerance = ORIGINALS[name]
    source, original = locate(name), locate(original_name)
    outputs = answers(source, tensor_parallel_size=devices)
    with load(original, dtype="half") as llm:
        teacher_forced(llm, outputs, tolerance)
    # Both get the same ids: llama.cpp's SentencePiece puts a space after a control token, and the original does not.
    check_greedy(outputs, continuations(original, prompts_of(outputs)))


@pytest.fixture(scope="module")
def smollm2_q4_k_m(tmp_path_factory):
    llama_cpp.require_programs()
    unquantized = tmp_path_factory.mktemp("smollm2") / "F16.gguf"
    write_llama_gguf(locate(SMOLLM2), unquantized, pre_tokenizer="smollm")
    yield llama_cpp.quantize(unquantized, "Q4_K_M")
    shutil.rmtree(unquantized.parent)


@pytest.fixture(scope="module")
def smollm2_answers(smollm2_q4_k_m):
    return answers(smollm2_q4_k_m)


@pytest.mark.hub
def test_smollm2_gguf_against_the_original(smollm2_answers, teacher_forced):
    with load(SMOLLM2, dtype="half") as llm:
        teacher_forced(llm, smollm2_answers, REAL_TOLERANCE)


@pytest.mark.hub
@pytest.mark.xfail(raises=AssertionError, reason="the file starts its story outside the top 5, in llama.cpp too")
def test_smollm2_gguf_stays_in_the_top_5(smollm2_answers):
    check_greedy(smollm2_answers, continuations(SMOLLM2, prompts_of(smollm2_answers)))


@pytest.mark.hub
def test_smollm2_gguf_against_llama_cpp(smollm2_q4_k_m, smollm2_answers, teacher_forced):
    """llama.cpp rounds activations to 8 bits for a quantized product, and qjax does not."""
    expected = llama_cpp.greedy_outputs(smollm2_q4_k_m, CHATS, max_tokens=32, num_logprobs=5)
    assert prompts_of(smollm2_answers) == prompts_of(expected)
    check_greedy(smollm2_answers, expected)
    with load(smollm2_q4_k_m, dtype="half") as llm:
        teacher_forced(llm, expected, 0.15)


@pytest.mark.hub
def test_smollm2_gguf_against_llama_cpp_in_float32(smollm2_q4_k_m, teacher_forced):
    """With the file expanded by llama.cpp to float32, neither engine rounds anything."""
    expanded = llama_cpp.quantize(smollm2_q4_k_m, "F32")
    expected = llama_cpp.greedy_outputs(expanded, CHATS, max_tokens=32, num_logprobs=5)
    with load(smollm2_q4_k_m, dtype="float32") as llm:
        teacher_forced(llm, expected, 2e-4)
