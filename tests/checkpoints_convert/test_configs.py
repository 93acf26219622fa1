"""What `config.json` and `generation_config.json` are taken to mean, and what is refused."""

import json
import math

import numpy as np
import pytest

from checkpoints_convert import CheckpointError, GenerationDefaults, UnsupportedError, load_checkpoint
from tests.families import tiny_models as tiny

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
OPT = {"model_type": "opt", "architectures": ["OPTForCausalLM"], "ffn_dim": 90}


def frequencies(theta):
    return np.array([theta ** (-i / 8) for i in range(8)])


def by_wavelength(frequency):
    """Llama 3's rule, in the three cases of its definition."""
    wavelength = 2 * math.pi / frequency
    if wavelength < 256 / 4:
        return frequency
    if wavelength > 256:
        return frequency / 8
    smooth = (256 / wavelength - 1) / (4 - 1)
    return (1 - smooth) * frequency / 8 + smooth * frequency


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, frequencies(1e4)),
        ({"rope_theta": 500, "rope_scaling": None}, frequencies(500)),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}, frequencies(1e6)),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, frequencies(1e4) / 4),
        ({"rope_scaling": {"rope_type": "llama3", **LLAMA3}}, [by_wavelength(f) for f in frequencies(1e4)]),
        (
            {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
            [by_wavelength(f) for f in frequencies(5e5)],
        ),
    ],
)
def test_rotary_frequencies(llama, keys, expected):
    llama.config |= keys
    np.testing.assert_allclose(llama.load().config.layers[0].mixer.rope.frequencies, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "granite"}, "granite"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"rope_scaling": {"type": "linear", "factor": 4, "attn_factor": 2}}, "attn_factor"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "dynamic"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"residual_multiplier": 0.22}, "residual_multiplier"),
        ({"hidden_act": "relu2"}, "relu2"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config"),
        (QWEN2 | {"dual_chunk_attention_config": {"sparse_attention_enabled": True}}, "sparse_attention_enabled"),
        (OPT | {"layer_norm_elementwise_affine": False}, "layer_norm_elementwise_affine"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"quantization_config": {"quant_algo": "W4A8_AWQ"}}, "W4A8_AWQ"),
        ({"quantization_config": {"bits": 4}}, "cannot tell"),
    ],
)
def test_other_arithmetic_is_refused(llama, keys, message):
    llama.config |= keys
    llama.assert_refused(UnsupportedError, message)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hidden_size": None}, "config.json has no hidden_size"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers is '2', but must be a positive integer"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 10**12}, "at most 4096"),
        ({"head_dim": 10**12}, "config.json: the head size is 1000000000000"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"rope_theta": 10**400}, "rope_theta is 1"),
        ({"rms_norm_eps": math.nan}, "rms_norm_eps is nan"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.rope_type"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
    ],
)
def test_bad_values_are_named(llama, keys, message):
    llama.config |= keys
    llama.assert_refused(CheckpointError, message)


def test_a_mistral_with_layer_types_as_transformers_saves_it(llama):
    llama.config |= {"model_type": "ministral", "architectures": ["MinistralForCausalLM"], "sliding_window": 16}
    llama.config["layer_types"] = ["full_attention", "sliding_attention"]
    assert [layer.mixer.window for layer in llama.load().config.layers] == [None, 16]


def test_kimi_k2_5_as_transformers_saves_it(tmp_path):
    stored, meant = tiny.stored_and_meant(tiny.Case(text := tiny.DEEPSEEK | tiny.ONE_LAYER))
    stored = {f"language_model.{name}".replace(".layers.", ".blocks."): array for name, array in stored.items()}
    tiny.write_folder(tmp_path, {}, stored)
    (tmp_path / "config.json").write_text(json.dumps(tiny.multimodal("kimi_k25", "Kimi_K25", text)))
    name = "model.layers.0.self_attn.o_proj.weight"
    np.testing.assert_array_equal(load_checkpoint(tmp_path).tensors[name].read(), meant[name])


def test_idle_and_descriptive_keys_are_accepted(llama):
    llama.config |= {"sliding_window": 128, "rope_interleaved": False, "pretraining_tp": 2, "notes": {"by": "me"}}
    assert llama.load().config.head_dim == 16


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {}),
        ({"eos_token_id": [7, 2, -1]}, {"eos_token_ids": (2, 7)}),
        ({"do_sample": True}, {"temperature": 1.0}),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9}),
        ({"temperature": 0.7, "top_k": -1}, {"temperature": 0.7, "top_k": 0}),
        ({"do_sample": False, "temperature": 0.7, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
    ],
)
def test_generation_defaults(llama, settings, expected):
    (llama.folder / "generation_config.json").write_text(json.dumps(settings))
    assert llama.load().generation == GenerationDefaults(**{"eos_token_ids": (2,), **expected})
