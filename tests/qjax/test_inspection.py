"""`qjax.inspect` on local files and published configs. Its use of the Hub is tested with the other sources."""

import json

import pytest

from checkpoints_convert import CheckpointError, load_checkpoint
from qjax.weights.inspection import inspect


def test_the_size_is_that_of_the_loaded_arrays(zoo):
    for path in {zoo / case["path"] for case in json.loads((zoo / "index.json").read_text())}:
        checkpoint, found = load_checkpoint(path), inspect(path)
        assert found.weight_bytes == sum(tensor.read().nbytes for tensor in checkpoint.tensors.values())
        assert (found.architecture, found.unsupported) == (checkpoint.config.model_type, [])


def test_a_format_that_grows_says_so(zoo):
    folder = zoo / "ct-marlin24-channel"
    found = inspect(folder)
    assert found.weight_bytes > (folder / "model.safetensors").stat().st_size
    assert "marlin-24, 2:4 with its zeros" in str(found)


def test_a_saved_folder(zoo):
    folder = zoo.parent / "saved-v1" / "model"
    assert inspect(folder).weight_bytes == sum(t.read().nbytes for t in load_checkpoint(folder).tensors.values())


def test_every_reason_is_given_but_damage_is_an_error(tmp_path):
    config = {"model_type": "llama", "residual_multiplier": 0.2, "quantization_config": {"quant_method": "hqq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = inspect(tmp_path)
    first, second = found.unsupported
    assert "residual_multiplier" in first and "hqq" in second and second in str(found)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(CheckpointError, match="not valid JSON"):
        inspect(tmp_path)


@pytest.mark.parametrize(
    ("name", "architecture", "supported"),
    [
        ("genz-70b-gptq", "llama", True),
        ("llama-3.1-405b-fbgemm-fp8", "llama", True),
        ("llama-3.1-70b-modelopt-fp8", "llama", True),
        ("llama-3.2-1b-instruct", "llama", True),
        ("opt-125m", "opt", True),
        ("qwen2.5-1.5b", "qwen2", True),
        ("qwen2.5-7b-instruct-awq", "qwen2", True),
        ("qwen3-0.6b-ct-w4a16", "qwen3", True),
        ("qwen3-32b-modelopt-fp8", "qwen3", True),
        ("qwen3-8b-fp8", "qwen3", True),
        ("stories42m-ct-sparse-24-bitmask", "llama", True),
        ("tinyllama-ct-fp8-static", "llama", True),
        ("deepseek-v3.2", "deepseek_v32", False),
        ("gemma-2-2b-it", "gemma2", True),
        ("gemma-3-1b-it", "gemma3_text", True),
        ("gemma-7b", "gemma", True),
        ("granite-3.3-8b-ct-fp8-dynamic", "granite", False),
        ("kimi-k2.5-ct-w4a16", "kimi_k25", True),
        ("mistral-7b-v0.1", "mistral", True),
        ("mixtral-8x7b", "mixtral", True),
        ("qwen3-30b-a3b-fp8", "qwen3_moe", True),
    ],
)
def test_published_configs(shared, name, architecture, supported):
    found = inspect(shared / "public-configs" / name)
    assert (found.architecture, found.weight_bytes) == (architecture, None)
    assert [architecture in reason for reason in found.unsupported] == ([] if supported else [True])
