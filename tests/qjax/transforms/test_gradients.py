"""Gradients through packed weights, against those of the dequantized model."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import qjax
from checkpoints_convert import load_checkpoint
from pallas_kernels import Target
from qjax.bench.shapes import shape_of
from qjax.transforms import likelihood
from qjax.weights.adapters import adapters_of
from tests.pallas_kernels.references import relative_error
from tests.qjax.model import plain_llama
from tests.qjax.model.models import build, for_cuda, needs_kernels, outline
from tests.qjax.model.test_sharding import awkward_checkpoint, mesh_of

TOKENS, LENGTHS = np.random.default_rng(0).integers(0, 300, (2, 9)), np.array([9, 6])
REAL = np.arange(1, 9) < LENGTHS[:, None]
slow = pytest.mark.slow


def adapted(checkpoint, **options):
    """With an adapter on every linear layer, and both of its factors random."""
    model = build(checkpoint, **{"kv_cache_dtype": "model"} | options)
    model = qjax.lora.add(
        model, rank=2, alpha=3, targets=[path for path, *_ in model.projections()], key=jax.random.key(0)
    )
    rng = np.random.default_rng(0)
    for adapter in adapters_of(model).values():
        adapter.lora_b.set_value(jnp.asarray(rng.normal(0, 0.05, adapter.lora_b.shape), jnp.float32))
    return model


def factors(model):
    return {path: (each.lora_a.get_value(), each.lora_b.get_value()) for path, each in adapters_of(model).items()}


def loss(model):
    return qjax.token_logprobs(model, TOKENS, LENGTHS, temperature=0.7).sum()


def loss_and_gradients(model):
    graph, adapters, frozen = nnx.split(model, nnx.Param, ...)
    step = jax.jit(jax.value_and_grad(lambda adapters, frozen: loss(nnx.merge(graph, adapters, frozen))))
    value, gradients = step(adapters, frozen)
    return value, factors(nnx.merge(graph, gradients, frozen))


def plain_loss_and_gradients(checkpoint, adapters):
    def plain_loss(adapters, weights):
        weights = {"lm_head.weight": weights["model.embed_tokens.weight"]} | weights
        for path, (a, b) in adapters.items():
            weights[f"{path}.weight"] += 1.5 * jnp.matmul(b, a, precision="highest")
        logprobs = jax.nn.log_softmax(plain_llama.logits(checkpoint.config, weights, TOKENS)[:, :-1] / 0.7)
        return (jnp.take_along_axis(logprobs, TOKENS[:, 1:, None], 2)[..., 0] * REAL).sum()

    return jax.jit(jax.value_and_grad(plain_loss))(jax.device_get(adapters), plain_llama.dequantized(checkpoint))


def worst_error(got, want):
    return max(jax.tree.leaves(jax.tree.map(lambda a, b: relative_error(a, np.asarray(b)), got, want)))


@pytest.mark.parametrize(
    "source",
    [
        "gguf-qwen2-q4_k_m/model.gguf",
        *(pytest.param(name, marks=slow) for name in ("ct-w4a16-group128", "gguf-qwen2-iq4_xs/model.gguf")),
        *(pytest.param(name, marks=slow) for name in ("ct-marlin24-channel", "gguf-llama3-q8_0/model.gguf")),
    ],
)
def test_gradients_are_the_dequantized_models(zoo, source, record_property):
    checkpoint = load_checkpoint(zoo / source)
    model = adapted(checkpoint)
    error = worst_error(loss_and_gradients(model), plain_loss_and_gradients(checkpoint, factors(model)))
    record_property("gap", (source, "gradient", error, 1e-4))
    assert error < 1e-4


@slow
@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("case", ["act-order", "nvfp4"])
def test_gradients_on_a_mesh_are_the_dequantized_models(case):
    checkpoint = awkward_checkpoint(case)
    model = adapted(checkpoint, mesh=mesh_of(2, 4))
    assert worst_error(loss_and_gradients(model), plain_loss_and_gradients(checkpoint, factors(model))) < 1e-4


@slow
@pytest.mark.parametrize("source", ["fp8-static-k-v-scale", "fp8-block", "ct-w8a8-dynamic-channel"])
def test_rounded_inputs_and_caches_pass_gradients_through(zoo, source):
    """Rounding moves the activations by some percent. Were it differentiated, nothing would come back."""
    checkpoint = load_checkpoint(zoo / source)
    model = adapted(checkpoint, kv_cache_dtype="fp8")
    (_, got), (_, want) = loss_and_gradients(model), plain_loss_and_gradients(checkpoint, factors(model))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.vdot(a, b) > 0.9 * np.linalg.norm(a) * np.linalg.norm(b) > 0


def test_token_logprobs_in_chunks_and_hidden_states(zoo, monkeypatch):
    checkpoint = load_checkpoint(zoo / "ct-w4a16-group128")
    model, weights = build(checkpoint), plain_llama.dequantized(checkpoint)
    monkeypatch.setattr(likelihood, "MOST_LOGITS_AT_ONCE", 5 * checkpoint.config.vocab_size)
    padded, temperature = np.where(np.arange(9) < LENGTHS[:, None], TOKENS, -100), np.array([1, 0.5])
    got = qjax.token_logprobs(model, padded, LENGTHS, temperature=temperature, remat=False)

    plain = jax.jit(
        lambda w: [f(checkpoint.config, w, TOKENS) for f in (plain_llama.logits, plain_llama.hidden_states)]
    )
    logits, states = plain(weights)
    want = np.take_along_axis(jax.nn.log_softmax(logits[:, :-1] / temperature[:, None, None]), TOKENS[:, 1:, None], 2)
    np.testing.assert_allclose(got, want[..., 0] * REAL, atol=1e-4)
    assert worst_error(list(jax.jit(lambda model: model.hidden_states(TOKENS))(model)), states) < 1e-5


@slow
def test_float_leaves_get_their_true_gradients_and_vmap_gives_each_examples(zoo):
    checkpoint = load_checkpoint(zoo / "ct-w4a16-group128")
    model = build(checkpoint)
    model = jax.tree.map(
        lambda leaf: leaf.astype(jnp.float32) if leaf.dtype in (jnp.bfloat16, jnp.float16) else leaf, model
    )
    each = jax.grad(lambda model, row: model(row[None])[0, -1, 7], allow_int=True)

    def picked(model, row):
        gradient = each(model, row)
        layer = gradient.layers[0]
        return gradient.embed_tokens, layer.mlp_norm.weight, layer.mlp.contract.linear.weight.scale[0].values

    got = jax.jit(jax.vmap(picked, (None, 0)))(model, TOKENS)
    plain = jax.grad(lambda weights, row: plain_llama.logits(checkpoint.config, weights, row[None])[0, -1, 7])
    weights = plain_llama.dequantized(checkpoint)
    want, down = jax.jit(jax.vmap(plain, (None, 0)))(weights, TOKENS), "model.layers.0.mlp.down_proj.weight"
    scale = np.asarray(model.layers[0].mlp.contract.linear.weight.scale[0].values)
    by_scale = (want[down] * weights[down]).reshape(2, *scale.shape, -1).sum(-1) / scale
    names = ("model.embed_tokens.weight", "model.layers.0.post_attention_layernorm.weight")
    assert worst_error(got, (*(want[name] for name in names), by_scale)) < 1e-4


def traced_step(config, tokens, target="auto", format="w4a16"):
    def step(model, ids):
        graph, adapters, frozen = nnx.split(model, nnx.Param, ...)
        return jax.grad(lambda each: qjax.token_logprobs(nnx.merge(graph, each, frozen), ids, [tokens]).sum())(adapters)

    model = jax.eval_shape(lambda model: qjax.lora.add(model, key=jax.random.key(0)), outline(config, format, target))
    return jax.jit(step).trace(model, jax.ShapeDtypeStruct((1, tokens), jnp.int32))


@slow
def test_the_backward_pass_holds_one_widened_weight_and_a_chunk_of_logits(monkeypatch):
    config = shape_of("tiny", hidden_size=1024, intermediate_size=4096, num_hidden_layers=6)
    largest = 2 * 4096 * 1024 * 4  # gate and up, which a CPU multiplies in float32
    assert traced_step(config, 16).lower().compile().memory_analysis().temp_size_in_bytes < 2.5 * largest

    monkeypatch.setattr(likelihood, "MOST_LOGITS_AT_ONCE", 2**20)
    config = shape_of("tiny", vocab_size=2**15, hidden_size=64, num_hidden_layers=1)
    assert traced_step(config, 512).lower().compile().memory_analysis().temp_size_in_bytes < 512 * 2**15 * 4 / 2


@slow
@pytest.mark.lowering
@needs_kernels
@pytest.mark.parametrize(("format", "kernels"), [("w4a16", ["word_matmul", "widen_words"]), ("fp8", ["byte_matmul"])])
def test_a_training_step_lowers_with_its_kernels(format, kernels):
    target = dataclasses.replace(Target.H100, attention_backend="xla")  # cuDNN lowers only beside its GPU
    text = for_cuda(traced_step(shape_of("tiny"), 16, target, format))
    assert [kernel for kernel in kernels if kernel not in text] == []
