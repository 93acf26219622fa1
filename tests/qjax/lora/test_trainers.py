"""What a trainer brings: its own mesh, an optimizer's state, and arrays on other devices."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import qjax
from qjax.weights.adapters import adapters_of
from tests.qjax.engine.conftest import compiles  # noqa: F401
from tests.qjax.lora.test_lora import KEY, randomized
from tests.qjax.lora.test_many_adapters import assert_all_alone, three_adapters, tiny, written
from tests.qjax.model.models import needs_devices

IDS, LENGTHS = np.random.default_rng(0).integers(96, size=(4, 6)), np.array([6, 2, 5, 3])
AXES = {"tensor_axis": "tp", "data_axis": ("replica", "fsdp")}


def mesh_of(kind=AxisType.Explicit, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes))


def split(model):
    return nnx.split(randomized(qjax.lora.add(model, 2, targets=["v_proj", "down_proj"], key=KEY)), nnx.Param, ...)


@needs_devices
@pytest.mark.parametrize(
    ("kind", "options", "rows"),
    [
        pytest.param(AxisType.Explicit, {"tensor_axis": "tp", "data_axis": "fsdp"}, 2, marks=pytest.mark.slow),
        pytest.param(AxisType.Auto, AXES, 1, marks=pytest.mark.exhaustive),
        pytest.param(AxisType.Explicit, AXES, 1, marks=pytest.mark.exhaustive),
        pytest.param(AxisType.Explicit, {"tensor_axis": None, "data_axis": None}, 4, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_mesh_with_any_axes_gives_one_devices_loss_and_gradient(kind, options, rows):
    def run(model):
        graph, adapters, frozen = split(model)

        def loss(adapters, frozen):
            logprobs = qjax.token_logprobs(nnx.merge(graph, adapters, frozen), IDS, LENGTHS, remat=False)
            return logprobs.sum(), logprobs

        gradient, logprobs = jax.jit(jax.grad(loss, has_aux=True))(adapters, frozen)
        return [logprobs, *jax.tree.leaves(gradient)]

    want = run(tiny().model)
    with jax.set_mesh(mesh := mesh_of(kind, replica=2, tp=2, fsdp=2)):
        got = run(tiny(mesh=mesh, **options).model)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), got, want)
    assert {len(shard.data) for shard in got[0].addressable_shards} == {rows}


@needs_devices
def test_a_model_with_no_mesh_takes_an_adapter_within_the_users():
    model, call = tiny().model, jax.jit(lambda model: model(IDS))
    with jax.set_mesh(mesh_of(AxisType.Auto, data=2)):
        logits = call(qjax.lora.add(model, 2, targets=["v_proj"], key=KEY))
    np.testing.assert_allclose(logits, model(IDS), atol=1e-4)


@needs_devices
@pytest.mark.parametrize(
    ("sizes", "options"),
    [({"tp": 2, "fsdp": 2}, {"tensor_axis": "tp", "data_axis": "fsdp"}), ({"model": 2}, {"tensor_axis": None})],
)
def test_a_merged_model_keeps_its_axes(sizes, options):
    llm = tiny(mesh=mesh_of(**sizes), **options)
    axes, tuned = llm.model.axes, nnx.merge(*split(llm.model))
    llm.model = qjax.lora.merge(tuned)
    assert llm.model.axes == axes
    np.testing.assert_allclose(llm.model(IDS), tuned(IDS), atol=1e-4)


@needs_devices
def test_a_merged_model_stays_on_its_device():
    tuned = nnx.merge(*split(jax.device_put(tiny().model, device := jax.devices()[3])))
    assert {leaf.device for leaf in jax.tree.leaves(qjax.lora.merge(tuned))} == {device}


@needs_devices
@pytest.mark.exhaustive
def test_generating_on_a_mesh_with_any_axes(tmp_path):
    one, llm = tiny(quantization="w8a8"), tiny(quantization="w8a8", mesh=mesh_of(replica=2, tp=2, fsdp=2), **AXES)
    want, got = (qjax.generate_tokens(each.model, IDS, LENGTHS, KEY, max_tokens=3) for each in (one, llm))
    np.testing.assert_array_equal(got.token_ids, want.token_ids)

    llm = tiny(mesh=mesh_of(replica=2, tp=2, fsdp=2), **AXES)
    for name, folder in (sources := three_adapters(tmp_path, llm.model)).items():
        llm.add_adapter(name, folder)
    assert_all_alone(llm, tiny().model, sources)


@needs_devices
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(AxisType.Explicit, marks=pytest.mark.slow),
        *(pytest.param(kind, marks=pytest.mark.exhaustive) for kind in (AxisType.Auto, None)),
    ],
    ids=str,
)
def test_the_documented_step_compiles_once(kind, compiles):  # noqa: F811
    model = tiny(mesh=None if kind is None else mesh_of(kind, data=2, model=2)).model
    tuned, optimizer = qjax.lora.add(model, 2, targets="down_proj", key=KEY), optax.adam(1e-3)
    graph, adapters, frozen = nnx.split(tuned, nnx.Param, ...)

    @jax.jit
    def train(adapters, state, frozen, token_ids, lengths):
        def loss(adapters):
            return -qjax.token_logprobs(nnx.merge(graph, adapters, frozen), token_ids, lengths).sum()

        updates, state = optimizer.update(jax.grad(loss)(adapters), state)
        return optax.apply_updates(adapters, updates), state

    state = tuned.replicate(optimizer.init(adapters))
    for _ in range(3):
        adapters, state = jax.block_until_ready(train(adapters, state, frozen, IDS, LENGTHS))
    assert [each["fun_name"] for each in compiles].count("jit(train)") == 1


@needs_devices
@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_adapter_on_other_devices_is_brought_to_the_models(devices, tmp_path):
    llm = tiny(tensor_parallel_size=devices)
    base, elsewhere = llm.model, jax.make_mesh((2,), ("x",), devices=jax.devices()[4:6])

    def places(model):
        return {leaf.sharding for leaf in jax.tree.leaves(adapters_of(model))}

    with jax.set_mesh(elsewhere):
        tuned = qjax.lora.load(base, written(tmp_path, base, 2, ("lm_head", "up_proj")))
    assert places(tuned) == {base.placement}
    llm.model = tuned
    assert llm.model is tuned

    graph, adapters, frozen = nnx.split(tuned, nnx.Param, ...)
    for place in (jax.devices()[5], NamedSharding(elsewhere, PartitionSpec("x"))):
        llm.model = nnx.merge(graph, jax.device_put(adapters, place), frozen)
        assert places(llm.model) == {base.placement} == {llm.model.placement}
        assert all(map(np.array_equal, jax.tree.leaves(llm.model), jax.tree.leaves(tuned)))


def test_the_end_tokens_and_the_repr(zoo):
    llm = qjax.load(zoo / "base-opt", max_model_len=64, max_num_seqs=2)
    assert llm.eos_token_ids == (llm.tokenizer.eos_token_id,)
    llm.add_adapter("sql", zoo.parent / "peft-opt")
    for fact in ("base-opt", "model_type='opt'", "B of float16", "max_model_len=64", "adapters=['sql']"):
        assert fact in repr(llm)
    llm.close()
    assert repr(llm) == "LLM(closed)"
