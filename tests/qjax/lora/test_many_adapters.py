"""Requests with different adapters, or none, in one engine. The reference is `lora.load`'s model, with no cache."""

import dataclasses

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert import LowRank, load_checkpoint, random_checkpoint, write_adapter
from pallas_kernels import Target
from qjax.bench.shapes import shape_of
from qjax.engine import memory
from qjax.engine.capacity import Capacity
from qjax.engine.engine import Engine
from qjax.engine.programs import Programs
from qjax.engine.request import Request
from qjax.engine.scheduler import Scheduler
from qjax.engine.shapes import ACCELERATOR_SIZES, HOST_SIZES
from qjax.loading import from_checkpoint
from qjax.model import Decoder
from qjax.model.banks import Room
from qjax.model.state import Pool
from qjax.sampling.options import Sampling
from qjax.weights.banks import HostAdapter
from tests.families import tiny_models
from tests.qjax.engine.conftest import compiles  # noqa: F401
from tests.qjax.model.models import build, needs_devices, needs_kernels, outline
from tests.qjax.model.test_sharding import CASES, awkward_checkpoint

CONFIG = shape_of("tiny", num_hidden_layers=1, hidden_size=64, intermediate_size=128, vocab_size=96)
GREEDY = {"temperature": 0, "ignore_eos": True, "logprobs": 0}
forward = jax.jit(Decoder.__call__)


def tiny(**options):
    options = {"dtype": "float32", "max_model_len": 128, "max_num_seqs": 4} | options
    return from_checkpoint(random_checkpoint(CONFIG, "bf16"), None, **options)


def written(folder, model, rank, targets="", *, seed=0, size=0.3):
    """An adapter on the layers whose paths end in `targets`."""
    rng, changes = np.random.default_rng([rank, seed]), {}
    for path, module, index in model.projections():
        rows, columns = module.shapes[index][1]
        if path.endswith(targets):
            a, b = rng.normal(0, columns**-0.5, (rank, columns)), rng.normal(0, size * rank**-0.5, (rows, rank))
            changes[path] = LowRank(a, b, 1.5)
    write_adapter(folder, changes, model.config)
    return folder


def three_adapters(folder, model):
    settings = {"all": (3, ""), "few": (8, ("v_proj", "down_proj", "fc2", "in_proj_z")), "other": (3, "")}
    return {name: written(folder / name, model, *each, seed=len(name)) for name, each in settings.items()}


def expected_logprobs(model, source, token_ids):
    model = model if source is None else qjax.lora.load(model, source)
    logits = forward(model, np.pad(token_ids, (0, -len(token_ids) % 128))[None])
    logits = np.asarray(logits, np.float64)[0, : len(token_ids) - 1]
    return logits[np.arange(len(logits)), token_ids[1:]] - np.log(np.exp(logits).sum(-1))


def assert_alone(model, source, out):
    expected = expected_logprobs(model, source, out.prompt_token_ids + out.token_ids)[-len(out.token_ids) :]
    found = [step[token_id] for step, token_id in zip(out.logprobs, out.token_ids, strict=True)]
    np.testing.assert_allclose(found, expected, atol=2e-4)


def assert_all_alone(llm, model, sources, lengths=(70, 9, 5, 33)):
    names = ["all", None, "few", "other"]
    prompts = [np.random.default_rng(length).integers(96, size=length).tolist() for length in lengths]
    outs = llm.generate(prompts, adapter=names, max_tokens=[6, 2, 3, 3], **GREEDY)
    for name, out in zip(names, outs, strict=True):
        assert_alone(model, sources.get(name), out)


@pytest.fixture(scope="module")
def plain():
    return tiny()


@pytest.fixture(scope="module")
def sources(plain, tmp_path_factory):
    return three_adapters(tmp_path_factory.mktemp("adapters"), plain.model)


@pytest.fixture
def llm(sources):
    llm = tiny()
    for name, source in sources.items():
        llm.add_adapter(name, source)
    return llm


def test_scores_in_one_step_are_those_of_each_adapter_alone(llm, sources):
    prompts, names = [[5, 17, 20, 31], [5, 17, 20, 31, 2]], ["few", None]
    for name, score in zip(names, llm.score(prompts, adapter=names), strict=True):
        expected = expected_logprobs(llm.model, sources.get(name), score.token_ids)
        np.testing.assert_allclose(score.logprobs, expected, atol=2e-4)
    assert abs(llm.score(prompts[0], adapter="all").logprobs - expected[:3]).max() > 0.05


