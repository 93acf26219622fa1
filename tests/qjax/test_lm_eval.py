"""The real harness on local tasks, against values worked out from the model's plain forward pass."""

import json
import pickle
import runpy
import sys

import jax
import numpy as np
import pytest

import qjax

pytestmark = pytest.mark.slow

MAX_LENGTH = 48
DOCUMENTS = [
    {"question": "A class definition is an", "choices": ["executable statement", "apple"], "label": 0},
    {"question": "If the exception is not", "choices": ["yellow", "handled"], "label": 1},
    {"question": "The value of the name is looked up in the " * 6 + "local", "choices": ["namespace", "x"], "label": 1},
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "roll": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["n"], "max_gen_toks": 6, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture
def harness(zoo, tmp_path, monkeypatch):
    """The results and samples of `python -m qjax.lm_eval`."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    data = {"data_files": {"test": str(tmp_path / "data.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    for name, task in TASKS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps({**common, "doc_to_text": "question", **task}))
    model = f"pretrained={zoo / 'ct-w4a16-group128'},dtype=float32,max_model_len={MAX_LENGTH},max_num_seqs=1"
    arguments = ["--model", "qjax", "--model_args", model, "--tasks", ",".join(f"{name}.yaml" for name in TASKS)]
    monkeypatch.setattr(sys, "argv", ["lm_eval", *arguments, "--log_samples", "--output_path", "out"])
    runpy.run_module("qjax.lm_eval", run_name="__main__")

    def read(pattern):
        (path,) = tmp_path.glob(f"out/**/{pattern}")
        return path.read_text()

    samples = {name: list(map(json.loads, read(f"samples_{name}_*").splitlines())) for name in TASKS}
    return json.loads(read("results_*"))["results"], samples


def test_the_harness_can_apply_the_chat_template(zoo):
    from qjax.lm_eval import QjaxLM

    model = QjaxLM(zoo / "ct-kv-scales-matter", batch_size=8, device="cuda:0", trust_remote_code=True)
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "The answer is"}]
    expected = model.tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
    assert model.tok_encode(model.apply_chat_template(chat[:1])) == expected
    assert model.apply_chat_template(chat, add_generation_prompt=False).endswith("\n\nThe answer is")
    assert model.chat_template(True) == model.tokenizer.chat_template
    assert model.tokenizer_name.endswith("ct_kv_scales_matter")


def test_the_harness_gets_the_models_own_figures(harness, zoo):
    results, samples = harness
    llm = qjax.load(zoo / "ct-w4a16-group128", dtype="float32")
    encode, forward = llm.tokenizer.encode, jax.jit(lambda model, ids: jax.nn.log_softmax(model(ids)[0]))

    def predictions(ids):
        return np.asarray(forward(llm.model, np.pad(ids, (0, 64 - len(ids)))[None]))[: len(ids)]

    def score(ids, count):
        ids = ids[-MAX_LENGTH:]
        rows = predictions(ids)[-count - 1 : -1]
        return rows[np.arange(count), ids[-count:]].sum(), rows.argmax(axis=1).tolist() == ids[-count:]

    right, nats = [], 0.0
    for index, document in enumerate(DOCUMENTS):
        context = encode(document["question"])
        wholes = [encode(f"{document['question']} {choice}") for choice in document["choices"]]
        expected = [score(ids, len(ids) - len(context)) for ids in wholes]
        found = [(float(logprob), greedy == "True") for logprob, greedy in samples["choose"][index]["filtered_resps"]]
        assert found == [(pytest.approx(logprob, abs=1e-3), greedy) for logprob, greedy in expected]
        right.append(np.argmax([logprob for logprob, _ in expected]) == document["label"])

        for start in range(1, len(context), MAX_LENGTH - 1):
            stop = min(start + MAX_LENGTH - 1, len(context))
            nats -= score(context[:stop], stop - start)[0]

        ids = prompt = context[-(MAX_LENGTH - 6) :]
        for _ in range(6):
            ids = [*ids, int(predictions(ids)[-1].argmax())]
        text = llm.tokenizer.decode(ids).removeprefix(llm.tokenizer.decode(prompt))
        assert samples["write"][index]["resps"] == [[text.partition("n")[0]]]

    assert len(context) > MAX_LENGTH
    assert results["choose"]["acc,none"] == pytest.approx(np.mean(right))
    num_bytes = sum(len(document["question"]) for document in DOCUMENTS)
    assert results["roll"]["bits_per_byte,none"] == pytest.approx(nats / num_bytes / np.log(2), rel=1e-4)


@pytest.mark.parametrize(
    ("opening", "begun", "reply"),
    [("", None, "<think>\nA\n\nB"), ("<think>\n", None, "A\n\nB"), ("", "<think>Let", " me\n\nsee")],
)
def test_a_tasks_stop_strings_and_result_are_the_answers(zoo, monkeypatch, opening, begun, reply):
    from lm_eval.api.instance import Instance

    from qjax.lm_eval import QjaxLM

    model = QjaxLM(zoo / "ct-kv-scales-matter")
    model.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}:{% endfor %}" + opening

    def recite(requests, on_finished):
        for token_id in model.tok_encode(f"{reply}</think>\n\n42\n\nQ:", add_special_tokens=False):
            if not requests[0].done:
                requests[0].append(token_id)
        return [requests[0].completion()]

    monkeypatch.setattr(model.llm.engine, "complete", recite)
    chat = [{"role": "user", "content": "Q"}, *[{"role": "assistant", "content": begun}] * bool(begun)]
    context = model.apply_chat_template(chat, add_generation_prompt=not begun)
    task = {"until": ["\n\n"], "max_gen_toks": 40}
    request = Instance("generate_until", {}, (context, task), 0)
    assert model.generate_until([request]) == ["42"]
    # With --cache_requests, a later run unpickles its requests, and applies no template.
    assert QjaxLM(model.llm).generate_until([pickle.loads(pickle.dumps(request))]) == ["42"]


def test_gguf_files_do_not_share_the_harnesss_cache_of_chats(zoo):
    from qjax.lm_eval import QjaxLM

    assert QjaxLM(zoo / "gguf-qwen2-q4_k_m" / "model.gguf").tokenizer_name.endswith("gguf_qwen2_q4_k_m_model_gguf")
