"""`qjax check` passes a right reading and catches wrong ones. Those against transformers skip without PyTorch."""

import contextlib
import http.server
import json
import shutil
import threading

import jax
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import pytest
import safetensors.numpy
from typer.testing import CliRunner

import qjax
from qjax.cli import app
from qjax.evaluation.checking.judging import judge
from qjax.testing import check
from qjax.text.detokenizing import Detokenizer

SOURCE, TOKENS = "ct-w4a16-group128", 64


def edited(path, change):
    values = json.loads(path.read_text())
    path.write_text(json.dumps(change(values) or values))


def wrong_rope_theta(folder):
    edited(folder / "config.json", lambda config: config | {"rope_theta": 2 * config["rope_theta"]})


def wrong_window(folder):
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 32}
    edited(folder / "config.json", lambda config: config | mistral)


def dropped_scale(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.down_proj.weight_scale"][:] = 1
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


def doubled_bos(folder):
    def change(tokenizer):
        tokenizer["post_processor"]["single"].insert(0, tokenizer["post_processor"]["single"][0])

    edited(folder / "tokenizer.json", change)


def doubled_bos_in_chats(folder):
    (folder / "chat_template.jinja").write_text("{{ bos_token * 2 + messages[0].content }}")


@pytest.fixture
def faulty(zoo, tmp_path):
    def faulty(fault):
        fault(folder := shutil.copytree(zoo / SOURCE, tmp_path / "faulty", copy_function=shutil.copyfile))
        return folder

    return faulty


@pytest.fixture(scope="module")
def llm(zoo):
    with qjax.load(zoo / SOURCE, dtype="float32", max_num_seqs=1, max_model_len=TOKENS) as llm:
        yield llm


@pytest.fixture(scope="module")
def serving(llm):
    """Answers from the plain forward pass, in the form of an `owner`'s server. `change` may spoil each answer."""
    forward = jax.jit(lambda model, token_ids: jax.nn.log_softmax(model(token_ids[None])[0]))
    spell = Detokenizer(llm.tokenizer)

    def complete(body, owner):
        ids = llm.tokenizer.encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
        row = np.asarray(forward(llm.model, np.pad(ids, (0, TOKENS - len(ids)))))[len(ids) - 1]
        top = {int(i): float(row[i]) for i in np.argsort(-row)[: body["logprobs"]]}
        if owner == "llamacpp":
            listed = {"content": [{"top_logprobs": [{"id": i, "logprob": value} for i, value in top.items()]}]}
        elif body.get("return_tokens_as_token_ids"):
            listed = {"top_logprobs": [{f"token_id:{i}": value for i, value in top.items()}]}
        else:
            listed = {"top_logprobs": [{spell([i], starts_text=False): value for i, value in top.items()}]}
        return {"choices": [{"logprobs": listed}], "usage": {"prompt_tokens": len(ids)}}

    @contextlib.contextmanager
    def serving(owner="qjax", change=lambda answer: answer, key=None):
        class Handler(http.server.BaseHTTPRequestHandler):
            def send(self, route, answer):
                is_let_in = self.headers["Authorization"] == (key and f"Bearer {key}")
                self.send_response(401 if not is_let_in else 200 if self.path == f"/v1/{route}" else 404)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            def do_GET(self):
                self.send("models", {"data": [{"id": "tiny", "owned_by": owner}]})

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                self.send("completions", change(complete(body, owner)))

            def log_message(self, *_):
                pass

        with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}"
            finally:
                server.shutdown()

    return serving


@pytest.mark.parametrize(("owner", "ending"), [("qjax", ""), ("vllm", "/v1"), ("llamacpp", "/v1/")])
def test_a_right_reading_passes_in_each_servers_form(llm, serving, owner, ending):
    with serving(owner, key="k") as url:
        verdict = check(llm, against=url + ending, against_dtype="float32", api_key="k")
    assert verdict.gaps["long"].tokens == TOKENS and all(gap.tolerance == 2e-4 for gap in verdict.gaps.values())


@pytest.mark.slow
def test_the_tolerance_follows_the_roundings(llm, serving):
    with serving() as url:
        found = [check(llm, against=url, against_dtype=name).gaps["long"] for name in ("float32", "float16", None)]
    assert 5 * found[0].tolerance < found[1].tolerance < found[2].tolerance / 5 < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("fault", [wrong_rope_theta, wrong_window, dropped_scale])
