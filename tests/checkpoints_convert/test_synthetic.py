import collections

import jax
import numpy as np
import pytest

from checkpoints_convert import load_checkpoint
from checkpoints_convert.formats.synthetic import FORMATS, random_checkpoint
from qjax import bench
from qjax.bench.shapes import shape_of

DOWN = "model.layers.0.mlp.down_proj"


def layout(tensor):
    leaves, description = jax.tree.flatten(jax.eval_shape(tensor.read))
    # Writers keep scales in any float type.
    return description, [(leaf.shape, leaf.dtype.kind in "iu" and leaf.dtype) for leaf in leaves]


@pytest.mark.parametrize(
    ("format", "source"),
    [
        ("w4a16", "ct-w4a16-group128"),
        ("w8a8", "ct-w8a8-dynamic-channel"),
        ("fp8_block", "fp8-block"),
        ("q8_0", "gguf-llama3-q8_0/model.gguf"),
        ("q4_k_m", "gguf-qwen2-q4_k_m/model.gguf"),
        ("iq4_xs", "gguf-qwen2-iq4_xs/model.gguf"),
    ],
)
def test_matrices_are_laid_out_as_in_a_real_checkpoint(zoo, format, source):
    real = load_checkpoint(zoo / source)
    random = random_checkpoint(real.config, format)
    assert random.tensors.keys() == real.tensors.keys()
    for name in real.tensors:
        if name.endswith(("proj.weight", "embed_tokens.weight", "lm_head.weight")):
            assert layout(random.tensors[name]) == layout(real.tensors[name]), name
    assert {path: inputs.scheme for path, inputs in random.input_schemes.items()} == {
        path: inputs.scheme for path, inputs in real.input_schemes.items()
    }


@pytest.mark.parametrize(
    ("format", "types"), [("q4_k_m", {"Q4_K": 193, "Q6_K": 33}), ("iq4_xs", {"IQ4_XS": 193, "Q5_K": 32, "Q6_K": 1})]
)
def test_llama_3_8b_has_the_mix_of_llama_cpp(format, types):
    tensors = random_checkpoint(bench.SHAPES["llama-3-8b"], format).tensors
    assert collections.Counter(tensor.source for tensor in tensors.values()) == types | {"bfloat16": 65}


@pytest.mark.parametrize("format", FORMATS)
def test_weights_have_mean_zero_and_keep_the_size_of_activations(format):
    config, path = shape_of("tiny", hidden_size=512), DOWN
    if format == "mxfp4":
        config = shape_of("tiny", hidden_size=512, model_type="mixtral", num_local_experts=1, num_experts_per_tok=1)
        path = f"model.layers.0.{config.names['experts.down']}"
    weight = random_checkpoint(config, format).tensors[f"{path}.weight"].read()
    matrix = np.asarray(weight if format == "bf16" else weight.dequantize(), np.float32)
    assert matrix.shape == (512, 512)
    assert matrix.std() * 512**0.5 == pytest.approx(1, abs=0.25)
    assert abs(matrix.mean()) < 0.02 * matrix.std()


def test_each_layer_has_its_own_weights():
    tensors = random_checkpoint(bench.SHAPES["tiny"], "bf16").tensors
    assert not np.array_equal(*(tensors[f"model.layers.{i}.mlp.down_proj.weight"].read() for i in range(2)))
