"""Adapters that `model` chooses, and the routes that load them."""

import json

import numpy as np
import pytest

import qjax
from qjax.server.clients import Clients
from tests.qjax.lora.test_many_adapters import expected_logprobs, written

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
CHAT = [{"role": "user", "content": "Why?"}]


@pytest.fixture(scope="module")
def adapted(zoo):
    options = {"dtype": "float32", "max_num_seqs": 1, "max_model_len": 256, "max_loras": 2, "max_lora_rank": 4}
    with qjax.load(zoo / "ct-w4a16-group128", **options) as llm:
        yield llm


@pytest.fixture
def folder(adapted, tmp_path):
    for name, rank in {"in/one": 2, "in/runs/two": 4, "in/large": 8, "inside-not": 2}.items():
        written(tmp_path / name, adapted.model, rank)
    yield tmp_path / "in"
    for name in adapted.adapters:
        adapted.remove_adapter(name)


@pytest.fixture
def loader(serve, adapted, folder):
    return serve(llm=adapted, lora_folder=folder, clients=Clients(api_keys=["open-sesame"]), max_body_bytes=10_000)


def load(server, name, path, **more):
    return server.fetch(LOAD, {"lora_name": name, "lora_path": str(path), **more})


def listed(server):
    return {each["id"]: each["parent"] for each in json.loads(server.fetch("/v1/models")[1])["data"]}


def test_without_a_folder_nothing_can_be_loaded(serve):
    server = serve()
    assert [server.fetch(path, {"lora_name": "a", "lora_path": "."})[0] for path in (LOAD, UNLOAD)] == [404, 404]
    status, text = server.fetch("/v1/completions", {"prompt": "A", "adapter": "a"})
    assert status == 400 and "name as the model" in text


def test_adapters_are_loaded_listed_and_unloaded(loader, folder):
    assert load(loader, "a", "one") == (200, "Success: LoRA adapter 'a' added successfully.")
    assert (
        load(loader, "org/b", folder / "runs" / "two")[0] == load(loader, "a", "runs/two", load_inplace=True)[0] == 200
    )
    assert listed(loader) == {"a/tiny": None, "a": "a/tiny", "org/b": "a/tiny"}
    assert json.loads(loader.fetch("/v1/models/org/b")[1])["id"] == "org/b"
    for name, path, reason in [
        ("a", "one", "already been loaded"),
        ("a/tiny", "one", "the model itself"),
        ("c", "one", "max_loras=2"),
        ("", "one", "lora_name must be"),
    ]:
        status, text = load(loader, name, path)
        assert status == 400 and reason in text
    for path, reason in [("large", "max_lora_rank=4"), ("runs", "adapter_config.json")]:
        status, text = load(loader, "a", path, load_inplace=True)
        assert status == 400 and reason in text and "a" in listed(loader)
    assert [loader.fetch(UNLOAD, {"lora_name": "a"})[0] for _ in range(2)] == [200, 404]
    assert loader.fetch("/v1/completions", {"prompt": "A", "model": "a"})[0] == 404
    assert [*listed(loader)] == ["a/tiny", "org/b"]


def test_nothing_outside_the_folder_is_read(loader, folder):
    outside = folder.with_name("inside-not")
    (folder / "link").symlink_to(outside)
    (folder / "links").mkdir()
    for file in outside.glob("adapter_*"):
        (folder / "links" / file.name).symlink_to(file)
    for path in (outside, "../inside-not", "link", "links", "missing", "a\0", "\ud800", "a" * 300, ""):
        status, text = load(loader, "a", path)
        assert status == 400 and "within this server's --lora-folder" in text
    assert [*listed(loader)] == ["a/tiny"]


@pytest.mark.parametrize("path", [LOAD, UNLOAD])
def test_both_routes_are_guarded(loader, path):
    body = {"lora_name": "a", "lora_path": "one"}
    attempts = [
        loader.fetch(path, body, "wrong"),
        loader.fetch(path, body, headers={"Origin": "https://other.example"}),
        loader.fetch(path, body, None, {"Host": "other.example"}),
        loader.fetch(path, body, headers={"Content-Type": "text/plain"}),
        loader.fetch(path, body | {"user": " " * 10_000}),
        loader.fetch(path, b'{"a":' + b"[" * 9000),
        loader.fetch(path, {"lora_name": ["a"]}),
    ]
    assert [status for status, _ in attempts] == [401, 403, 403, 415, 413, 400, 400]
    assert [*listed(loader)] == ["a/tiny"]


@pytest.mark.slow
def test_the_model_chooses_the_adapter_on_every_route(loader, adapted, folder):
    def post(path, **body):
        answer = json.loads(loader.fetch(path, {"model": model, **body})[1])
        assert answer["model"] == model
        return answer

    prompt, texts = list(range(5, 75)), set()
    for model, source in [("a/tiny", None), ("a", folder / "one"), ("a", folder / "runs" / "two")]:
        assert source is None or load(loader, model, source, load_inplace=True)[0] == 200
        answer = post("/v1/completions", prompt=prompt, max_tokens=4, echo=True, logprobs=0, return_token_ids=True)
        (choice,) = answer["choices"]
        expected = expected_logprobs(adapted.model, source, prompt + choice["token_ids"])
        np.testing.assert_allclose(choice["logprobs"]["token_logprobs"][1:], expected, atol=2e-4)

        text = adapted.chat(CHAT, chat_template=loader.template, max_tokens=8, adapter=source and model).text
        assert post("/v1/chat/completions", messages=CHAT, max_tokens=8)["choices"][0]["message"]["content"] == text
        assert post("/v1/responses", input=CHAT, max_output_tokens=8)["output"][0]["content"][0]["text"] == text
        assert post("/v1/messages", messages=CHAT, max_tokens=8)["content"][0]["text"] == text
        texts.add(text)
    assert len(texts) == 3
