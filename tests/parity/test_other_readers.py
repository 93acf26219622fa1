"""What `format="hf"` writes, opened by the real readers. These need PyTorch, and run only with --exhaustive.

llama.cpp's converter runs if LLAMA_CPP names a checkout of it.
"""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from checkpoints_convert import GenerationDefaults, load_checkpoint, load_tokenizer
from pallas_kernels import Scheme, quantized_matmul
from qjax.loading import from_checkpoint
from qjax.weights import saving
from tests.families import tiny_models as tiny
from tests.parity.conftest import DATA
from tests.parity.test_parity import log_softmax, through_model
from tests.qjax.model.models import build

pytestmark = pytest.mark.exhaustive
GGUF, TOKENS = DATA.parent / "families" / "data", tiny.token_ids()[None, :40] % 256
CONFIGS = {
    "llama": tiny.family("llama", "Llama", hidden_size=128, intermediate_size=256),
    "qwen3": tiny.family("qwen3", "Qwen3", head_dim=32, tie_word_embeddings=True),
    "opt": tiny.OPT,
    **{name: case.config for name, case in tiny.CASES.items() if "fp8" not in name},
}
MIXED = {"*": "w5a16-g32-asym", "1.*": "w3a16-g32", "embed_tokens": "w8a16-g32", "lm_head": "w8a16-g32"}
FP8 = Scheme(8, "float", "channel")
# transformers reads quantized experts only in these forms, and expands them in their scales' type, here float32.
RECIPES = {
    "float": (None, None),
    "w4a16": ("w4a16", "w4a16-minmax"),
    "mixed": (MIXED, "w6a16-g32-minmax"),
    "fp8": (FP8, FP8),
}
SCHEMES = (
    *("w2a16", "w4a16-asym", "w6a16-g64", "w8a16", "w8a8", "fp8", "fp8_block"),
    *(Scheme(7, "int", "tensor", symmetric=False), Scheme(8, "float", "group", 32)),
    (Scheme(4, "int", "group", 32), Scheme(8, "int", "token", symmetric=False, dynamic=True)),
)


@pytest.fixture(scope="module")
def torch():
    pytest.importorskip("compressed_tensors", reason="transformers needs compressed-tensors, and PyTorch")
    return pytest.importorskip("torch")


def opened(torch, model, folder, **options):
    from transformers import AutoModelForCausalLM

    saving.save(folder, model, None, GenerationDefaults(), "hf", **options)
    theirs, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    # compressed-tensors turns Gemma's constant into a parameter, which is then set as the constant would be.
    assert [key for keys in report.values() for key in keys if not str(key).endswith("embed_scale")] == []
    return theirs.requires_grad_(False)


def gap_in_transformers(torch, model, folder, **options):
    logprobs = log_softmax(opened(torch, model, folder, **options)(torch.tensor(TOKENS)).logits.numpy())
    return abs(logprobs - through_model(model, TOKENS)).mean()


def assert_each_layer_agrees(torch, model, theirs):
    """One input that falls the other way at a tie moves all that follows, so each layer is given what theirs was."""
    tensors, schemes, seen = saving.unfused_tensors(model), saving.input_schemes(model), {}
    for path in schemes:
        module = theirs.get_submodule(path)
        module.register_forward_hook(lambda _, given, y, path=path: seen.update({path: (given[0][0], y[0])}))
    theirs(torch.tensor(TOKENS))
    assert len(seen) == 7 * len(model.layers)
    for path, (x, y) in seen.items():
        ours = quantized_matmul(x.numpy(), tensors[f"{path}.weight"].read(), inputs=schemes[path])
        # A row's extreme lies at the tie of 127.5 codes, and only a positive one clips whichever way that falls.
        errors = abs(ours - y.numpy()).max(axis=1)[(x.amax(1) > -x.amin(1)).numpy()]
        assert np.median(errors) < 1e-5 * abs(ours).max(), path


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", CONFIGS)
def test_each_family(torch, family, recipe, tmp_path):
    source = load_checkpoint(tiny.write_case(tmp_path / "source", tiny.Case(CONFIGS[family])))
    if source.config.short_rope_context and source.config.short_rope_context >= TOKENS.size:
        source = dataclasses.replace(source, config=source.config.for_context(TOKENS.size))  # as transformers chooses
    quantization, of_experts = RECIPES[recipe]
    if quantization and source.config.num_experts:
        quantization = quantization if isinstance(quantization, dict) else {"*": quantization}
        quantization = quantization | {"experts.*": None if family.startswith(("gemma4", "gpt")) else of_experts}
    model = build(source, quantization=quantization)
    assert gap_in_transformers(torch, model, tmp_path / "written") <= 2e-4


