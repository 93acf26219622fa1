import inspect
import io
import json
import subprocess
import sys

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert.synthetic import FORMATS
from qjax import cli
from qjax.bench import SHAPES
from qjax.engine.options import GenerateOptions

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


def test_chat_reads_standard_input(command, source, llm, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(PROMPT))
    expected = llm.chat([{"role": "user", "content": PROMPT}], max_tokens=12)
    assert command("generate", source, "-", "--chat", "--max-tokens", 12) == (0, expected.text + "\n")


def test_every_option_has_a_flag():
    options = {*inspect.signature(qjax.load).parameters, *GenerateOptions.__annotations__}
    assert options - set(inspect.signature(cli.generate).parameters) == {"max_num_seqs", "logprobs", "mesh", "adapter", "response_format"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "./missing.gguf", "x"], "missing.gguf"),
        (["generate", "SOURCE", "x", "--dtype", "float7"], "float7"),
        (["generate", "SOURCE", "x", "--temperature", "nan"], "temperature"),
        (["generate", "SOURCE", "x", "--logit-bias", "[1]"], "logit_bias"),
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

    monkeypatch.setattr(sys, "stdin", io.StringIO(text))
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
    assert "jax" not in result.stderr.split()
    unwrapped = "".join(result.stdout.split())
    assert [name for name in (*SHAPES, *FORMATS) if name not in unwrapped] == []
