import errno
import itertools
import json
import os
import shutil
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import qjax
from checkpoints_convert import load_checkpoint, random_checkpoint, read_config
from checkpoints_convert.formats.peft import LowRank, read_adapter, write_adapter
from qjax.loading import from_checkpoint
from qjax.model import Decoder
from qjax.weights.adapters import adapters_of
from tests.families import tiny_models as tiny
from tests.qjax.engine.conftest import compiles  # noqa: F401
from tests.qjax.model.models import build
from tests.qjax.test_saving import assert_same_bits, before_each_step, files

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


def edited(adapter, tmp_path, settings, tensors):
    """A copy with other settings and tensors. None removes a tensor."""
    folder = shutil.copytree(adapter, tmp_path / "edited", dirs_exist_ok=True)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    changed = safetensors.numpy.load(weights.read_bytes()) | tensors
    safetensors.numpy.save_file({name: array for name, array in changed.items() if array is not None}, weights)
    return folder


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


def test_by_default_a_router_takes_no_adapter_since_peft_would_refuse_it(tmp_path):
    model = build(tiny.write_case(tmp_path, tiny.CASES["gpt-oss"]))
    for targets, names in [(None, {"q_proj", "k_proj", "v_proj", "o_proj"}), ("router", {"router"})]:
        adapted = adapters_of(qjax.lora.add(model, 1, targets=targets, key=KEY))
        assert {path.rpartition(".")[2] for path in adapted} == names


def test_a_default_adapter_on_a_gguf_files_latent_attention_fits_the_hugging_face_model(tmp_path):
    whole = read_config(tiny.DEEPSEEK | tiny.ONE_LAYER | {"first_k_dense_replace": 1})
    (layer,) = whole.layers
    split = replace(whole, layers=(replace(layer, mixer=replace(layer.mixer, split=True)),))
    model = build(random_checkpoint(split, "bf16"))
    assert any(path.endswith("k_b_proj") for path, _, _ in model.projections())
    qjax.lora.save(qjax.lora.add(model, 1, key=KEY), tmp_path)
    assert len(read_adapter(tmp_path).fitted_to(whole)) == 6


def test_a_layer_that_transformers_fuses_is_written_whole_and_read_in_parts(tmp_path):
    config, at = read_config(tiny.PHI4), "model.layers.0.self_attn"
    rng = np.random.default_rng(0)
    changes = {
        path: LowRank(rng.normal(size=(rank, 64)), rng.normal(size=(rows, rank)), scale)
        for path, rows, rank, scale in [(f"{at}.q_proj", 64, 2, 0.5), (f"{at}.v_proj", 32, 1, 3.0)]
    }
    write_adapter(tmp_path, changes, config)
    stored = read_adapter(tmp_path)

    def dense(change):
        return change.scale * change.b @ change.a

    q, v = map(dense, changes.values())
    assert list(stored.changes) == [f"{at}.qkv_proj"]
    np.testing.assert_allclose(dense(*stored.changes.values()), np.vstack([q, np.zeros((32, 64)), v]), atol=1e-5)
    np.testing.assert_allclose(dense(stored.fitted_to(config)[f"{at}.v_proj"]), v, atol=1e-5)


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
        ({"alpha": float("nan")}, "alpha must be a finite number"),
        ({"alpha": np.float32(0)}, "alpha must be above 0"),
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
        ({"init_lora_weights": "OLoRA"}, {}, "changes the base weights"),
        ({}, {"base_model.model.lm_head.base_layer.weight": np.ones((512, 128), np.float32)}, "its own lm_head"),
        ({}, {"base_model.model.lm_head.weight": np.ones((513, 128), np.float32)}, "its own lm_head"),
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
    with pytest.raises(qjax.CheckpointError, match=message):
        qjax.lora.load(base, edited(from_peft, tmp_path, settings, tensors))


@pytest.mark.parametrize("start", ["nora", "mica", "Gaussian"])
def test_starts_that_leave_the_base_alone(base, from_peft, tmp_path, start):
    folder = edited(from_peft, tmp_path, {"init_lora_weights": start}, {})
    assert_same_bits(qjax.lora.load(base, folder), qjax.lora.load(base, from_peft))


