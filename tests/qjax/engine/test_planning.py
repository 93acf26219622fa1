"""Sizing the cache, and refusing what cannot fit."""

import dataclasses
import re
import types

import jax
import pytest

from checkpoints_convert import load_checkpoint, random_checkpoint
from qjax import bench
from qjax.engine import memory, planning
from qjax.engine.capacity import plan_capacity
from qjax.engine.memory import Memory
from qjax.loading import from_checkpoint, load, load_for_serving
from qjax.model.state import Pool
from qjax.weights import ModelOptions, build_model, outline_model
from qjax.weights.estimates import pools_for, weight_bytes

MEMORY = Memory(default_bytes=100_000, max_bytes=360_000, default_max_num_seqs=8)
POOLS = (Pool(None, 1000),)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model_context": 128}, (16, 128, 8)),
        ({"model_context": 2048}, (100, 2048, 8)),
        ({"model_context": 2048, "max_num_seqs": 1}, (32, 2048, 1)),
        ({"model_context": 10**6}, (100, 6400, 8)),
        ({"model_context": 10**6, "max_model_len": 12_800}, (200, 12_800, 8)),
        ({"model_context": 10**6, "kv_cache_bytes": 3500}, (3, 192, 8)),
    ],
)
def test_capacity(options, expected):
    capacity = plan_capacity(MEMORY, POOLS, **options)
    assert (*capacity.pages, capacity.max_model_len, capacity.max_num_seqs) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_bytes": 999}, "takes 1000 bytes, but kv_cache_bytes is 999"),
        ({"kv_cache_bytes": 10**6}, "does not fit: the device has room for 360.0 kB"),
        ({"kv_cache_bytes": 2000, "max_model_len": 129}, "needs a KV cache of 3.0 kB.*max_model_len=128 or less"),
        ({"max_model_len": 64_000}, "needs a KV cache of 1.0 MB.*max_model_len=23040 or less"),
    ],
)
def test_a_cache_that_cannot_fit_is_refused_with_the_numbers(options, message):
    with pytest.raises(ValueError, match=message):
        plan_capacity(MEMORY, POOLS, model_context=10**6, **options)


@pytest.mark.parametrize(("max_model_len", "helps"), [(256, True), (257, False)])
def test_an_fp8_cache_is_suggested_only_if_it_would_fit(max_model_len, helps):
    sizes = {"pools": POOLS, "fp8_pools": (Pool(None, 500),), "kv_cache_bytes": 2000, "model_context": 10**6}
    with pytest.raises(ValueError, match=r"kv_cache_bytes=\d+ or more") as refusal:
        plan_capacity(MEMORY, max_model_len=max_model_len, **sizes)
    assert ("kv_cache_dtype='fp8'" in str(refusal.value)) == helps


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (10, 64, 4096, 8)),
        ({"model_context": 128, "max_num_seqs": 1}, (4, 2, 128, 1)),
        ({"model_context": 128, "max_num_seqs": 32}, (11, 59, 128, 11)),
        ({"max_model_len": 12_800}, (10, 200, 12_800, 8)),
        ({"kv_cache_bytes": 6000}, (1, 1, 64, 1)),
    ],
)
def test_recurrent_states_share_the_budget_and_limit_the_batch(options, expected):
    pools = Pool(None, 5000, recurrent=True), *POOLS
    capacity = plan_capacity(MEMORY, pools, **{"model_context": 10**6} | options)
    assert (*capacity.pages, capacity.max_model_len, capacity.max_num_seqs) == expected


def test_an_accelerator_keeps_room_for_others_unless_it_serves():
    def default_bytes(free, take_free):
        return Memory.of(free, bench.SHAPES["llama-3-8b"], on_host=False, take_free=take_free).default_bytes

    assert (default_bytes(40 * 2**30, False), default_bytes(40 * 2**30, True)) == (10 * 2**30, 36 * 2**30)
    assert 1e9 < 5e9 - default_bytes(5 * 10**9, True) < 3e9  # A step needs more than a tenth of that.
    # A slightly different size would miss the compile cache.
    assert default_bytes(40 * 2**30 + 10**8, False) == 10 * 2**30


@pytest.mark.parametrize("take_free", [False, True])
def test_an_8b_leaves_room_for_its_steps_in_seven_gigabytes(take_free):
    config, free = bench.SHAPES["llama-3-8b"], 7 * 10**9 - 5_014_000_000  # in Q4_K_M
    room = Memory.of(free, config, on_host=False, take_free=take_free)
    capacity = plan_capacity(room, [Pool(None, 32 * 8 * 64 * 256 * 2)], model_context=131072)
    assert capacity.max_model_len >= 4096 and capacity.max_num_seqs == 32
    assert max(shape.tokens for shape in capacity.shapes.all) == 512
    assert free - capacity.nbytes > 1.25e9  # XLA plans 1.06 GB for such a step


