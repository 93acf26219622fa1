import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import qjax
from checkpoints_convert import KVScales, load_checkpoint, random_checkpoint
from pallas_kernels import Scheme, Target
from qjax import QuantizedLinear
from qjax.bench.shapes import shape_of
from qjax.weights import ModelOptions
from tests.pallas_kernels.references import E4M3, random_weight, relative_error, rounded
from tests.qjax.model.models import ONLY_KERNELS, build, for_cuda, forward, needs_kernels, traced_step

TOKENS = np.random.default_rng(0).integers(0, 500, (2, 12))


@pytest.mark.parametrize("name", ["base-opt", "gguf-qwen2-q4_k_m"])
def test_padding_on_either_side_changes_nothing(zoo, name):
    model, padded = build(zoo / name if name == "base-opt" else next((zoo / name).glob("*.gguf"))), np.full((2, 15), 9)
    padded[0, 3:], padded[1, :12] = TOKENS
    logits, want = forward(model, padded, np.array([np.arange(15) >= 3, np.arange(15) < 12])), forward(model, TOKENS)
    np.testing.assert_allclose(np.array([logits[0, 3:], logits[1, :12]]), want, atol=1e-4)
    assert np.isfinite(logits).all()


def test_rotary_positions_are_relative(zoo):
    model = build(zoo / "ct-w4a16-group128")
    mask = np.ones_like(TOKENS)  # without one, each jump would begin a text
    plain, shifted, stretched = (
        forward(model, TOKENS, mask, np.arange(12) * a + b) for a, b in [(1, 0), (1, 40), (2, 0)]
    )
    np.testing.assert_allclose(shifted, plain, atol=1e-3)
    np.testing.assert_allclose(plain, forward(model, TOKENS), atol=1e-4)
    assert abs(stretched - plain).max() > 0.1


@pytest.mark.parametrize("width", [64, 128])
def test_short_and_long_prefills_give_each_rows_last_logits(zoo, width):
    """In the longer, the last layer drops the other tokens."""
    model, lengths = build(zoo / "ct-w4a16-group128"), np.array([12, 5])
    logits, _ = qjax.prefill(model, qjax.init_cache(model, 2, 128), np.pad(TOKENS, ((0, 0), (0, width - 12))), lengths)
    np.testing.assert_allclose(logits, forward(model, TOKENS)[[0, 1], lengths - 1], atol=1e-4)


def test_bad_token_ids(zoo):
    model = build(zoo / "base-opt")
    for ids, message in [([1, 2], "shape"), ([[1.0]], "integers"), ([[1, 9999]], "9999 is outside"), ([[-1]], "-1 is")]:
        with pytest.raises(ValueError, match=message):
            model(ids)
    with pytest.raises(ValueError, match="learned"):
        model(np.zeros((1, model.config.max_position_embeddings + 1), int))
    assert np.isnan(forward(model, np.array([[9999]]))).all()  # a trace cannot raise


def test_quantizing_twice_is_refused(zoo):
    with pytest.raises(ValueError, match="needs a float checkpoint"):
        build(zoo / "ct-w4a16-group128", quantization="w4a16")


def test_the_cache_holds_scaled_and_rounded_keys_and_values(zoo):
    """The parity tolerances would pass a cache that skipped either, so the first layer's is read directly."""
    checkpoint = load_checkpoint(zoo / "ct-w4a16-group128")
    config = checkpoint.config
    k, v = np.random.default_rng(0).uniform(0.002, 0.05, (2, 2, config.num_key_value_heads)).astype(np.float32)

    def first_layer(kv_cache_dtype):
        model = build(dataclasses.replace(checkpoint, kv_scales=KVScales(k, v)), kv_cache_dtype=kv_cache_dtype)
        logits, cache = qjax.prefill(model, qjax.init_cache(model, 1, 12), TOKENS[:1], [12])
        np.testing.assert_allclose(logits[0], forward(model, TOKENS[:1])[0, -1], atol=0.02)
        return logits, np.asarray(cache._state[0])[0, 0, :, :12]

    (plain_logits, plain), (logits, stored) = first_layer("model"), first_layer("auto")
    scales = np.repeat(np.stack([k[0], v[0]], 1), config.head_dim, axis=1)[:, None]
    want = np.clip(plain.view(np.float32) / scales, -448, 448).astype(E4M3)
    assert (stored.view(E4M3) != want).mean() < 0.002  # only ties may differ
    assert abs(logits - plain_logits).max() > 0.02  # attention saw the rounding, with no cache read