@pytest.mark.slow
def test_adapters_share_steps_and_no_prefixes_and_change_with_no_compile(llm, sources, compiles):  # noqa: F811
    assert_all_alone(llm, llm.model, sources)

    def reused(name, source):
        before = llm.engine.stats().prompt_tokens_reused
        assert_alone(llm.model, source, llm.generate([7] * 100, adapter=name, max_tokens=1, **GREEDY))
        return llm.engine.stats().prompt_tokens_reused - before

    assert [reused(name, sources.get(name)) for name in ("all", None, "other", "all", None)] == [0, 0, 0, 64, 64]
    compiles.clear()
    llm.add_adapter("all", sources["few"])
    llm.add_adapter("new", sources["all"])
    assert reused("all", sources["few"]) == reused("new", sources["all"]) == 0
    assert reused("other", sources["other"]) == 64
    assert compiles == []


@pytest.mark.slow
def test_a_request_ends_with_the_adapter_that_it_began_with(sources):
    llm = tiny(max_loras=1, max_lora_rank=8, max_num_seqs=2)
    llm.add_adapter("policy", sources["all"])
    (first,) = llm._builder.build([[5, 6]], 1, {"adapter": "policy", "max_tokens": 9, **GREEDY})
    llm.engine.add([first])
    while len(first.token_ids) < 2:
        llm.engine.step()
    llm.add_adapter("policy", sources["few"])
    (second,) = llm._builder.build([[5, 6]], 1, {"adapter": "policy", "max_tokens": 3, **GREEDY})
    llm.remove_adapter("policy")
    llm.engine.run([second])
    assert llm.adapters == []
    assert_alone(llm.model, sources["all"], first.completion())
    assert_alone(llm.model, sources["few"], second.completion())


@pytest.mark.exhaustive
def test_after_warmup_even_the_first_adapter_compiles_nothing(sources, compiles):  # noqa: F811
    llm = tiny(max_loras=2, max_lora_rank=8, max_num_seqs=2)
    llm.warmup()
    compiles.clear()
    for name, source in zip("aba", sources.values(), strict=True):
        llm.add_adapter(name, source)
        llm.generate([[5] * 70, [6]], adapter=[name, None], max_tokens=[2, 4])
        llm.score([5, 6], adapter=name)
    assert compiles == []


@pytest.mark.exhaustive
def test_the_room_grows_under_a_running_request(llm, sources, tmp_path):
    stream = llm.stream([5, 6], adapter="all", max_tokens=8, **GREEDY)
    pieces = [next(stream), next(stream)]
    for name in "ab":
        llm.add_adapter(name, written(tmp_path / name, llm.model, 20))
    assert_alone(llm.model, tmp_path / "b", llm.generate([5, 6], adapter="b", max_tokens=2, **GREEDY))
    alone = llm.generate([5, 6], adapter="all", max_tokens=8, **GREEDY)
    assert [piece.token_ids[0] for piece in (*pieces, *stream)] == alone.token_ids
    assert_alone(llm.model, sources["all"], alone)


@pytest.mark.exhaustive
def test_a_named_adapter_takes_the_place_of_the_models_own(llm, sources):
    base, llm.model = llm.model, qjax.lora.load(llm.model, sources["other"])
    assert_all_alone(llm, base, sources | {None: sources["other"]})


@pytest.mark.exhaustive
def test_runs_of_steps_and_a_last_layer_that_drops_tokens(llm, sources):
    sizes = dataclasses.replace(HOST_SIZES, chunks=(256,), runs=(1, 4))
    engine = Engine(Programs(llm.model, Capacity(llm.model.pools, (8,), 128, 4, sizes)), 96)
    engine.make_room(Room(3, 8))
    counts = {"all": 14, None: 3, "few": 6}
    requests = [
        Request(prompt_token_ids=[n] * n, max_tokens=n, sampling=Sampling(logprobs=0), adapter=llm._adapters.find(name))
        for name, n in counts.items()
    ]
    for name, out in zip(counts, engine.complete(requests), strict=True):
        assert_alone(llm.model, sources.get(name), out)


@pytest.mark.exhaustive
@needs_devices
@pytest.mark.parametrize(
    ("source", "devices"),
    [("zoo/base-opt", 2), ("act-order", 4), ("nested-blocks", "explicit"), ("../families/data/qwen35moe.gguf", 2)],
)
def test_on_several_devices(zoo, tmp_path, source, devices):
    checkpoint = awkward_checkpoint(source) if source in CASES else load_checkpoint(zoo.parent / source)
    options = {"dtype": "float32", "kv_cache_dtype": "model"}
    mesh = {"mesh": jax.make_mesh((2, 2), ("data", "model"))} if devices == "explicit" else {}
    model = build(checkpoint, **options)
    options |= mesh or {"tensor_parallel_size": devices}
    llm = from_checkpoint(checkpoint, None, max_model_len=128, max_num_seqs=4, generation_config=None, **options)
    for name, folder in (sources := three_adapters(tmp_path, model)).items():
        llm.add_adapter(name, folder)
    assert_all_alone(llm, model, sources)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["deepseek", "gemma4-odd"])
