"""`calibration=`: its texts, GPTQ against the paper's steps, what is seen of a model, and whole loads."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qjax
from checkpoints_convert import load_checkpoint, read_config
from pallas_kernels import Scheme, Sum, quantize
from qjax.calibration import gptq, texts, watching
from qjax.calibration.statistics import Cached
from qjax.weights import ModelOptions, build_model
from tests.families import tiny_models as tiny

TOKENIZER = tiny.__file__.replace("tiny_models.py", "data/gemma3.gguf")
SAMPLES = [np.random.default_rng(size).integers(3, tiny.VOCABULARY, size).tolist() for size in (200, 30, 250, 100)]


def load(folder, **options):
    return qjax.load(folder, tokenizer=TOKENIZER, max_num_seqs=1, dtype="float32", **options)


def test_a_file_is_read_as_people_save_it(tmp_path):
    (file := tmp_path / "text.txt").write_bytes("\ufeffcafé\r\n\r\ntwo".encode())
    assert texts.read_texts(file) == texts.read_texts(str(file)) == ["café\n\ntwo"]
    for data, message in [("é".encode("latin-1"), "not UTF-8"), ("a".encode("utf-16"), "UTF-16"), (b" \n", "no text")]:
        file.write_bytes(data)
        with pytest.raises(ValueError, match=message):
            texts.read_texts(file)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ("Some text, and not a file.", "Texts go in a list"),
        ([], "a list of texts"),
        ([5, 6, 7], "lists of token ids"),
        ([[{"role": "user", "content": "Hello"}]], "apply_chat_template"),
        (["x" * 2**20] * 9, "at most 8,388,608"),
    ],
    ids=range(5),
)
def test_bad_texts_are_refused_before_any_checkpoint_is_opened(calibration, message):
    with pytest.raises(ValueError, match=message):
        qjax.load("no/such/folder", quantization="w4a16", calibration=calibration)


def test_calibration_with_nothing_to_set_is_refused(zoo):
    with pytest.raises(ValueError, match="nothing to do"):
        qjax.load(zoo / "base-opt", calibration=SAMPLES)


def test_long_texts_are_cut_with_their_bos_and_short_ones_share_a_row():
    long, tokenizer = [1, *range(3, 303)], types.SimpleNamespace(bos_token_id=1)
    first, second = texts.batches([long, [], [7, 8]], tokenizer, read_config(tiny.MISTRAL))
    assert first.token_ids[0].tolist() == long[:256] and first.texts.real.all()
    assert second.token_ids[second.texts.real].tolist() == [1, *long[256:], 7, 8]
    assert second.positions[second.texts.real].tolist() == [*range(46), 0, 1]


def papers_gptq(w, hessian, scale, zero_point, nearest):
    """Algorithm 1 of Frantar et al., a column at a time and with the inverse, in float64."""
    order = np.argsort(-np.diag(hessian), kind="stable")
    w, upper = w[:, order].astype(np.float64), np.linalg.cholesky(np.linalg.inv(hessian[order][:, order])).T
    for at, column in enumerate(order):
        rounded = (nearest(w[:, at] / scale[:, column] + zero_point[:, column]) - zero_point[:, column]) * scale[
            :, column
        ]
        w[:, at:] -= np.outer((w[:, at] - rounded) / upper[at, at], upper[at, at:])
    return w[:, np.argsort(order)]


@pytest.mark.parametrize(
    ("scheme", "nearest"),
    [
        (Scheme(4, "int", "group", 32, symmetric=False), lambda x: np.clip(x.round(), -8, 7)),
        pytest.param(
            Scheme(8, "float", "block", block_size=(16, 32)),
            lambda x: np.clip(x, -448, 448).astype(jnp.float8_e4m3fn).astype(np.float64),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["int4", "fp8"],
)
def test_gptq_takes_the_papers_steps(scheme, nearest):
    rng = np.random.default_rng(0)
    w, mixing = rng.normal(size=(24, 70)).astype(np.float32), rng.normal(size=(70, 70)) / np.arange(1, 71)[:, None]
    x, unseen = (rng.normal(size=(2, 2000, 70)) @ mixing).astype(np.float32)
    x[:, 5] = unseen[:, 5] = 0  # an input that is never on
    packed = gptq.gptq(w, x.T @ x, np.float32(len(x)), scheme, True)
    scale, *zero_point = (np.asarray(grid.refine(w.shape, (1, 1)).values, np.float64) for grid in packed.grids)
    hessian = np.asarray(jax.jit(gptq._damped)(x.T @ x, len(x)), np.float64)
    got = np.asarray(packed.dequantize())
    np.testing.assert_allclose(got, papers_gptq(w, hessian, scale, *(zero_point or [0 * scale]), nearest), atol=1e-5)

    without_inputs = np.asarray(gptq.gptq(w, np.zeros((70, 70), np.float32), np.float32(0), scheme, True).dequantize())
    assert abs(without_inputs - w).mean() < abs(got - w).mean()
    assert np.square(unseen @ (got - w).T).mean() < 0.4 * np.square(unseen @ (without_inputs - w).T).mean()


def test_cache_scales_leave_room_and_suit_a_steady_channel():
    keys = np.random.default_rng(0).normal(size=(1, 65, 2, 8)).astype(np.float32) / 100
    keys[..., 0, 0], keys[..., 1, 0], keys[:, -1] = 17, 1700, 1e9  # half way between two codes; too large; padding
    real = np.arange(65)[None] < 64
    scales = jax.jit(Cached.of, static_argnums=3)(keys, 0 * keys, real, 3).scales()
    codes = keys[0, 0, :, 0] / scales[:, 0]
    assert ((codes > 112) & (codes <= 224)).all() and (scales[:, 1] == 1).all()
    np.testing.assert_allclose(codes.astype(jnp.float8_e4m3fn).astype(np.float32), codes, rtol=0.003)


def test_a_latent_cache_has_one_scale_for_its_row(tmp_path):
    config = tiny.DEEPSEEK | tiny.ONE_LAYER | {"first_k_dense_replace": 1}
    summary = load(tiny.write_case(tmp_path, tiny.Case(config)), kv_cache_dtype="fp8", calibration=SAMPLES).summary()
    assert summary.k_scales[0, 0] == summary.v_scales[0, 0] < 0.1


@pytest.mark.slow
def test_each_expert_sees_the_real_tokens_that_chose_it(tmp_path):
    folder = tiny.write_case(tmp_path, tiny.Case(tiny.QWEN3_MOE | tiny.ONE_LAYER))
    model = build_model(load_checkpoint(folder), ModelOptions(dtype="float32"))
    (batch,), places = texts.batches(SAMPLES[:2], None, model.config), (("expand", 0), ("contract",), ("router",))
    x = np.random.default_rng(0).normal(size=(1, 256, 64)).astype(np.float32)
    seen = watching.watch(lambda mlp, _, x: mlp(x), places, 3, model.layers[0].mlp, batch, Sum.of(x))
    outer, inner, router = (seen[str(place)] for place in places)

    weights = {name: each.astype(np.float32) for name, each in tiny.seeded_weights(tiny.QWEN3_MOE).items()}
    x = x[0, :230]
    chosen = np.argsort(-x @ weights["model.layers.0.mlp.gate.weight"].T)[:, :3]
    assert (router.tokens, router.least, outer.most) == (230, x.min(), x.max())
    for expert in range(6):
        own = x[(chosen == expert).any(1)]
        gate, up = (
            own @ weights[f"model.layers.0.mlp.experts.{expert}.{name}_proj.weight"].T for name in ("gate", "up")
        )
        for got, rows in ((outer, own), (inner, gate / (1 + np.exp(-gate)) * up)):
            assert got.tokens[expert] == len(own)
            np.testing.assert_allclose(got.products[expert], rows.T @ rows, atol=1e-4 * abs(rows.T @ rows).max())


@pytest.mark.slow
def test_a_calibrated_model_has_its_scales_and_reopens_the_same(tmp_path, capsys):
    config = tiny.MIXTRAL | {"tie_word_embeddings": True}
    folder, weights = tiny.write_case(tmp_path / "float", tiny.Case(config)), tiny.seeded_weights(config)
    recipe = {"*": "w8a8-static", "lm_head": "w6a16-g32"}
    llm = load(folder, quantization=recipe, calibration=SAMPLES, kv_cache_dtype="fp8", progress=True)
    assert "Calibrating" in capsys.readouterr().err
    summary = llm.summary()
    assert {each.source for each in summary.layers.values()} == {"w8a8-static gptq", "w6a16-g32 gptq", "bfloat16"}

    x = weights["model.embed_tokens.weight"].astype(np.float32)[np.concatenate(SAMPLES)]
    x *= weights["model.layers.0.input_layernorm.weight"] / np.sqrt(np.square(x).mean(1, keepdims=True) + 1e-5)
    assert summary.layers["model.layers.0.self_attn.v_proj"].inputs.scale == pytest.approx(abs(x).max() / 127.5, 1e-5)
    values = x @ weights["model.layers.0.self_attn.v_proj.weight"].astype(np.float32).T
    assert 112 < abs(values).max() / summary.v_scales[0, 0] <= 224

    llm.save(tmp_path / "saved")
    again = load(tmp_path / "saved")
    assert str(again.summary()) == str(summary)
    for a, b in zip(jax.tree.leaves(llm.model), jax.tree.leaves(again.model), strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.exhaustive
def test_a_quantized_checkpoint_gets_cache_scales_and_keeps_its_weights(zoo):
    plain = qjax.load(zoo / "ct-w4a16-group128", max_num_seqs=1)
    scaled = qjax.load(zoo / "ct-w4a16-group128", max_num_seqs=1, kv_cache_dtype="fp8_e5m2", calibration=["Some text."])
    assert (scaled.summary().k_scales != 1).all()
    assert all(jax.tree.leaves(jax.tree.map(np.array_equal, plain.model.layers[1].mlp, scaled.model.layers[1].mlp)))
    with pytest.raises(ValueError, match="needs a float checkpoint"):
        qjax.load(zoo / "ct-w4a16-group128", quantization="w8a16", calibration=["Some text."])


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error:Calibration saw no inputs")
@pytest.mark.parametrize("name", ["gemma4-odd", "gpt-oss", "deepseek", "qwen3_5-moe-odd-w4a16"])
def test_gptq_helps_each_kind_of_layer_on_the_texts_that_it_saw(name, tmp_path):
    folder, ids = tiny.write_case(tmp_path / name, tiny.CASES[name]._replace(format="float")), np.array(SAMPLES[:1])
    options = {"quantization": "w3a16-g32", "kv_cache_dtype": "fp8"}
    load(folder, calibration=ids, **options).save(tmp_path / "saved")
    models = load(folder), load(folder, **options), load(tmp_path / "saved")
    exact, nearest, calibrated = (np.asarray(llm.model(ids)) for llm in models)
    assert (models[2].summary().k_scales[list(models[2].model.attention), 0] != 1).all()
    assert np.square(calibrated - exact).mean() < 0.9 * np.square(nearest - exact).mean()


@pytest.mark.exhaustive
def test_a_mesh_gets_the_same_weights(tmp_path):
    folder, ids = tiny.write_case(tmp_path, tiny.Case(tiny.MISTRAL | tiny.ONE_LAYER)), np.array(SAMPLES[1:2])
    options = {"quantization": {"*": "w4a16-g32", "embed_tokens": "w8a16"}, "calibration": SAMPLES}
    one, two = (load(folder, tensor_parallel_size=size, **options).model for size in (1, 2))
    np.testing.assert_allclose(one(ids), two(ids), atol=1e-4)
    table = quantize(tiny.seeded_weights(tiny.MISTRAL)["model.embed_tokens.weight"], Scheme(8))
    np.testing.assert_array_equal(one.embed_tokens.dequantize(), table.dequantize())
