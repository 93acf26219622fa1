import dataclasses
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from checkpoints_convert import StoredTensor, load_checkpoint, spec
from pallas_kernels import Grid, InputQuantizer, QuantizedArray, Scheme
from qjax.bench.shapes import shape_of
from qjax.model.origins import Origin
from qjax.summary import Summary, _layer, format_bytes
from qjax.weights import ModelOptions, build_model

CODES = np.ones((4, 64), np.int8)
GROUPS = Scheme(4, strategy="group", group_size=32, symmetric=False)
SCALES = np.arange(1, 9, dtype=np.float16).reshape(4, 2)
ZEROS = np.arange(-4, 4, dtype=np.int8).reshape(4, 2)


def grouped():
    return QuantizedArray.from_codes(CODES, SCALES, GROUPS, ZEROS)


def layer_of(source, weight, inputs=None, reason=None):
    stored = StoredTensor(source, lambda: weight)
    origin = Origin.of(spec.Tensor("up", "linear", weight.shape), weight, stored, source)
    return _layer(dataclasses.replace(origin, no_kernel=reason), stored, inputs, 0, "pallas")


def summary_of(layers, notes=()):
    config = shape_of("tiny", hidden_size=64, num_hidden_layers=32)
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
    weights = layer_of("packed", grouped()).weights
    assert (weights.bits, weights.type, weights.strategy, weights.group_size) == (4, "int", "group", 32)
    assert (weights.symmetric, weights.dynamic, weights.block_size, weights.dtype) == (False, False, None, np.int8)
    np.testing.assert_array_equal(weights.scale, SCALES.astype(np.float32), strict=True)
    np.testing.assert_array_equal(weights.zero_point, ZEROS)


def test_a_summary_can_be_pickled():
    layers = {"up": layer_of("Q4_1", grouped(), InputQuantizer(Scheme(8, strategy="tensor"), np.float32(0.5)))}
    copied = pickle.loads(pickle.dumps(summary_of(layers)))
    assert str(copied) == str(summary_of(layers)) and copied.layers["up"].inputs.scale == 0.5
    np.testing.assert_array_equal(copied.layers["up"].weights.zero_point, ZEROS)


def test_nested_scales_are_multiplied_out():
    by_row = np.array([[1], [2], [3], [4]], np.float16)
    nested = dataclasses.replace(grouped(), scale=(Grid(by_row, (1, 64)), Grid(ZEROS, (1, 32))))
    np.testing.assert_array_equal(layer_of("Q4_K", nested).weights.scale, by_row * ZEROS)


def test_static_inputs_have_scalars_and_dynamic_ones_have_none():
    static = InputQuantizer(Scheme(strategy="tensor", symmetric=False), np.float32(0.25), np.int8(-3))
    layer = layer_of("float16", np.ones((4, 64), np.float16), static)
    assert layer.weights is None
    assert (layer.inputs.scale.tolist(), layer.inputs.zero_point.tolist()) == (0.25, -3)

    dynamic = InputQuantizer(Scheme(type="float", strategy="token", dynamic=True))
    inputs = layer_of("fp8", grouped(), dynamic).inputs
    assert (inputs.scale, inputs.zero_point, inputs.dtype) == (None, None, jnp.float8_e4m3fn)


def test_a_summary_keeps_no_weights_and_still_has_their_scales(zoo):
    with qjax.load(zoo / "ct-w4a16-group128", max_num_seqs=1) as llm:
        summary, leaves = llm.summary(), [weakref.ref(leaf) for leaf in jax.tree.leaves(llm.model)]
    gc.collect()
    assert not any(leaf() is not None for leaf in leaves)
    path = "model.layers.1.self_attn.k_proj"
    stored = load_checkpoint(zoo / "ct-w4a16-group128").tensors[f"{path}.weight"].read()
    np.testing.assert_array_equal(summary.layers[path].weights.scale, stored.scale[0].values.astype(np.float32))
    assert summary.layers[path].nbytes == stored.nbytes


def test_the_summary_is_of_the_model_that_was_set(zoo):
    path = "model.decoder.layers.0.fc1"
    with qjax.load(zoo / "base-opt", max_num_seqs=1) as llm:
        before = llm.summary()
        llm.model = build_model(load_checkpoint(zoo / "base-opt"), ModelOptions(quantization="w8a16"))
        assert (before.layers[path].weights, llm.summary().layers[path].weights.bits) == (None, 8)
        assert llm.summary().weight_bytes < before.weight_bytes
        llm.model = qjax.lora.add(llm.model, 1, targets="fc1", key=jax.random.key(0))
        assert "A LoRA adapter changes 2 of these layers." in llm.summary().notes


def test_equal_layers_share_a_row():
    layers = {
        f"model.layers.{i}.mlp.{name}": layer_of(source, grouped())
        for i in range(32)
        for name, source in (("down_proj", "Q6_K" if i < 8 else "Q4_K"), ("up_proj", "Q4_K"))
    }
    layers["lm_head"] = layer_of("float16", np.ones((512, 64), np.float16), reason="float weights")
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
    layer = layer_of("<b>", grouped(), reason="<b>")
    page = summary_of({"<b>": layer}, ("<b>",))._repr_html_()
    assert "<b>" not in page
    assert page.count("&lt;b&gt;") == 5


@pytest.mark.parametrize(
    ("count", "text"), [(0, "0 kB"), (999_600, "1 MB"), (123_456_789, "123 MB"), (1_234e9, "1234 GB")]
)
def test_format_bytes(count, text):
    assert format_bytes(count) == text
