import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import qjax
from checkpoints_convert.peft import LowRank, read_adapter, write_adapter
from qjax.model import Decoder
from qjax.model.adapters import adapters_of
from tests.qjax.engine.conftest import compiles  # noqa: F401
from tests.qjax.test_saving import assert_same_bits

forward = jax.jit(Decoder.__call__)
KEY = np.array([0, 1], np.uint32)
FIRST = "base_model.model.model.decoder.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(zoo):
    return qjax.load(zoo / "base-opt", dtype="float32").model


@pytest.fixture(scope="module")
def from_peft(zoo):
    return zoo.parent / "peft-opt"


def randomized(model):
    rng = np.random.default_rng(0)
    for adapter in adapters_of(model).values():
        adapter.lora_b.set_value(jnp.asarray(rng.normal(0, 0.05, adapter.lora_b.shape), jnp.float32))
    return model


def test_an_adapter_written_by_peft_gives_its_logits(zoo, base, from_peft):
    expected = np.load(from_peft / "expected.npz")
    llm = qjax.load(zoo / "base-opt", dtype="float32", adapter=from_peft)
    np.testing.assert_allclose(forward(llm.model, expected["token_ids"]), expected["logits"], atol=2e-4)
    assert abs(forward(base, expected["token_ids"]) - expected["logits"]).max() > 1
    with pytest.raises(ValueError, match=r"qjax\.lora\.save"):
        llm.save(from_peft / "never-made")


@pytest.mark.parametrize("targets", [None, ["q_proj", "1.fc2", "lm_head"], "peft's"], ids=str)
def test_peft_reads_our_adapter_with_the_same_logits(zoo, base, from_peft, tmp_path, targets):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    if targets == "peft's":
        model = qjax.lora.load(base, from_peft)
    else:
        model = randomized(qjax.lora.add(base, rank=4, alpha=6, targets=targets, key=KEY))
    qjax.lora.save(model, tmp_path)
    theirs = AutoModelForCausalLM.from_pretrained(zoo / "base-opt", dtype=torch.float32)
    ids = np.arange(3, 9)[None]
    want = peft.PeftModel.from_pretrained(theirs, tmp_path).eval()(torch.tensor(ids)).logits.detach().numpy()
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(forward(model, ids), want, atol=2e-4)


