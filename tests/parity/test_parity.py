"""Each checkpoint of an index against its reference's log-probabilities and token ids.

A tolerance bounds the mean over every position, so each route gives `[rows, positions, vocabulary]` in full.
"""

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert import load_checkpoint, load_tokenizer
from pallas_kernels import PAGE_SIZE, pages_for
from qjax.model import Decoder
from qjax.model.batch import Batch
from qjax.model.sharding import possible_counts

GENERATED_LOGPROBS = 20
step = jax.jit(Decoder.step)


def load(case, dtype, backend, devices):
    return qjax.load(
        case["path"],
        dtype=dtype,
        backend=backend,
        tensor_parallel_size=devices,
        quantization=case.get("quantize_on_load"),
        kv_cache_dtype="fp8" if case.get("kv_cache") == "fp8" else "model",
        quantization_param_path=case["kv_scales_file"],
        generation_config=None,
        max_num_seqs=4,
        draft=None,
        kv_cache_bytes=2**24,  # parallel workers share one card
        progress=False,
    )


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def through_model(model, token_ids):
    return log_softmax(jax.jit(lambda model, token_ids: model(token_ids))(model, token_ids))


def through_cache(model, token_ids, prompt_lengths):
    """By a prefill of every length, and by decoding from the prompts onward with the reference's tokens."""
    batch, width = token_ids.shape
    rows, pages = np.arange(batch), pages_for(width)
    tables = tables_of(model, np.arange(batch * pages, 0, -1, dtype=np.int32).reshape(batch, pages))
    empty, index = empty_state(model, batch * pages + 1), np.arange(pages * PAGE_SIZE)

    def prefill_to(lengths):
        # Later tokens are hidden, or a prefill could store what decoding should.
        is_real = index < lengths[:, None]
        padded = np.pad(token_ids, ((0, 0), (0, len(index) - width))) * is_real
        wanted = rows * len(index) + lengths - 1
        return step(model, Batch(padded, np.where(is_real, index, -1), tables=tables, wanted=wanted), empty)

    logits, state = prefill_to(prompt_lengths)
    prefilled = np.zeros((batch, width, logits.shape[-1]))
    for shift in range(width):
        lengths = (prompt_lengths + shift) % width + 1
        prefilled[rows, lengths - 1] = prefill_to(lengths)[0]

    decoded, places = prefilled.copy(), prompt_lengths - 1
    while (is_real := (places := places + 1) < width).any():
        positions = np.where(is_real, places, -1)
        logits, state = step(model, Batch(token_ids[rows, positions, None], positions[:, None], tables=tables), state)
        decoded[is_real, places[is_real]] = np.asarray(logits)[is_real]
    return log_softmax(prefilled), log_softmax(decoded)


def one_token_at_a_time(model, token_ids):
    """Each row alone, from its first token on. A batch of one has kernels of its own."""
    pages, logits = pages_for(token_ids.shape[1]), []
    state, tables = empty_state(model, pages), tables_of(model, np.arange(pages, dtype=np.int32)[None])
    for (_, position), token in np.ndenumerate(token_ids):
        row, state = step(model, Batch(np.int32([[token]]), np.int32([[position]]), tables=tables), state)
        logits.append(row)
    return log_softmax(np.concatenate(logits).reshape(*token_ids.shape, -1))


def tables_of(model, pages):
    """A row's recurrent state stays in one slot."""
    return tuple(pages[:, :1] if pool.recurrent else pages for pool in model.pools)


def empty_state(model, pages):
    types = model.state_types([pages] * len(model.pools))
    return jax.tree.map(lambda each: jax.device_put(np.zeros(each.shape, each.dtype), each.sharding), types)


def through_generate(llm, token_ids):
    """Greedy runs, each restarted from the reference's tokens where it leaves them."""
    batch, width = token_ids.shape
    logprobs = np.empty((batch, width, llm.summary().config.vocab_size))
    known = [0] * batch
    while min(known) < width:
        prompts = [row[: count + 1].tolist() for row, count in zip(token_ids, known, strict=True)]
        outputs = llm.generate(prompts, max_tokens=8, temperature=0, ignore_eos=True, logprobs=GENERATED_LOGPROBS)
        for row, output in enumerate(outputs):
            for token, top in zip(output.token_ids, output.logprobs, strict=True):
                if known[row] == width:
                    break
                logprobs[row, known[row]] = min(top.values())  # no unlisted token is likelier
                logprobs[row, known[row], list(top)] = list(top.values())
                known[row] += 1
                if known[row] < width and token != token_ids[row, known[row]]:
                    break
    return logprobs


def mean_gap(logprobs, expected):
    return float(abs(np.take_along_axis(logprobs, expected["top_ids"], -1) - expected["top_logprobs"]).mean())


def assert_kernels_in_use(summary):
    """Some tiny models have experts or a latent of a size that no published one has, and that no kernel takes."""
    reasons = [layer.reason for layer in summary.layers.values() if layer.weights and layer.kernel == "xla"]
    assert not [each for each in reasons if "experts of a multiple of 64 rows" not in each]
    assert summary.attention["decode"] != "xla" or "takes latent keys and values of" in str(summary)


