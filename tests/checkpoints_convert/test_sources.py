"""Paths and Hub ids. The Hub is a mock that fills a real cache."""

import json
import shutil
import types
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import errors as hub_errors

from checkpoints_convert import CheckpointError, UnsupportedError, load_checkpoint, load_tokenizer
from checkpoints_convert.files.sources import resolve
from qjax.weights.inspection import inspect

COMMIT = "0" * 40


class MockHub:
    """Serves a folder as every repository."""

    def __init__(self, folder, cache):
        self.folder, self.cache = folder, cache / "models--owner--model"
        self.downloads, self.listing_error, self.download_error, self.range_error = [], None, None, None

    def model_info(self, repo_id, revision, timeout):
        if self.listing_error:
            raise self.listing_error
        names = [path.relative_to(self.folder).as_posix() for path in self.folder.rglob("*") if path.is_file()]
        return types.SimpleNamespace(sha=COMMIT, siblings=[types.SimpleNamespace(rfilename=name) for name in names])

    def hf_hub_download(self, repo_id, name, revision):
        if self.download_error:
            raise self.download_error
        self.downloads.append(name)
        target, ref = self.cache / "snapshots" / COMMIT / name, self.cache / "refs" / (revision or "main")
        for path in (target, ref):
            path.parent.mkdir(parents=True, exist_ok=True)
        ref.write_text(COMMIT)
        return shutil.copy(self.folder / name, target)

    def info(self, path, revision):
        return {"size": (self.folder / path.removeprefix("owner/model/")).stat().st_size}

    def open(self, path, mode, revision, cache_type):
        if self.range_error:
            raise self.range_error
        return (self.folder / path.removeprefix("owner/model/")).open(mode, buffering=0)


@pytest.fixture(autouse=True)
def hub(tmp_path, tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("cache")
    mock = MockHub(tmp_path, cache)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub, "model_info", mock.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", mock.hf_hub_download)
    monkeypatch.setattr(huggingface_hub, "HfFileSystem", lambda: mock)
    return mock


def http_error(kind):
    return kind("refused", response=types.SimpleNamespace(headers={}, request=None))


def test_local_spellings(llama_gguf, monkeypatch):
    path = llama_gguf.write("Model.GGUF")
    monkeypatch.setenv("HOME", str(path.parent))
    monkeypatch.chdir(path.parent)
    for source in (path, str(path), path.parent, "~/Model.GGUF", "Model.GGUF", "."):
        assert load_checkpoint(source).config.vocab_size == 11


def test_local_mistakes(llama, monkeypatch):
    monkeypatch.chdir(llama.write())
    for source in (llama.folder / "absent", "./absent", "absent.gguf", "~/absent"):
        with pytest.raises(CheckpointError, match="does not exist"):
            load_checkpoint(source)
    with pytest.raises(CheckpointError, match="give the folder"):
        load_checkpoint("model.safetensors")
    with pytest.raises(ValueError, match="revision"):
        load_checkpoint(llama.folder, revision="main")
    with pytest.raises(ValueError, match="source must be"):
        load_checkpoint("")


def test_only_what_is_needed_is_downloaded(hub, llama, zoo):
    for name in ("pytorch_model.bin", "consolidated.safetensors", "model.gguf", "vocab.json", "merges.txt"):
        (llama.folder / name).touch()
    shutil.copy(zoo / "base-opt" / "tokenizer.json", llama.write())
    load_tokenizer("owner/model")
    assert sorted(hub.downloads) == ["config.json", "tokenizer.json"]
    load_checkpoint("owner/model")
    assert hub.downloads[2:] == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("name", ["ct-kv-scales-matter", "ct-w4a16-group128", "gguf-llama-split", "gguf-llama3-q8_0"])
def test_inspecting_downloads_no_weights(hub, zoo, name):
    hub.folder = zoo / name
    assert inspect("owner/model") == inspect(zoo / name)
    assert all(file.endswith(".json") for file in hub.downloads)
    hub.range_error, hub.folder = http_error(hub_errors.GatedRepoError), zoo / "base-opt"
    with pytest.raises(CheckpointError, match="is gated"):
        inspect("owner/model")


def test_inspecting_a_pickle_downloads_no_weights(hub):
    for ours, theirs in [("opt-config.json", "config.json"), ("opt-legacy.bin", "pytorch_model.bin")]:
        shutil.copy(Path(__file__).parent / "data" / ours, hub.folder / theirs)
    assert inspect("owner/model") == inspect(hub.folder)
    assert hub.downloads.count("pytorch_model.bin") == 0


def test_a_config_is_refused_before_weights_are_downloaded(hub, llama):
    llama.config["quantization_config"] = {"quant_method": "bitsandbytes"}
    llama.write()
    with pytest.raises(UnsupportedError, match="bitsandbytes"):
        load_checkpoint("owner/model")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("owner/model:Q4_K_M", ["tiny.q4_k_m.gguf"]),
        ("owner/model:Q4_K", ["tiny-Q4_K.gguf"]),
        ("owner/model:F16", ["tiny-F16.gguf"]),
        ("owner/model/tiny-BF16.gguf", ["tiny-BF16.gguf"]),
        ("owner/model:Q8_0", ["Q8_0/tiny-00001-of-00002.gguf", "Q8_0/tiny-00002-of-00002.gguf"]),
    ],
)
def test_one_gguf_model_is_downloaded(hub, llama_gguf, source, expected):
    for name in ("tiny.q4_k_m.gguf", "tiny-Q4_K.gguf", "tiny-F16.gguf", "tiny-BF16.gguf", "mmproj-F16.gguf"):
        llama_gguf.write(name)
    (llama_gguf.folder / "Q8_0").mkdir()
    llama_gguf.write("Q8_0/tiny.gguf", split_max_tensors=6)
    load_checkpoint(source)
    assert hub.downloads == expected


