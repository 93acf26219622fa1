"""Models that leave for other programs: as Hugging Face folders, as floats, and with their adapters merged."""

import json

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert import GenerationDefaults, load_checkpoint, load_tokenizer
from pallas_kernels import QuantizedArray
from qjax.weights import saving
from qjax.weights.adapters import adapters_of
from qjax.weights.export import unfused_tensors
from tests.checkpoints_convert.test_hf_writer import assert_same_weights
from tests.qjax.lora.test_lora import KEY, randomized
from tests.qjax.model.models import build, forward, needs_devices
from tests.qjax.test_cli import command  # noqa: F401
from tests.qjax.test_saving import CHAT, assert_same_bits

TOKENS = np.arange(3, 19)[None]


def test_a_loaded_model_is_written_with_its_tokenizer(zoo, tmp_path):
    source = zoo / "ct-w4a16-group128"
    with qjax.load(source, max_num_seqs=1) as llm:
        llm.save(tmp_path, format="hf")
        for format, dequantize, message in [("gguf", False, "'qjax' or 'hf'"), ("qjax", False, "of this format")]:
            with pytest.raises(ValueError, match=message):
                llm.save(tmp_path, format=format, dequantize=dequantize)
        with pytest.raises(ValueError, match="dequantize"):
            llm.save(tmp_path, format="hf", dequantize="no")
        assert load_tokenizer(tmp_path).apply_chat_template(CHAT) == llm.tokenizer.apply_chat_template(CHAT)
    ours, found = load_checkpoint(source), load_checkpoint(tmp_path)
    assert found.generation.eos_token_ids == ours.generation.eos_token_ids
    assert_same_weights(ours, found)


@pytest.mark.slow
def test_a_k_quant_is_written_only_as_floats(command, zoo, tmp_path):  # noqa: F811
    source = zoo / "gguf-qwen2-q4_k_m" / "model.gguf"
    assert "is Q4_K" in command("convert", source, tmp_path, "--format", "hf")[0]
    status, printed = command("convert", source, tmp_path, "--format", "hf", "--dequantize", "--json")
    found = load_checkpoint(tmp_path)
    assert (status, json.loads(printed)["weight_bytes"]) == (0, sum(each.nbytes for each in found.tensors.values()))
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    np.testing.assert_allclose(forward(build(found), TOKENS), forward(build(source), TOKENS), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=[needs_devices, pytest.mark.exhaustive])])
def test_a_merged_model_computes_what_the_adapter_did(zoo, devices):
    """The head is tied to the embeddings, which its adapter must leave alone."""
    options = {"quantization": "w4a16", "tensor_parallel_size": devices, "max_num_seqs": 1}
    with qjax.load(zoo / "base-opt", **options) as llm:
        tuned = randomized(qjax.lora.add(llm.model, rank=4, targets=["q_proj", "1.fc2", "lm_head"], key=KEY))
        with pytest.raises(ValueError, match="no adapter to merge"):
            qjax.lora.merge(llm.model)
        llm.model = merged = qjax.lora.merge(tuned)
    assert not adapters_of(merged) and merged.mesh == tuned.mesh
    assert not any(isinstance(each.read(), QuantizedArray) for each in unfused_tensors(merged).values())
    np.testing.assert_allclose(forward(merged, TOKENS), forward(tuned, TOKENS), atol=2e-4)


@pytest.mark.slow
def test_convert_merges_an_adapter_and_then_quantizes(command, zoo, tmp_path):  # noqa: F811
    adapter, base = zoo.parent / "peft-opt", zoo / "base-opt"
    assert command("convert", base, tmp_path / "floats", "--adapter", adapter, "--format", "hf")[0] == 0
    expected, floats = np.load(adapter / "expected.npz"), load_checkpoint(tmp_path / "floats")
    np.testing.assert_allclose(forward(build(floats), expected["token_ids"]), expected["logits"], atol=2e-4)
    assert floats.generation == load_checkpoint(base).generation

    assert command("convert", base, tmp_path / "packed", "--adapter", adapter, "--quantization", "w8a16")[0] == 0
    assert_same_bits(*(jax.tree.leaves(m) for m in (build(tmp_path / "packed"), build(floats, quantization="w8a16"))))


def test_convert_merges_the_adapter_that_its_source_holds(command, zoo, tmp_path):  # noqa: F811
    tuned = qjax.lora.load(build(zoo / "base-opt"), zoo.parent / "peft-opt")
    qjax.lora.save(tuned, tmp_path / "adapter")
    assert command("convert", tmp_path / "adapter", tmp_path / "merged", "--format", "hf", "--dtype", "float32")[0] == 0
    assert_same_bits(*map(jax.tree.leaves, (build(tmp_path / "merged"), qjax.lora.merge(tuned))))


def test_floats_that_overflow_are_not_written(zoo, tmp_path):
    model = build(zoo / "ct-w4a16-group128", dtype="float16")
    scales = {id(grid.values) for grid in model.layers[0].mlp.contract.linear.weight.scale}
    model = jax.tree.map(lambda leaf: np.full(leaf.shape, 6e4, leaf.dtype) if id(leaf) in scales else leaf, model)
    with pytest.raises(ValueError, match=r"down_proj\.weight has values that are not finite in float16"):
        saving.save(tmp_path, model, None, GenerationDefaults(), "hf", dequantize=True)
    assert not (tmp_path / "config.json").exists()
