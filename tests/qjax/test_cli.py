import inspect
import io
import json
import socket
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert.synthetic import FORMATS
from qjax import cli
from qjax.bench import SHAPES
from qjax.cli.flags import split
from qjax.cli.printing import print_stream
from qjax.engine.options import GenerateOptions
from qjax.engine.outputs import Piece

PROMPT = "A class definition"


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `qjax ...`, and gives its exit status (or error message) and standard output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["qjax", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code, capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def source(zoo):
    return zoo / "ct-w4a16-group128"


@pytest.fixture(scope="module")
def llm(source):
    with qjax.load(source, max_num_seqs=1) as llm:
        yield llm


def test_generate_prints_what_the_library_gives(command, source, llm):
    flags = ["--max-tokens", 12, "--temperature", 0.8, "--top-k", 5, "--seed", 3, "--logit-bias", '{"13": -5}']
    expected = llm.generate(PROMPT, max_tokens=12, temperature=0.8, top_k=5, seed=3, logit_bias={13: -5})
    assert command("generate", source, PROMPT, *flags, "--generation-config", "none") == (0, expected.text + "\n")


def pipe(monkeypatch, data):
    """Standard input as an ASCII locale would open it."""
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "ascii"))


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.slow
def test_a_prompt_comes_from_a_file_or_standard_input(command, source, llm, monkeypatch, tmp_path):
    data, schema = "\ufeffé\r\nclass".encode(), {"enum": ["yes", "no"]}
    expected = llm.chat([user("é\nclass")], response_format=schema, logprobs=0)
    assert json.loads(expected.text) in schema["enum"]
    flags = ["--chat", "--response-format", json.dumps(schema)]
    pipe(monkeypatch, data)
    assert command("generate", source, *flags) == (0, expected.text + "\n")
    (tmp_path / "prompt").write_bytes(data)
    found = json.loads(command("generate", source, "--file", tmp_path / "prompt", "--json", "--logprobs", 0, *flags)[1])
    assert (found["text"], found["prompt_token_ids"]) == (expected.text, expected.prompt_token_ids)
    assert [list(step) for step in found["logprobs"]] == [[str(token_id)] for token_id in expected.token_ids]


def test_chat_remembers_its_turns_until_reset(command, source, llm, monkeypatch):
    def answer(*messages):
        return llm.chat([{"role": "system", "content": "S"}, *messages], max_tokens=4, temperature=2, seed=0).text

    first = answer(user("A\nB"))
    second = answer(user("A\nB"), {"role": "assistant", "content": first}, user("C"))
    assert second != answer(user("C"))
    pipe(monkeypatch, b"\xef\xbb\xbfA\\\r\nB\r\n\nC\n/reset\nC\n/exit\nD\n")
    printed = command("chat", source, "--system", "S", "--max-tokens", 4, "--temperature", 2, "--seed", 0)
    assert printed == (0, f"{first}\n{second}\n{answer(user('C'))}\n")


