"""The Python blocks of every page, and the examples, run offline with a tiny model in place of the real one."""

import json
import re
import shutil
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy

import qjax
from checkpoints_convert import load_checkpoint
from pallas_kernels import QuantizedArray

REPOSITORY = Path(__file__).resolve().parent.parent
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [*REPOSITORY.glob("README.md"), *sorted(REPOSITORY.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def tiny_chat_model(zoo, tmp_path_factory):
    """A float Llama with a chat template, as the real model is."""
    source, folder = zoo / "ct-w4a16-group128", tmp_path_factory.mktemp("tiny-chat")
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = {name: tensor.read() for name, tensor in load_checkpoint(source).tensors.items()}
    floats = {
        name: np.asarray(weight.dequantize() if isinstance(weight, QuantizedArray) else weight, np.float16)
        for name, weight in weights.items()
    }
    safetensors.numpy.save_file(floats, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config = {key: value for key, value in config.items() if key not in ("quantization_config", "compression_config")}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    return folder


@pytest.fixture
def run(tiny_chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    namespace = {"__name__": "__main__"}

    def run(code, path):
        exec(compile(code.replace(HUB_MODEL, tiny_chat_model.as_posix()), str(path), "exec"), namespace)
        return namespace

    return run


@pytest.mark.parametrize(
    "page", [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.parent != REPOSITORY)) for page in PAGES]
)
def test_python_blocks_run_in_order(page, run):
    text = page.read_text(encoding="utf-8")
    for block in PYTHON_BLOCK.finditer(text):
        # The blank lines make a traceback point at the page's own line.
        run("\n" * text.count("\n", 0, block.start(1)) + block[1], page)


def test_demo_prints_the_answer_speed_and_memory(run, tiny_chat_model, capsys):
    path = REPOSITORY / "examples" / "demo.py"
    demo = run(path.read_text(), path)
    question = demo["QUESTION"]
    printed = capsys.readouterr().out

    with qjax.load(tiny_chat_model, quantization="w6a16-g64", max_num_seqs=1) as llm:
        answer = llm.chat([{"role": "user", "content": question}], max_tokens=demo["MAX_TOKENS"], temperature=0)
    assert f"> {question}\n\n{answer.text}\n" in printed
    assert re.search(r"\n[\d.]+ tokens/s on .+\nweights [\d.]+ kB, peak memory [\d.]+ [MG]B\n$", printed)
