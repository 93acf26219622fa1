import jax
import numpy as np
import pytest

import qjax


@pytest.fixture(scope="session")
def llm(zoo):
    """A Llama with a SentencePiece tokenizer. Its 12 pages and 2 places make a handful of prompts take turns."""
    page_bytes = 2 * 2 * 2 * 64 * 32 * 4
    return qjax.load(zoo / "ct-w4a16-group128", dtype="float32", max_num_seqs=2, kv_cache_bytes=12 * page_bytes)


@pytest.fixture(scope="session")
def reference_logits():
    """The logits from which each token of a completion was chosen, from one pass with no cache."""
    forward = jax.jit(lambda model, token_ids: model(token_ids))

    def reference_logits(model, completion):
        token_ids = completion.prompt_token_ids + completion.token_ids
        padded = np.pad(token_ids, (0, -len(token_ids) % 128))
        logits = np.asarray(forward(model, padded[None])[0], np.float64)
        return logits[len(completion.prompt_token_ids) - 1 : len(token_ids) - 1]

    return reference_logits


@pytest.fixture(scope="session")
def assert_greedy(reference_logits):
    def assert_greedy(model, completion):
        assert completion.token_ids == reference_logits(model, completion).argmax(axis=-1).tolist()

    return assert_greedy


@pytest.fixture
def compiles():
    """Grows by one entry for every program that XLA compiles."""
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def after_the_main_thread(monkeypatch):
    """Python's own pools then refuse all work."""
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