def test_saving_and_loading_keeps_every_bit_and_the_folders_other_files(base, from_peft, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for model in (qjax.lora.load(base, from_peft), randomized(qjax.lora.add(base, 3, 7, ["fc1", "lm_head"], key=KEY))):
        qjax.lora.save(model, tmp_path)
        saved, original = adapters_of(qjax.lora.load(base, tmp_path)), adapters_of(model)
        assert {path: each.scale for path, each in saved.items()} == pytest.approx(
            {path: each.scale for path, each in original.items()}, rel=1e-12
        )
        assert_same_bits(jax.tree.leaves(saved), jax.tree.leaves(original))
    assert {path.name for path in tmp_path.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "notes.txt",
    }


def test_adapters_are_the_only_parameters_and_the_base_is_shared_and_unchanged(base):
    tuned = qjax.lora.add(base, rank=2, targets="v_proj", key=KEY)
    parameters, frozen = (jax.tree.leaves(state) for state in nnx.state(tuned, nnx.Param, ...))
    assert [each.shape for each in parameters] == [(2, 128), (128, 2)] * base.config.num_hidden_layers
    assert not any(np.any(b) for b in parameters[1::2])
    assert set(map(id, frozen)) == set(map(id, jax.tree.leaves(base)))
    assert not adapters_of(base)


def test_a_layer_that_transformers_fuses_is_written_whole_and_read_in_parts(tmp_path):
    shapes = {f"0.self_attn.{name}_proj": (rows, 5) for name, rows in zip("qkvo", (4, 2, 2, 5), strict=True)}
    rng = np.random.default_rng(0)
    changes = {
        path: LowRank(rng.normal(size=(rank, 5)), rng.normal(size=(shapes[path][0], rank)), scale)
        for path, rank, scale in [("0.self_attn.q_proj", 2, 0.5), ("0.self_attn.v_proj", 1, 3.0)]
    }
    write_adapter(tmp_path, changes, "phi3", shapes)
    stored = read_adapter(tmp_path)

    def dense(change):
        return change.scale * change.b @ change.a

    q, v = map(dense, changes.values())
    assert list(stored.changes) == ["0.self_attn.qkv_proj"]
    np.testing.assert_allclose(dense(*stored.changes.values()), np.vstack([q, np.zeros((2, 5)), v]), atol=1e-5)
    np.testing.assert_allclose(dense(stored.fitted_to("phi3", shapes)["0.self_attn.v_proj"]), v, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_training_lowers_the_loss_and_generating_with_the_result_compiles_nothing(zoo, devices, compiles):  # noqa: F811
    if jax.device_count() < devices:
        pytest.skip("needs two devices")
    llm = qjax.load(zoo / "ct-w4a16-group128", dtype="float32", tensor_parallel_size=devices, generation_config=None)
    prompt, answer = [1, 5, 17], [40, 41, 42, 43]
    llm.model = qjax.lora.add(llm.model, rank=4, key=KEY)
    assert llm.generate(prompt, max_tokens=4).token_ids != answer
    graph, adapters, frozen = nnx.split(llm.model, nnx.Param, ...)
    optimizer = optax.adam(3e-3)

    @jax.jit
    def train(adapters, state, frozen):
        def loss(adapters):
            return -qjax.token_logprobs(nnx.merge(graph, adapters, frozen), [prompt + answer], [7])[0, 2:].mean()

        updates, state = optimizer.update(jax.grad(loss)(adapters), state)
        return optax.apply_updates(adapters, updates), state

    state = optimizer.init(adapters)
    for _ in range(30):
        adapters, state = jax.block_until_ready(train(adapters, state, frozen))
    compiles.clear()
    llm.model = nnx.merge(graph, adapters, frozen)
    assert llm.generate(prompt, max_tokens=4).token_ids == answer
    assert compiles == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank"),
        ({"alpha": float("nan")}, "alpha must be a positive number"),
        ({"targets": ["gate_proj", "q_proj"]}, "names gate_proj, but this model's linear layers are fc1, fc2"),
        ({"targets": ["proj"]}, "names proj"),
        ({"targets": []}, "a list of layer names"),
        ({"key": 3}, "one random key"),
    ],
    ids=str,
)
def test_bad_options(base, options, message):
    with pytest.raises(ValueError, match=message):
        qjax.lora.add(base, **{"key": KEY} | options)


def test_a_second_adapter_and_saving_none_are_refused(base, from_peft, tmp_path):
    with pytest.raises(ValueError, match="already has an adapter"):
        qjax.lora.add(qjax.lora.load(base, from_peft), key=KEY)
    with pytest.raises(ValueError, match="no adapter to save"):
        qjax.lora.save(base, tmp_path)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type is 'IA3'"),
        ({"use_dora": True}, {}, "use_dora"),
        ({"some_new_config": {"rank": 1}}, {}, "some_new_config"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"init_lora_weights": "pissa_niter_4"}, {}, "changes the base weights"),
        ({"r": 4}, {}, "config calls for"),
        ({"rank_pattern": {"(": 1}}, {}, "regular expression"),
        ({}, {f"{FIRST}.lora_B.weight": None}, "has no tensor .*lora_B"),
        ({}, {f"{FIRST}.lora_B.weight": np.full((128, 2), np.nan, np.float32)}, "NaN"),
        ({}, {f"{FIRST}.lora_B.weight": np.ones((64, 2), np.float32)}, "made for another model"),
        ({}, {f"{FIRST}.lora_magnitude_vector": np.ones(128, np.float32)}, "more than LoRA factors"),
        ({}, {f"{FIRST}x.lora_{x}.weight": np.ones((2, 2), np.float32) for x in "AB"}, "does not have: .*q_projx"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_that_would_be_misread_is_refused(base, from_peft, tmp_path, settings, tensors, message):
    folder = shutil.copytree(from_peft, tmp_path / "adapter")
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    changed = safetensors.numpy.load(weights.read_bytes()) | tensors
    safetensors.numpy.save_file({name: array for name, array in changed.items() if array is not None}, weights)
    with pytest.raises(qjax.CheckpointError, match=message):
        qjax.lora.load(base, folder)