def test_logprobs(case, dtype, backend, on_hopper, record_property, pytestconfig):
    expected = np.load(case["expected"])
    token_ids, prompt_lengths = (expected[key].astype(np.int32) for key in ("input_ids", "prompt_lengths"))
    with load(case, dtype, backend, pytestconfig.getoption("tensor_parallel_size")) as llm:
        summary, on_kernels = llm.summary(), on_hopper and backend != "xla" and dtype != "float32"
        routes = {"model": through_model(llm.model, token_ids)}
        routes["prefill"], routes["decode"] = through_cache(llm.model, token_ids, prompt_lengths)
        if on_kernels:
            routes["alone"] = one_token_at_a_time(llm.model, token_ids)
        # The engine compiles its own steps, and knows nothing of schemes.
        if case["first_of_its_kind"]:
            routes["generate"] = through_generate(llm, token_ids)

    tolerance = case["tolerance_float32" if dtype == "float32" else "tolerance_bf16"]
    gaps = {route: mean_gap(logprobs, expected) for route, logprobs in routes.items()}
    for route, gap in gaps.items():
        record_property("gap", (case["name"], route, gap, tolerance))
    assert all(gap <= tolerance for gap in gaps.values()), f"gaps {gaps} against a tolerance of {tolerance}"
    if on_kernels:
        assert_kernels_in_use(summary)


def test_a_long_prompt_twice_through_the_engine(long_case, dtype, backend, record_property, pytestconfig):
    expected = np.load(long_case["expected"])
    tolerance = long_case["tolerance_float32" if dtype == "float32" else "tolerance_bf16"]
    prompt, top_ids, top = (expected[f"long_{key}"] for key in ("prompt", "top_ids", "top_logprobs"))
    with load(long_case, dtype, backend, pytestconfig.getoption("tensor_parallel_size")) as llm:
        options = {"logprobs": llm.model.num_tokens, "temperature": 0, "ignore_eos": True}
        for route in ("long", "reused"):
            found = []
            while (done := len(found)) < len(top):  # where a near tie falls the other way, go on from the reference's
                assert not done or tolerance > 1e-3
                (out,) = llm.generate(
                    [[*prompt.tolist(), *top_ids[:done, 0].tolist()]], max_tokens=len(top) - done, **options
                )
                steps = 1 + np.cumprod(out.token_ids == top_ids[done:, 0])[:-1].sum()
                found += [[out.logprobs[step][token] for token in top_ids[done + step]] for step in range(steps)]
            gap = float(np.abs(found - top).mean())
            record_property("gap", (long_case["name"], route, gap, tolerance))
            assert gap <= tolerance
        assert llm.engine.stats().prompt_tokens_reused > len(prompt) - 2 * PAGE_SIZE


def assert_model_route_is_close(case, dtype, backend, devices, route, record_property):
    expected = np.load(case["expected"])
    with load(case, dtype, backend, devices) as llm:
        gap = mean_gap(through_model(llm.model, expected["input_ids"].astype(np.int32)), expected)
    tolerance = case["tolerance_float32" if dtype == "float32" else "tolerance_bf16"]
    record_property("gap", (case["name"], route, gap, tolerance))
    assert gap <= tolerance


def test_a_real_producers_file(produced, dtype, backend, record_property):
    """One route for every file. `--exhaustive` runs them all."""
    assert_model_route_is_close(produced, dtype, backend, 1, "model", record_property)


@pytest.mark.slow
def test_a_newer_familys_file(of_a_family, dtype, backend, record_property):
    """One route. `--checkpoints` runs them all."""
    assert_model_route_is_close(of_a_family, dtype, backend, 1, "model", record_property)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptqmodel-fp8", "gptqmodel-zero-point-0", "auto-round"])
def test_a_real_producers_larger_file(shared, name):
    """GPTQModel's references ran in float16."""
    folder, token_ids = shared / "producers" / name, np.arange(5, 29)
    with jax.default_matmul_precision("highest"), qjax.load(folder, dtype="float32", kv_cache_bytes=2**24) as llm:
        logprobs = through_model(llm.model, token_ids[None])[0, np.arange(23), token_ids[1:]]
    assert abs(logprobs - np.load(folder / "ref.npy")).mean() <= (2e-4 if name == "auto-round" else 0.02)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [2, 4])
def test_on_several_devices(case, devices, dtype, backend, record_property):
    """One route. `--tensor-parallel-size` runs them all."""
    if jax.device_count() < devices:
        pytest.skip(f"needs {devices} devices")
    if devices not in possible_counts(load_checkpoint(case["path"]).config):
        pytest.skip("the heads do not divide")
    assert_model_route_is_close(case, dtype, backend, devices, f"{devices} devices", record_property)


def test_tokenizer(case):
    if "prompts" not in case:
        pytest.skip("the case has only token ids")
    tokenizer, expected = load_tokenizer(case["path"]), np.load(case["expected"])
    for prompt, row, length in zip(case["prompts"], expected["input_ids"], expected["prompt_lengths"], strict=True):
        assert tokenizer.encode(prompt) == row[:length].tolist()
    assert tokenizer.encode(case["text"]) == case["text_ids"]
    if case.get("chat"):
        text = tokenizer.apply_chat_template(case["chat"], tokenize=False, add_generation_prompt=True)
        assert text == case["chat_text"]
        assert tokenizer.encode(text, add_special_tokens=False) == case["chat_ids"]