@pytest.mark.parametrize("quantization", SCHEMES, ids=str)
def test_each_scheme(torch, quantization, tmp_path):
    model = build(tiny.write_case(tmp_path / "source", tiny.Case(CONFIGS["llama"])), quantization=quantization)
    if saving.input_schemes(model):
        assert_each_layer_agrees(torch, model, opened(torch, model, tmp_path / "written"))
    else:
        assert gap_in_transformers(torch, model, tmp_path / "written") <= 2e-4


@pytest.mark.parametrize("quantization", ["w8a8-static", "fp8-static"])
def test_calibrated_inputs_and_cache(torch, quantization, tmp_path):
    options = {"quantization": quantization, "kv_cache_dtype": "fp8", "calibration": TOKENS.tolist()}
    source = load_checkpoint(tiny.write_case(tmp_path / "source", tiny.Case(CONFIGS["llama"])))
    with from_checkpoint(source, None, dtype="float32", max_num_seqs=1, **options) as llm:
        assert_each_layer_agrees(torch, llm.model, theirs := opened(torch, llm.model, tmp_path / "written"))
        for name, scales in {"k_scale": llm.summary().k_scales, "v_scale": llm.summary().v_scales}.items():
            assert [getattr(layer.self_attn, name).item() for layer in theirs.model.layers] == scales.ravel().tolist()


@pytest.mark.parametrize("name", tiny.GGUF_CASES)
def test_a_gguf_file(torch, name, tmp_path):
    """Its scales are float16, and transformers expands experts in the type of their scales."""
    model = build(GGUF / f"{name}.gguf")
    dequantize = bool(model.config.num_experts)
    assert gap_in_transformers(torch, model, tmp_path, dequantize=dequantize) <= 2e-4


def test_the_newer_families_files(torch, shared, tmp_path, subtests):
    for source in sorted((shared / "families" / "zoo").glob("*[a-z]/")):
        if source.name.endswith("gguf") or source.name == "gpt_oss":
            with subtests.test(source.name):
                gap = gap_in_transformers(torch, build(source), tmp_path, dequantize=source.name != "gpt_oss")
                assert gap <= 2e-4


def converted(folder):
    if "LLAMA_CPP" not in os.environ:
        pytest.skip("needs LLAMA_CPP")
    script = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
    subprocess.run([sys.executable, script, folder, "--outtype=f32", f"--outfile={folder}.gguf"], check=True)
    return Path(f"{folder}.gguf")


@pytest.mark.parametrize("name", [name for name in tiny.GGUF_CASES if not name.startswith("qwen")])
def test_llama_cpps_converter_takes_the_floats(torch, name, tmp_path):
    """It knows byte-level vocabularies, such as Qwen's, only by a list of the published ones."""
    model, tokenizer = build(GGUF / f"{name}.gguf"), load_tokenizer(GGUF / f"{name}.gguf")
    saving.save(tmp_path / "floats", model, tokenizer, GenerationDefaults(), "hf", dequantize=True)
    file, text = converted(tmp_path / "floats"), "The class  definition of a naïve tuple:\n 12"
    np.testing.assert_allclose(through_model(build(file), TOKENS), through_model(model, TOKENS), atol=2e-4)
    assert load_tokenizer(file).encode(text) == tokenizer.encode(text)