def test_each_layer_rounds_its_input_with_the_checkpoints_scale(zoo):
    for path in zoo.glob("*static*"):
        checkpoint, model = load_checkpoint(path), build(path)
        x = np.random.default_rng(0).normal(size=(5, model.config.hidden_size)).astype(np.float32)
        want = []
        for name in (f"model.layers.1.self_attn.{each}_proj" for each in "qkv"):
            inputs, weight = checkpoint.input_schemes[name], checkpoint.tensors[f"{name}.weight"].read()
            zero_point = 0 if inputs.zero_point is None else inputs.zero_point
            want.append(rounded(x, inputs.scheme, inputs.scale, zero_point) @ np.asarray(weight.dequantize()).T)
        assert relative_error(model.layers[1].mixer.expand.product(x, np.float32), np.hstack(want)) < 2e-4


def test_a_linear_layer_in_a_users_module():
    (weight, matrix), bias, inputs = (
        random_weight("fp8-channel", (24, 96)),
        np.arange(24.0),
        Scheme(8, "float", "token", dynamic=True),
    )
    network = nnx.Sequential(QuantizedLinear(weight, bias=bias, inputs=inputs), jax.nn.relu)
    x = np.random.default_rng(0).normal(size=(3, 96)).astype(np.float32)
    got = jax.jit(lambda network, x: network(x))(network, x)
    assert relative_error(got, np.maximum(rounded(x, inputs) @ matrix.T + bias, 0)) < 1e-5


@pytest.mark.lowering
@needs_kernels
@pytest.mark.parametrize(("name", "kernel"), [("ct-w4a16-group128", "vector_matmul"), ("fp8-block", "byte_matmul")])
def test_the_decode_step_lowers_with_its_kernels(zoo, name, kernel):
    text = for_cuda(traced_step(build(zoo / name, dtype="bfloat16", backend=ONLY_KERNELS)))
    assert kernel in text
    assert "paged_attention" in text


@pytest.mark.lowering
@needs_kernels
def test_a_mixed_step_lowers_with_the_kernels_that_the_summary_names(zoo):
    target = dataclasses.replace(Target.H100, backend="xla", attention_backend="pallas")
    model = build(zoo / "fp8-block", dtype="bfloat16", backend=target)
    text = for_cuda(traced_step(model, 2, 128, mixed=True))
    assert "paged_chunk_attention" in text and "paged_attention" in text and "byte_matmul" not in text
    assert model.layers[0].mixer.choice(model.dtype)[:2] == ("pallas", "pallas")


@needs_kernels
def test_64_bit_numbers_leave_a_gpu_on_xla_and_say_so(zoo):
    with jax.enable_x64(), pytest.warns(UserWarning, match="slower XLA backend.*jax_enable_x64"):
        model = build(zoo / "ct-w4a16-group128", dtype="bfloat16", backend=Target.H100)
        assert "mosaic_gpu" not in for_cuda(traced_step(model, 1))


def test_an_old_jax_on_a_hopper_gpu_says_so(zoo, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.warns(UserWarning, match="slower XLA backend.*need jax 0.11.2"):
        build(zoo / "base-opt", backend=Target.H100)
    with pytest.raises(ValueError, match=r"need jax 0\.11\.2"):
        ModelOptions(backend=ONLY_KERNELS)


def test_rare_mixes_of_types_launch_apart_and_give_the_same(monkeypatch):
    checkpoint, ids = random_checkpoint(shape_of("tiny", num_hidden_layers=2), "gguf_varied"), np.array([[3, 1, 4]])
    usual = build(checkpoint)
    monkeypatch.setattr("qjax.weights.loader._LEAST_SHARE_FOR_A_KERNEL", 0.6)
    apart = build(checkpoint)
    assert not any(block.mixer.expand.apart for block in usual.layers)
    assert any(block.mixer.expand.apart for block in apart.layers)
    np.testing.assert_allclose(forward(apart, ids), forward(usual, ids), atol=1e-5)
