import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

from checkpoints_convert import KVScales, load_checkpoint
from pallas_kernels import Scheme
from pallas_kernels import target as backends
from qjax import QuantizedLinear
from qjax.model import Decoder
from qjax.weights import ModelOptions, build_model
from tests.pallas_kernels.references import E4M3, random_weight, relative_error, rounded

TOKENS = np.random.default_rng(0).integers(0, 500, (2, 12))
forward = jax.jit(Decoder.__call__)


def build(path, **options):
    return build_model(load_checkpoint(path), ModelOptions(**{"dtype": "float32"} | options))[0]


@pytest.mark.parametrize("name", ["base-opt", "gguf-qwen2-q4_k_m"])
def test_padding_on_either_side_changes_nothing(zoo, name):
    model, padded = build(zoo / name if name == "base-opt" else next((zoo / name).glob("*.gguf"))), np.full((2, 15), 9)
    padded[0, 3:], padded[1, :12] = TOKENS
    logits, want = forward(model, padded, np.array([np.arange(15) >= 3, np.arange(15) < 12])), forward(model, TOKENS)
    np.testing.assert_allclose(np.array([logits[0, 3:], logits[1, :12]]), want, atol=1e-4)
    assert np.isfinite(logits).all()


def test_rotary_positions_are_relative(zoo):
    model = build(zoo / "ct-w4a16-group128")
    np.testing.assert_allclose(forward(model, TOKENS, None, np.arange(12) + 40), forward(model, TOKENS), atol=1e-3)
    assert abs(forward(model, TOKENS, None, np.arange(12) * 2) - forward(model, TOKENS)).max() > 0.1


@pytest.mark.parametrize("width", [64, 128])
def test_short_and_long_prefills_give_each_rows_last_logits(zoo, width):
    model, lengths = build(zoo / "ct-w4a16-group128"), np.array([12, 5])
    tokens, table = np.pad(TOKENS, ((0, 0), (0, width - 12))), np.arange(4).reshape(2, 2)
    logits, _ = jax.jit(Decoder.prefill)(model, tokens, lengths, model.init_cache(4), table)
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
        options = ModelOptions(dtype="float32", kv_cache_dtype=kv_cache_dtype)
        model, _ = build_model(dataclasses.replace(checkpoint, kv_scales=KVScales(k, v)), options)
        logits, cache = jax.jit(Decoder.prefill)(
            model, TOKENS[:1], np.array([12]), model.init_cache(1), np.array([[0]])
        )
        np.testing.assert_allclose(logits[0], forward(model, TOKENS[:1])[0, -1], atol=0.02)
        return logits, np.asarray(cache[0])[0, :, :12]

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
        assert relative_error(model.layers[1].attention.qkv(x), np.hstack(want)) < 2e-4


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
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")
@pytest.mark.parametrize(("name", "kernel"), [("ct-w4a16-group128", "word_matmul"), ("fp8-block", "byte_matmul")])
def test_the_decode_step_lowers_with_its_kernels(zoo, monkeypatch, name, kernel):
    monkeypatch.setattr(backends, "hopper_obstacle", lambda: None)
    model, one = build(zoo / name, dtype="bfloat16", backend="pallas"), np.ones(1, np.int32)
    step = jax.jit(Decoder.decode).trace(model, one, one, model.init_cache(2), one[None])
    text = step.lower(lowering_platforms=("cuda",)).as_text()
    assert kernel in text
    assert "paged_attention" in text


@pytest.mark.lowering
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")
def test_a_later_chunk_lowers_with_the_kernel_that_the_summary_names(zoo, monkeypatch):
    monkeypatch.setattr(backends, "hopper_obstacle", lambda: None)
    options = ModelOptions(dtype="bfloat16", backend="xla", attention_backend="pallas")
    (model, summary), one = build_model(load_checkpoint(zoo / "fp8-block"), options), np.ones(1, np.int32)
    step = jax.jit(Decoder.prefill).trace(model, np.ones((1, 64), np.int32), one, model.init_cache(2), one[None], one)
    assert "paged_chunk_attention" in step.lower(lowering_platforms=("cuda",)).as_text()
    assert summary.attention["later chunks"] == "pallas"


def test_an_old_jax_on_a_hopper_gpu_says_so(zoo, monkeypatch):
    monkeypatch.setattr(backends, "compute_capability", lambda: 9.0)
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.warns(UserWarning, match="slower XLA backend.*need jax 0.11.2"):
        build(zoo / "base-opt")
    with pytest.raises(ValueError, match=r"need jax 0\.11\.2"):
        ModelOptions(backend="pallas")