def test_on_the_hub_an_adapter_goes_on_the_base_that_it_names(hub, llama, zoo):
    config = {"peft_type": "LORA", "use_dora": True, "base_model_name_or_path": str(zoo / "base-opt")}
    (llama.write() / "adapter_config.json").write_text(json.dumps(config))
    assert load_checkpoint("owner/model").config.model_type == "opt"  # the weights beside it may be merged ones
    assert load_checkpoint(llama.folder).config.model_type == "llama"
    assert "use_dora" in inspect("owner/model").unsupported[0]
    (llama.folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "/absent/base"}))
    with pytest.raises(CheckpointError, match="owner/model is an adapter, whose base cannot be found: /absent/base"):
        load_checkpoint("owner/model")


def test_an_adapters_weights_are_not_taken_for_the_models(llama_gguf):
    path = llama_gguf.write()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (path.parent / name).touch()
    files = resolve(path.parent, None)
    assert files.gguf_names == (path.name,) and files.adapter is not None
    assert resolve(path, None).adapter is None


SIDECARS = ["imatrix.gguf", "tiny-F16.imatrix.gguf", "mmproj-Q8_0.gguf", "mtp-tiny-Q8_0.gguf", "tiny-draft-Q8_0.gguf"]


@pytest.mark.parametrize("source", ["owner/model", "owner/model:Q8_0"])
@pytest.mark.parametrize(
    ("model", "others"),
    [("tiny-Q8_0.gguf", SIDECARS), ("tiny-Q8_0-imatrix.gguf", SIDECARS), ("tiny-Draft-Q8_0.gguf", SIDECARS[:3])],
)
def test_files_that_serve_a_model_are_not_counted(hub, llama_gguf, source, model, others):
    for name in others:
        (hub.folder / name).touch()
    llama_gguf.write(model)
    load_checkpoint(source)
    assert hub.downloads == [model]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("owner/model", r"several GGUF models.*a-Q8_0\.gguf, b-Q8_0\.gguf"),
        ("owner/model:Q8_0", "fits several files"),
        ("owner/model:Q4_0", r"no GGUF file for Q4_0; it has a-Q8_0\.gguf"),
        ("owner/model/c.gguf", r"has no file c\.gguf"),
    ],
)
def test_an_unclear_choice_lists_the_files(hub, source, message):
    for name in ("a-Q8_0.gguf", "b-Q8_0.gguf", "config.json"):
        (hub.folder / name).touch()
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(source)
    assert not hub.downloads


@pytest.mark.parametrize("revision", [None, "v2"])
def test_a_cached_repository_loads_offline(hub, llama, revision):
    llama.write()
    load_checkpoint("owner/model", revision=revision)
    hub.listing_error = hub.download_error = hub_errors.HTTPError("no route")
    assert load_checkpoint("owner/model", revision=revision).config.hidden_size == 64
    with pytest.raises(CheckpointError, match="cached copy of owner/model"):
        load_tokenizer("owner/model", revision=revision)


@pytest.mark.parametrize(
    ("stage", "error", "message"),
    [
        ("download_error", http_error(hub_errors.GatedRepoError), "owner/model is gated.*hf auth login"),
        ("download_error", OSError("No space left"), "cannot download config.json from owner/model: No space left"),
        ("listing_error", http_error(hub_errors.RepositoryNotFoundError), "neither an existing path nor a repository"),
        ("listing_error", http_error(hub_errors.RevisionNotFoundError), "no revision 'v2'"),
        ("listing_error", hub_errors.HTTPError("timed out\nat length"), "Hub is not available: timed out$"),
        ("listing_error", hub_errors.OfflineModeIsEnabled("offline mode"), "Hub is not available: offline mode"),
    ],
)
def test_hub_failures_name_their_cause(hub, llama, stage, error, message):
    llama.write()
    setattr(hub, stage, error)
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint("owner/model", revision="v2")