@pytest.mark.slow
def test_a_terminal_chat_outlives_interrupts_and_bad_turns(command, source, llm, monkeypatch):
    events = ["dropped\\", KeyboardInterrupt(), "long " * 2000, "A", EOFError()]
    monkeypatch.setattr(sys, "stdin", mock.Mock(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", mock.Mock(side_effect=events))
    assert command("chat", source, "--max-tokens", 4) == (0, f"\n{llm.chat([user('A')], max_tokens=4).text}\n\n")


def test_reasoning_and_escape_sequences_stay_out_of_a_terminals_answer(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    print_stream([Piece(text="", reasoning="Hm", token_ids=[]), Piece(text="A\x1b[2J\n", token_ids=[])])
    assert tuple(capsys.readouterr()) == ("A[2J\n\n", "Hm\n\n")


def test_every_option_has_a_flag():
    load_options = set(inspect.signature(qjax.load).parameters)
    options = {*load_options, *GenerateOptions.__annotations__}
    assert options - set(inspect.signature(cli.generate).parameters) == {"max_num_seqs", "mesh"}
    assert load_options - set(inspect.signature(cli.serve).parameters) == {"mesh"}
    assert split(dict.fromkeys(load_options, 1), "source")[1] == {"mesh": 1}


def test_serve_names_a_taken_port_and_a_missing_extra(command, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Cannot listen on 127.0.0.1, port {port}" in command("serve", "./missing", "--port", port)[0]
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert 'needs uvicorn. In qjax\'s folder, run: pip install ".[serve]"' in command("serve", "./missing")[0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "./missing.gguf", "x"], "missing.gguf"),
        (["generate", "SOURCE", "x", "--dtype", "float7"], "float7"),
        (["generate", "SOURCE", "x", "--temperature", "nan"], "temperature"),
        (["generate", "SOURCE", "x", "--logit-bias", "[1]"], "logit_bias"),
        (["generate", "SOURCE", "x", "--response-format", "{"], "response_format must be JSON"),
        (["generate", "SOURCE", "x", "--file", "y"], "not both"),
        (["generate", "SOURCE", "--file", "missing.txt"], "missing.txt"),
        (["chat", "SOURCE", "--top-p", "2"], "top_p"),
        (["serve", "./missing.gguf", "--port", "0"], "missing.gguf"),
        (["serve", "SOURCE", "--port", "0", "--api-key", ""], "--api-key"),
        (["perplexity", "SOURCE", "missing.txt"], "missing.txt"),
        (["convert", "nobody/nothing", "SOURCE"], "not a saved model"),
        (["bench", "tiny"], "needs a format"),
        (["bench", "tiny", "--format", "q9"], "q4_k_m"),
        (["bench", "huge", "--format", "bf16"], "llama-3-8b"),
        (["bench", "tiny", "--format", "bf16", "--output-len", "1"], "output_len"),
        (["bench", "tiny", "--format", "bf16", "--prefill-len", "5000"], "context is 4096"),
    ],
)
def test_an_error_is_one_line_that_names_its_cause(command, source, arguments, cause):
    message, printed = command(*(source if argument == "SOURCE" else argument for argument in arguments))
    assert cause in message
    assert "\n" not in message
    assert printed == ""


def test_inspect_prints_its_report_and_fails_for_a_refused_model(command, zoo, tmp_path):
    saved = zoo.parent / "saved-v1" / "model"
    assert command("inspect", saved) == (0, f"{qjax.inspect(saved)}\n")
    assert json.loads(command("inspect", saved, "--json")[1])["weight_bytes"] == qjax.inspect(saved).weight_bytes
    assert qjax.inspect(saved).weight_bytes == pytest.approx(
        qjax.load(saved, backend="xla").summary().weight_bytes, 0.02
    )
    (tmp_path / "config.json").write_text('{"model_type": "mamba"}')
    status, printed = command("inspect", tmp_path)
    assert (status, "mamba" in printed) == (1, True)


def test_convert_saves_the_quantized_model(command, zoo, tmp_path):
    status, printed = command("convert", zoo / "base-opt", tmp_path, "--quantization", "w8a16")
    assert (status, str(tmp_path) in printed) == (0, True)
    weights = [
        jax.tree.leaves(llm.model) for llm in (qjax.load(tmp_path), qjax.load(zoo / "base-opt", quantization="w8a16"))
    ]
    assert all(np.array_equal(a, b) for a, b in zip(*weights, strict=True))


def test_perplexity_and_compare_print_what_the_library_gives(command, zoo, tmp_path, monkeypatch):
    source, text, plot = zoo / "base-opt", PROMPT * 9, tmp_path / "plot.png"
    (file := tmp_path / "text.txt").write_text(text, encoding="utf-8-sig")
    expected = qjax.compare(source, qjax.load(source, quantization="w4a16"), text, window=16)
    flags = ["--quantization-b", "w4a16", "--window", 16, "--plot", plot]
    assert command("compare", source, source, file, *flags) == (0, f"{expected}\n")
    assert plot.read_bytes().startswith(b"\x89PNG")

    pipe(monkeypatch, text.encode())
    _, printed = command("perplexity", source, "--window", 16, "--json")
    perplexity = pytest.approx(expected.perplexity_a)
    assert json.loads(printed) == {"tokens": len(expected.token_ids), "window": 16, "perplexity": perplexity}


def test_a_plot_without_matplotlib_is_refused_at_once(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    monkeypatch.delitem(sys.modules, "qjax.plotting", raising=False)
    assert "qjax[plot]" in command("compare", "./a", "./b", "--plot", "plot.png")[0]


def test_bench_reports_a_checkpoint_as_json(command, source, llm):
    status, printed = command("bench", source, "--json", "--input-len", 8, "--output-len", 4, "--prefill-len", 0)
    report = json.loads(printed)
    assert status == 0
    assert (report["input_len"], report["output_len"], report["prefill_tokens_per_second"]) == (8, 4, None)
    assert (report["weight_bytes"], report["cache_bytes"]) == (llm.summary().weight_bytes, llm.model.page_bytes)


def test_help_lists_every_shape_and_format_without_importing_jax():
    arguments = [sys.executable, "-X", "importtime", "-m", "qjax", "bench", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert not {"jax", "numpy", "fastapi", "llguidance"} & set(result.stderr.split())
    unwrapped = "".join(result.stdout.split())
    assert [name for name in (*SHAPES, *FORMATS) if name not in unwrapped] == []