def test_the_bases_own_matrices_may_come_along_but_one_new_row_may_not(zoo, base, from_peft, tmp_path):
    table = load_checkpoint(zoo / "base-opt").tensors["model.decoder.embed_tokens.weight"].read().astype(np.float32)
    names = ("base_model.model.lm_head.base_layer.weight", "base_model.model.model.decoder.embed_tokens.weight")
    folder = edited(from_peft, tmp_path, {}, dict.fromkeys(names, table))
    assert_same_bits(qjax.lora.load(base, folder), qjax.lora.load(base, from_peft))
    table[7] *= 1.1
    with pytest.raises(qjax.UnsupportedError, match=r"its own model\.decoder\.embed_tokens"):
        qjax.lora.load(base, edited(from_peft, tmp_path, {}, {names[1]: table}))


def test_a_quantized_head_is_known_for_the_one_in_the_adapter(zoo, tmp_path):
    source = zoo / "gguf-qwen2-q4_k_m" / "model.gguf"
    model, tensors = qjax.load(source).model, load_checkpoint(source).tensors
    head = np.asarray(tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]).read().dequantize())
    qjax.lora.save(qjax.lora.add(model, 1, targets="lm_head", key=KEY), tmp_path / "plain")
    unrounded = head * np.random.default_rng(0).normal(1, 0.1, head.shape).astype(np.float32)
    name = "base_model.model.lm_head.base_layer.weight"
    assert adapters_of(qjax.lora.load(model, edited(tmp_path / "plain", tmp_path, {}, {name: unrounded})))
    with pytest.raises(qjax.UnsupportedError, match="its own lm_head"):
        qjax.lora.load(model, edited(tmp_path / "plain", tmp_path, {}, {name: head[::-1].copy()}))


@pytest.mark.parametrize(
    ("source", "adapter"),
    [("producers/gemma3-multimodal", "gemma3-multimodal-lora"), ("zoo/base-llama", "base-llama-head-lora")],
)
def test_adapters_from_peft_for_a_multimodal_model_and_for_a_head(shared, source, adapter):
    folder, ids = shared / "producers" / adapter, np.arange(5, 29)[None]
    model = qjax.load(shared / source, adapter=folder, dtype="float32").model
    logprobs = np.asarray(jax.nn.log_softmax(forward(model, ids)))[0, np.arange(23), ids[0, 1:]]
    assert np.abs(logprobs - np.load(folder / "ref.npy")).mean() < 2e-4