def test_a_wrong_model_fails_even_against_bfloat16(faulty, serving, fault):
    with serving() as url, pytest.raises(AssertionError, match="FAIL: qjax differs from the server"):
        check(faulty(fault), against=url, tokens=TOKENS, dtype="float32")


def test_a_doubled_bos_fails_on_either_side(llm, faulty, serving):
    with serving() as url:
        assert "a chat starts with two BOS" in judge(faulty(doubled_bos_in_chats), against=url, tokens=TOKENS).reason

    def add_one(answer):
        return answer | {"usage": {"prompt_tokens": answer["usage"]["prompt_tokens"] + 1}}

    with serving(change=add_one) as url, pytest.raises(AssertionError, match="FAIL: a text is encoded differently"):
        check(llm, against=url)


def with_top(top):
    return {"change": lambda answer: answer | {"choices": [{"logprobs": top and {"top_logprobs": [top]}}]}}


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"key": "k"}, "UNKNOWN.* status 401"),
        ({"change": lambda answer: ["no"]}, "UNKNOWN.* does not answer /v1/completions as OpenAI's API does"),
        (with_top({"token_id:5": "low"}), "UNKNOWN.* as OpenAI's API does"),
        (with_top(None), "UNKNOWN.* gives log-probabilities at 0 of"),
        (with_top({"token_id:9999": -1.0}), "UNKNOWN.* has another vocabulary"),
        (with_top({"token_id:5": float("nan")}), "gap nan.*\nFAIL"),
    ],
)
def test_nothing_passes_without_figures(llm, serving, server, message):
    with serving(**server) as url, pytest.raises(AssertionError, match=message):
        check(llm, against=url, against_dtype="float32")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"against": "localhost:8000"}, "against must be 'transformers' or a URL"),
        ({"against": "http://me:secret@127.0.0.1"}, "no user"),
        ({"against": "http://127.0.0.1", "original": "a"}, "original is what transformers opens"),
        ({"against_dtype": "fp8"}, "against_dtype must be"),
        ({"api_key": "k"}, "are for a server"),
        ({"dtype": "float32"}, "loaded already"),
        ({}, "name its files as original"),
    ],
)
def test_bad_arguments(llm, arguments, message):
    with pytest.raises(ValueError, match=message):
        check(llm, **arguments)


def test_the_command_has_a_status_for_each_outcome(zoo, faulty, serving):
    def run(source, *flags):
        result = CliRunner().invoke(app, ["check", str(source), "--tokens", str(TOKENS), "--dtype", "float32", *flags])
        return result.exit_code, result.stdout

    with serving() as url:
        status, printed = run(zoo / SOURCE, "--against", url, "--against-dtype", "float32", "--json")
        assert (status, json.loads(printed)["outcome"]) == (0, "pass") and json.loads(printed)["gaps"]["long"][
            "gap"
        ] < 2e-4
        status, printed = run(faulty(doubled_bos_in_chats), "--against", url)
        assert status == 1 and "\nFAIL: " in printed
    status, printed = run(zoo / "base-opt", "--quantization", "w4a16")
    assert status == 2 and printed.startswith("UNKNOWN: transformers would run without quantization")


@pytest.fixture
def with_torch():
    for module in ("torch", "accelerate", "compressed_tensors"):
        pytest.importorskip(module)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (wrong_rope_theta, "on every text. They part at layer 0"),
        (wrong_window, "They part at layer 0"),
        (dropped_scale, "They part at layer 1"),
    ],
)
def test_transformers_names_the_first_layer_that_parts(with_torch, zoo, faulty, fault, message):
    with pytest.raises(AssertionError, match=message):
        check(faulty(fault), original=zoo / SOURCE, tokens=TOKENS, dtype="float32")


@pytest.mark.slow
def test_transformers_has_the_same_tokens(with_torch, llm, faulty):
    with pytest.raises(
        AssertionError, match=r"FAIL: a text is encoded differently: from token 1 on, .* transformers \[1,"
    ):
        check(llm, original=faulty(doubled_bos))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "outcome"),
    [
        (SOURCE, "pass"),
        ("ct-w8a8-dynamic-channel", "pass"),
        ("gguf-qwen2-q4_k_m/model.gguf", "pass"),
        ("gguf-llama3-q8_0/model.gguf", "unknown"),
        ("gguf-llama-split/model-00001-of-00002.gguf", "unknown"),
        ("fp8-block", "unknown"),
    ],
)
def test_transformers_judges_only_what_it_reads_rightly(with_torch, zoo, path, outcome):
    assert judge(zoo / path, tokens=TOKENS).outcome == outcome
