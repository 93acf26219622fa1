"""The example scripts and the notebook run offline, with a tiny model in place of the real one."""

import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests import test_documentation
from tests.test_documentation import HUB_MODEL, REPOSITORY

tiny_chat_model, run = test_documentation.tiny_chat_model, test_documentation.run
NOTEBOOK = REPOSITORY / "examples" / "quickstart.ipynb"


@pytest.fixture
def example(run, capsys):
    def example(name):
        path = REPOSITORY / "examples" / name
        return run(path.read_text(), path), capsys.readouterr().out

    return example


@pytest.mark.slow
def test_batch_generation_prints_each_answer_and_shares_the_system_prompt(example):
    names, printed = example("batch_generation.py")
    pairs = zip(names["COUNTRIES"], names["answers"], strict=True)
    assert printed == "".join(f"{country}: {answer.text}\n" for country, answer in pairs)
    assert names["llm"].engine.stats().prompt_tokens_reused >= 7 * 64


@pytest.mark.slow
def test_streaming_chat_prints_the_conversation_that_it_keeps(example):
    names, printed = example("streaming_chat.py")
    texts = [message["content"] for message in names["messages"]]
    assert all(texts) and printed == "> {}\n{}\n\n> {}\n{}\n\n".format(*texts)


@pytest.mark.slow
def test_scoring_ranks_the_sentences(example):
    names, printed = example("scoring.py")
    perplexities = sorted(round(score.perplexity, 1) for score in names["scores"].values())
    assert [float(line.split()[0]) for line in printed.splitlines()] == perplexities


def test_the_notebook_is_stored_without_outputs():
    cells = [cell for cell in nbformat.read(NOTEBOOK, as_version=4).cells if cell.cell_type == "code"]
    assert cells and not any(cell.outputs or cell.execution_count for cell in cells)


@pytest.mark.slow
def test_the_notebook_runs_in_a_real_kernel(tiny_chat_model, tmp_path, monkeypatch):
    notebook = nbformat.reads(NOTEBOOK.read_text().replace(HUB_MODEL, tiny_chat_model.as_posix()), as_version=4)
    settings = {"HF_HUB_OFFLINE": "1", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "PYTHONPATH": REPOSITORY}
    settings |= dict.fromkeys(["IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"], tmp_path)
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    client = NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}})
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = sys.executable  # and not whichever Python has a kernel installed
    client.execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    pages = [output.data["text/html"] for output in outputs if "text/html" in output.get("data", ())]
    assert "<table" in pages[0] and "<pre" in pages[1]
    progress = "".join(output.text for output in outputs if output.get("name") == "stderr")
    assert all(word in progress for word in ("Loading weights", "compiling", "Generating"))
