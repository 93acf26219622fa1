import dataclasses
import gc
import weakref

import jax.numpy as jnp
import numpy as np
import pytest

from checkpoints_convert.spec import ModelConfig
from pallas_kernels import Grid, InputQuantizer, QuantizedArray, Scheme
from qjax.summary import LayerSummary, Summary, format_bytes

CODES = np.ones((4, 64), np.int8)
GROUPS = Scheme(4, strategy="group", group_size=32, symmetric=False)
SCALES = np.arange(1, 9, dtype=np.float16).reshape(4, 2)
ZEROS = np.arange(-4, 4, dtype=np.int8).reshape(4, 2)


def grouped():
    return QuantizedArray.from_codes(CODES, SCALES, GROUPS, ZEROS)


def summary_of(layers, notes=()):
    config = ModelConfig(
        model_type="llama",
        vocab_size=512,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=32,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=128,
    )
    return Summary(
        config=config,
        dtype=np.dtype(jnp.bfloat16),
        weight_bytes=5_700_000_000,
        kv_cache_dtype="fp8_e4m3",
        k_scales=np.full((32, 2), 0.5, np.float32),
        v_scales=np.full((32, 2), 2, np.float32),
        attention={"prefill": "cudnn", "decode": "pallas"},
        layers=layers,
        notes=notes,
    )


def test_weights_report_their_scheme_and_numbers():
    weights = LayerSummary.of("packed", grouped(), None, "pallas", None).weights
    assert (weights.bits, weights.type, weights.strategy, weights.group_size) == (4, "int", "group", 32)
    assert (weights.symmetric, weights.dynamic, weights.block_size, weights.dtype) == (False, False, None, np.int8)
    np.testing.assert_array_equal(weights.scale, SCALES.astype(np.float32), strict=True)
    np.testing.assert_array_equal(weights.zero_point, ZEROS)


def test_nested_scales_are_multiplied_out():
    by_row = np.array([[1], [2], [3], [4]], np.float16)
    nested = dataclasses.replace(grouped(), scale=(Grid(by_row, (1, 64)), Grid(ZEROS, (1, 32))))
    np.testing.assert_array_equal(LayerSummary.of("Q4_K", nested, None, "xla", None).weights.scale, by_row * ZEROS)


def test_static_inputs_have_scalars_and_dynamic_ones_have_none():
    static = InputQuantizer(Scheme(strategy="tensor", symmetric=False), np.float32(0.25), np.int8(-3))
    layer = LayerSummary.of("float16", np.ones((4, 64), np.float16), static, "xla", None)
    assert layer.weights is None
    assert (layer.inputs.scale.tolist(), layer.inputs.zero_point.tolist()) == (0.25, -3)

    dynamic = InputQuantizer(Scheme(type="float", strategy="token", dynamic=True))
    inputs = LayerSummary.of("fp8", grouped(), dynamic, "xla", None).inputs
    assert (inputs.scale, inputs.zero_point, inputs.dtype) == (None, None, jnp.float8_e4m3fn)


def test_a_layer_does_not_keep_its_codes():
    weight = grouped()
    codes = weakref.ref(weight.planes[0])
    layer = LayerSummary.of("packed", weight, None, "xla", None)
    del weight
    gc.collect()
    assert codes() is None
    assert layer.nbytes == 4 * 64 // 2 + 8 * 2 + 8


def test_equal_layers_share_a_row():
    layers = {
        f"model.layers.{i}.mlp.{name}": LayerSummary.of(source, grouped(), None, "pallas", None)
        for i in range(32)
        for name, source in (("down_proj", "Q6_K" if i < 8 else "Q4_K"), ("up_proj", "Q4_K"))
    }
    layers["lm_head"] = LayerSummary.of("float16", np.ones((512, 64), np.float16), None, "xla", "float weights")
    assert str(summary_of(layers, ("A note.",))).splitlines() == [
        "llama: 32 layers, width 64, 4 heads (2 KV) of 16, vocabulary 512",
        "weights: 5.7 GB; activations: bfloat16; cache: fp8_e4m3, scales 0.5 to 2",
        "attention: cudnn for prefill, pallas for decode",
        "",
        "layer                         count  shape   source   weights                   inputs  kernel  size",
        "----------------------------  -----  ------  -------  ------------------------  ------  ------  -------",
        "model.layers.*.mlp.down_proj  8      4x64    Q6_K     int4 group 32 asymmetric  -       pallas  1.22 kB",
        "model.layers.*.mlp.down_proj  24     4x64    Q4_K     int4 group 32 asymmetric  -       pallas  3.65 kB",
        "model.layers.*.mlp.up_proj    32     4x64    Q4_K     int4 group 32 asymmetric  -       pallas  4.86 kB",
        "lm_head                       1      512x64  float16  -                         -       xla     65.5 kB",
        "",
        "On XLA (lm_head): float weights",
        "A note.",
    ]


def test_html_escapes_what_a_checkpoint_can_name():
    layer = LayerSummary.of("<b>", grouped(), None, "xla", "<b>")
    page = summary_of({"<b>": layer}, ("<b>",))._repr_html_()
    assert "<b>" not in page
    assert page.count("&lt;b&gt;") == 5


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 kB"), (999_600, "1 MB"), (123_456_789, "123 MB"), (1_234e9, "1234 GB")]
)
def test_format_bytes(count, text):
    assert format_bytes(count) == text