def test_a_server_takes_more_than_load_does(zoo, monkeypatch):
    monkeypatch.setattr(memory, "_free_host_bytes", lambda: 2**33)
    options = {"max_num_seqs": 10**4}
    pages = [each(zoo / "base-opt", **options).engine.capacity.num_pages for each in (load, load_for_serving)]
    assert pages[1] == 4 * pages[0]


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("base-opt", {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}),
        ("base-opt", {"quantization": "w4a16"}),
        ("base-opt", {"tensor_parallel_size": 2}),
        ("ct-w4a16-group128", {}),
    ],
    ids=str,
)
def test_headers_give_a_close_lower_bound(zoo, source, options):
    if len(jax.devices()) < options.get("tensor_parallel_size", 1):
        pytest.skip("needs two devices")
    checkpoint, options = load_checkpoint(zoo / source), ModelOptions(backend="xla", **options)
    model = build_model(checkpoint, options)
    on_one_device = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(model))
    assert 0.9 * on_one_device < weight_bytes(checkpoint, options) <= on_one_device
    assert pools_for(checkpoint, options) == model.pools


def test_windowed_layers_hold_only_their_window(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda devices: 80 * 10**9)
    checkpoint, options = random_checkpoint(bench.SHAPES["gemma-3-12b"], "bf16"), ModelOptions(dtype="bfloat16")
    model, wanted = outline_model(checkpoint, options), planning.CacheOptions(max_model_len=32768, max_num_seqs=1)
    capacity = planning.plan_cache(model, wanted, checkpoint, options)
    layers = model.state_types(capacity.pages)
    window = 1024 // 64 + 1  # it may start inside a page
    assert [each.shape[1] for each in layers] == [*[window] * 5, 32768 // 64] * 8
    page_bytes = 64 * 8 * 2 * 256 * 2
    assert (
        capacity.nbytes
        == sum(each.size * each.dtype.itemsize for each in layers)
        == (40 * window + 8 * 512) * page_bytes
    )


def test_the_cache_that_was_compiled_for_stands_unless_much_less_is_free(monkeypatch):
    checkpoint, options = random_checkpoint(bench.SHAPES["llama-3-8b"], "bf16"), ModelOptions(dtype="bfloat16")
    model, wanted = outline_model(checkpoint, options), planning.CacheOptions(take_free_memory=True)

    def plan(free, foreseen=None):
        monkeypatch.setattr(planning, "free_beside", lambda model, room: free)
        return planning.plan_cache(model, wanted, checkpoint, options, foreseen)

    foreseen, slightly_less = plan(2**35), 2**35 - 2**28
    assert plan(slightly_less).nbytes < foreseen.nbytes
    assert plan(slightly_less, foreseen) == foreseen
    assert plan(2**34, foreseen) == plan(2**34)


@pytest.fixture
def unreadable(zoo):
    checkpoint = load_checkpoint(zoo / "base-opt")
    tensors = {name: dataclasses.replace(each, read=pytest.fail) for name, each in checkpoint.tensors.items()}
    return dataclasses.replace(checkpoint, tensors=tensors)


def test_a_model_that_cannot_fit_is_refused_unread_with_an_option_that_fits(zoo, unreadable, monkeypatch):
    weights = sum(tensor.nbytes for tensor in unreadable.tensors.values())
    monkeypatch.setattr(memory, "free_bytes", lambda devices: weights - 1000)
    with pytest.raises(ValueError, match=f"take at least {weights / 1000:.1f} kB.*It would fit with") as refusal:
        from_checkpoint(unreadable, None, dtype="float16")
    quantization = re.search(r"quantization='(\w+)'", str(refusal.value))[1]
    assert load(zoo / "base-opt", dtype="float16", quantization=quantization).summary().weight_bytes < weights - 1000


def test_a_context_that_cannot_fit_is_refused_unread(unreadable, monkeypatch):
    weights = sum(tensor.nbytes for tensor in unreadable.tensors.values())
    monkeypatch.setattr(memory, "free_bytes", lambda devices: weights + 200_000)
    with pytest.raises(ValueError, match=r"needs a KV cache of 262.1 kB.*max_model_len=64 or less, or kv_cache_dtype"):
        from_checkpoint(unreadable, None, dtype="float32", max_model_len=128)


def test_more_accelerators_are_suggested_if_they_are_there(unreadable, monkeypatch):
    weights = sum(tensor.nbytes for tensor in unreadable.tensors.values())
    monkeypatch.setattr(memory, "free_bytes", lambda devices: weights // 2)
    monkeypatch.setattr(planning, "default_device", lambda: types.SimpleNamespace(platform="gpu", device_kind="card"))
    monkeypatch.setattr(jax, "local_device_count", lambda platform: 8)
    with pytest.raises(ValueError, match=r"on card.*tensor_parallel_size=4\."):
        from_checkpoint(unreadable, None, dtype="float16")