def test_latent_attention_and_inputs_for_each_layer(tmp_path, case):
    checkpoint = load_checkpoint(tiny_models.write_case(tmp_path / "model", tiny_models.CASES[case]))
    llm = from_checkpoint(checkpoint, None, dtype="float32", max_model_len=128, max_num_seqs=4)
    for name, folder in (sources := three_adapters(tmp_path, llm.model)).items():
        llm.add_adapter(name, folder)
    assert_all_alone(llm, llm.model, sources)


@pytest.mark.exhaustive
@needs_kernels
@pytest.mark.parametrize(("rows", "launches"), [(1, 1), (32, 4)])
def test_on_a_hopper_adapters_add_few_launches_and_no_matmul_on_xla(rows, launches):
    """A first factor shares a launch where it can: one token's with the packed weight, and the others' with a norm."""
    model = outline(shape_of("llama-3-8b", num_hidden_layers=1), "w4a16", Target.H100)
    programs = Programs(model, Capacity(model.pools, (64,), 256, 32, ACCELERATOR_SIZES))
    shape = programs.capacity.shapes.to_decode(rows, 1, may_run=False)

    def lowered(shape):
        return jax.export.deserialize(bytearray(programs._recipe(shape).export())).mlir_module()

    without, adapted = lowered(shape), lowered(shape._replace(room=Room(8, 16)))
    assert adapted.count("@mosaic_gpu") - launches == without.count("@mosaic_gpu") > 0
    assert adapted.count("dot_general ") == without.count("dot_general ")


def test_a_request_waits_for_a_slot_and_is_not_overtaken():
    scheduler = Scheduler(Capacity((Pool(None, 1),), (16,), 64, 8))
    scheduler.max_adapters, (a, b, c) = 2, (HostAdapter({}) for _ in range(3))
    requests = [Request(prompt_token_ids=[1], max_tokens=9, adapter=each) for each in (a, None, b, a, c, a)]
    scheduler.add(requests)
    scheduler.plan(all_read=True)
    assert list(scheduler.waiting) == requests[4:]
    requests[2].cancelled = True
    scheduler.plan(all_read=True)
    assert not scheduler.waiting


def test_a_model_without_adapters_has_no_programs_for_them(plain, llm):
    without, adapted = (each.engine.runner.programs for each in (plain, llm))
    assert not any(shape.room for shape in without.shapes) and without.names[-1] == "tables"
    assert all(without._recipe(name).key() == adapted._recipe(name).key() for name in without.names)


def test_what_is_refused_changes_nothing(sources, zoo, tmp_path, monkeypatch):
    llm = tiny(max_loras=2, max_lora_rank=4, dtype="float16")
    llm.add_adapter("sql", sources["all"])
    llm.add_adapter("chat", sources["other"])
    kept = llm._adapters.find("sql")
    for call, error, message in [
        (lambda: llm.add_adapter("third", sources["all"]), ValueError, "max_loras=2"),
        (lambda: llm.add_adapter("sql", sources["few"]), ValueError, "rank 8, more than max_lora_rank=4"),
        (lambda: llm.add_adapter("sql", zoo.parent / "peft-opt"), qjax.CheckpointError, "does not have"),
        (lambda: llm.add_adapter("sql", written(tmp_path, llm.model, 1, size=1e6)), ValueError, "overflow float16"),
        (lambda: llm.add_adapter("", sources["all"]), ValueError, "non-empty string"),
        (lambda: llm.add_adapter("sql", None), ValueError, "a folder or a Hub id"),
        (lambda: llm.remove_adapter("sqll"), ValueError, "Did you mean 'sql'"),
        (lambda: llm.generate([1], adapter="poems"), ValueError, "no adapter named 'poems'"),
        (lambda: llm.stream([1], adapter=0), ValueError, "the name of an adapter"),
        (lambda: llm.score([[1, 2]], adapter=["sql", None]), ValueError, "one entry for each prompt"),
        (lambda: tiny(max_loras=0), ValueError, "max_loras must be at least 1"),
        (lambda: tiny(max_lora_rank=2**40), ValueError, "Room for 4 adapters"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert llm.adapters == ["sql", "chat"] and llm._adapters.find("sql") is kept

    llm = tiny()
    monkeypatch.setattr(memory, "free_bytes", lambda devices: 1000)
    with pytest.raises(ValueError, match="Room for 4 adapters of rank 16"):
        llm.add_adapter("sql", sources["all"])
    assert llm.adapters == []