def test_a_multimodal_models_adapter_has_pefts_names_and_its_bases(tmp_path):
    source = tiny.write_case(tmp_path / "base", tiny.Case(tiny.GEMMA3_MULTIMODAL))
    model = from_checkpoint(load_checkpoint(source), None).model
    tuned, layer = randomized(qjax.lora.add(model, 2, targets="v_proj", key=KEY)), "model.language_model.layers"
    qjax.lora.save(tuned, tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(source)
    assert config["target_modules"] == [f"{layer}.{index}.self_attn.v_proj" for index in range(2)]  # not the vision's
    stored = safetensors.numpy.load_file(tmp_path / "adapter_model.safetensors")
    assert stored.keys() == {f"base_model.model.{m}.lora_{x}.weight" for m in config["target_modules"] for x in "AB"}
    assert_same_bits(qjax.lora.load(model, tmp_path), tuned)


def test_a_source_that_holds_an_adapter_runs_with_it(zoo, base, from_peft, tmp_path):
    tuned, beside = qjax.lora.load(base, from_peft), shutil.copytree(zoo / "base-opt", tmp_path / "beside")
    shutil.copytree(from_peft, beside, dirs_exist_ok=True)
    qjax.lora.save(tuned, tmp_path / "alone")
    for source in (beside, tmp_path / "alone"):
        assert_same_bits(jax.tree.leaves(qjax.load(source, dtype="float32").model), jax.tree.leaves(tuned))
    qjax.lora.save(qjax.lora.add(base, 1, targets="0.fc1", key=KEY), tmp_path / "other")
    assert len(adapters_of(qjax.load(beside, adapter=tmp_path / "other").model)) == 1
    with pytest.raises(qjax.CheckpointError, match="has no base_model_name_or_path"):
        qjax.load(edited(from_peft, tmp_path, {"base_model_name_or_path": None}, {}))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_diverged_adapter_does_not_replace_a_good_one(base, from_peft, tmp_path, value):
    model, before = qjax.lora.load(base, from_peft), files(shutil.copytree(from_peft, tmp_path / "adapter"))
    path, adapter = adapters_of(model).popitem()
    adapter.lora_b.set_value(adapter.lora_b.get_value().at[3, 0].set(value))
    with pytest.raises(ValueError, match=rf"NaN or infinity, in {path}\.lora_b"):
        qjax.lora.save(model, tmp_path / "adapter")
    assert files(tmp_path / "adapter") == before


def test_a_files_name_is_refused(base, from_peft, tmp_path):
    with pytest.raises(ValueError, match="saves to a folder"):
        qjax.lora.save(qjax.lora.load(base, from_peft), tmp_path / "adapter_model.safetensors")


def factors_in(folder):
    return {
        path: (each.a.tobytes(), each.b.tobytes(), each.scale) for path, each in read_adapter(folder).changes.items()
    }


def pair_in(folder):
    """What any reader finds under PEFT's names."""
    paths = (folder / "adapter_config.json", folder / "adapter_model.safetensors")
    return tuple(path.read_bytes() for path in paths) if paths[0].exists() else None


@pytest.mark.parametrize("earlier", ["another config", "the same config", "none", "no links"])
def test_a_save_killed_at_any_step_leaves_one_whole_adapter(base, from_peft, tmp_path, monkeypatch, earlier):
    folder, states, model = tmp_path / "adapter", [], qjax.lora.load(base, from_peft)
    folder.mkdir() if earlier == "none" else qjax.lora.save(model, folder)
    old, old_factors = pair_in(folder), None if earlier == "none" else factors_in(folder)
    model = randomized(model if earlier == "the same config" else qjax.lora.add(base, 2, 9, "0.fc1", key=KEY))

    def keep_what_a_kill_would_leave(step):
        states.append(shutil.copytree(folder, tmp_path / f"killed-{len(states)}", symlinks=True))
        if (earlier, step) == ("no links", "symlink"):
            raise OSError(errno.EPERM, "Operation not permitted")

    with monkeypatch.context() as patch:
        before_each_step(patch, keep_what_a_kill_would_leave)
        qjax.lora.save(model, folder)
    new = pair_in(folder)
    found = [pair for pair, _ in itertools.groupby(map(pair_in, states))]
    assert found == ([old, None, new] if earlier == "no links" else [old, new])
    assert len(os.listdir(folder)) == 2 and not any(path.is_symlink() for path in folder.iterdir())
    for state in states:
        if earlier != "none" or pair_in(state):
            assert factors_in(state) in (old_factors, factors_in(folder))
            shutil.unpack_archive(shutil.make_archive(state, "zip", state), unzipped := tmp_path / "zip" / state.name)
            assert (pair_in(unzipped), factors_in(unzipped)) == (pair_in(state), factors_in(state))
        qjax.lora.save(model, state)
        assert pair_in(state) == new and not any(path.is_symlink() for path in state.iterdir())


@pytest.mark.parametrize("has_links", [True, False])
def test_a_save_interrupted_at_any_step_leaves_one_whole_adapter(base, from_peft, tmp_path, monkeypatch, has_links):
    model = qjax.lora.add(base, 2, 9, "0.fc1", key=KEY)
    qjax.lora.save(model, tmp_path / "new")
    for failing in range(16 if has_links else 10):
        folder, steps = shutil.copytree(from_peft, tmp_path / str(failing)), itertools.count()

        def interrupt(step, steps=steps, failing=failing):
            if next(steps) == failing:
                raise KeyboardInterrupt
            if step == "symlink" and not has_links:
                raise OSError(errno.EPERM, "Operation not permitted")

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            before_each_step(patch, interrupt)
            qjax.lora.save(model, folder)
        assert pair_in(folder) in (pair_in(from_peft), pair_in(tmp_path / "new"), *[None] * (not has_links))
        assert factors_in(folder) in (factors_in(from_peft), factors_in(tmp_path / "new"))
