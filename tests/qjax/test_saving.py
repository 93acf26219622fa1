import concurrent.futures
import errno
import itertools
import json
import os
import resource
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert import GenerationDefaults, load_checkpoint, load_tokenizer
from checkpoints_convert.formats.saved import arrays
from pallas_kernels import QuantizedArray, Target
from qjax.weights import ModelOptions, build_model, saving

CHAT = [{"role": "user", "content": "What's a naïve tuple?  日本語 12345"}]
NORM = "model.norm.weight"
forward = jax.jit(lambda model, token_ids: model(token_ids))


def logits(llm):
    return np.asarray(forward(llm.model, np.arange(3, 19)[None]))


def assert_same_bits(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for one, other in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert (one.dtype, one.shape, np.asarray(one).tobytes()) == (other.dtype, other.shape, other.tobytes())


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def version_1(zoo):
    return zoo.parent / "saved-v1" / "model"


@pytest.fixture(scope="module")
def llm(version_1):
    return qjax.load(version_1)


@pytest.fixture(scope="module")
def doubled(version_1):
    llm = qjax.load(version_1)
    llm.model = jax.tree.map(lambda leaf: 2 * leaf if leaf is llm.model.final_norm.weight else leaf, llm.model)
    return llm


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("base-opt", {}),
        ("ct-kv-scales-matter", {"kv_cache_dtype": "model"}),
        ("ct-w4a16-group128", {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e5m2"}),
        ("fp8-block", {}),
        ("gguf-qwen2-q4_k_m/model.gguf", {}),
    ],
    ids=str,
)
def test_a_saved_model_is_the_same_to_the_bit(zoo, tmp_path, source, options):
    original = qjax.load(zoo / source, max_num_seqs=1, **options)
    original.save(tmp_path)
    loaded = qjax.load(tmp_path, max_num_seqs=1)
    assert_same_bits(loaded.model, original.model)
    assert loaded.summary()._rows() == original.summary()._rows()
    assert load_checkpoint(tmp_path).generation == load_checkpoint(zoo / source).generation


def test_a_model_quantized_on_load_gives_the_same_logits(zoo, tmp_path):
    original = qjax.load(zoo / "base-opt", max_num_seqs=1, quantization="fp8", kv_cache_dtype="fp8")
    original.save(tmp_path)
    np.testing.assert_array_equal(logits(qjax.load(tmp_path, max_num_seqs=1)), logits(original))


@pytest.mark.parametrize(("dtype", "stated"), [("auto", "float16"), ("bfloat16", "bfloat16")])
def test_other_programs_are_told_a_dtype_that_was_chosen(zoo, tmp_path, dtype, stated):
    model = build_model(checkpoint := load_checkpoint(zoo / "base-opt"), ModelOptions(dtype=dtype))
    saving.save(tmp_path, model, None, checkpoint.generation, "hf")
    found = load_checkpoint(tmp_path)
    assert found.config.dtype == found.tensors["model.decoder.embed_tokens.weight"].source == stated


@pytest.mark.parametrize("source", ["fp8-static-k-v-scale", "fp8-block", "gguf-llama-split/model-00001-of-00002.gguf"])
def test_stored_arrays_are_the_sources_own_whatever_was_fused(zoo, tmp_path, source):
    qjax.load(zoo / source, dtype="float32").save(tmp_path)
    saved, original = load_checkpoint(tmp_path), load_checkpoint(zoo / source)
    assert_same_bits(saved.params, original.params)
    assert_same_bits(dict(saved.input_schemes), dict(original.input_schemes))


@pytest.mark.parametrize("source", ["gguf-llama3-q8_0/model.gguf", "gguf-llama-split/model-00001-of-00002.gguf"])
def test_a_tokenizer_built_from_gguf_survives(zoo, tmp_path, source):
    qjax.load(zoo / source).save(tmp_path)
    saved, original = load_tokenizer(tmp_path), load_tokenizer(zoo / source)
    token_ids = original.encode(CHAT[0]["content"])
    assert saved.encode(CHAT[0]["content"]) == token_ids
    assert saved.decode(token_ids) == original.decode(token_ids)
    assert saved.apply_chat_template(CHAT) == original.apply_chat_template(CHAT)
    assert saved.special_tokens_map == original.special_tokens_map


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="on a GPU, the float16 head is held in bfloat16")
def test_a_model_of_version_1_is_saved_again_whole(llm, version_1, tmp_path):
    llm.save(tmp_path)
    written, kept = (json.loads((folder / "qjax.json").read_text()) for folder in (tmp_path, version_1))
    assert written["version"] == 3
    assert load_checkpoint(tmp_path).config == load_checkpoint(version_1).config
    for section in kept.keys() - {"format", "version", "data", "config", "modules"}:
        assert written[section].items() >= kept[section].items()


def test_changed_scales_are_saved_even_if_fused_rows_no_longer_share_one(version_1, tmp_path):
    llm = qjax.load(version_1)
    scale = llm.model.layers[0].mixer.expand.parts[0].weight.scale[0].values
    ramp = np.linspace(1, 2, scale.size, dtype=np.float32).reshape(scale.shape)
    llm.model = jax.tree.map(lambda leaf: leaf * ramp if leaf is scale else leaf, llm.model)
    llm.save(tmp_path)
    loaded = qjax.load(tmp_path).model
    loaded.origins = llm.model.origins  # which tell of the first file's coarser scales
    assert_same_bits(loaded, llm.model)


def test_the_host_holds_one_shard_at_a_time(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "SHARD_BYTES", 12_000)
    add, written = arrays.ArrayWriter.add, []

    def counting_add(writer, parts):
        add(writer, parts)
        written.append(len(list(tmp_path.rglob("arrays-*"))))

    monkeypatch.setattr(arrays.ArrayWriter, "add", counting_add)
    llm.save(tmp_path)
    sizes = [tensor.nbytes for tensor in load_checkpoint(tmp_path).tensors.values()]
    assert np.bincount(written, weights=sizes).max() <= 12_000 < sum(sizes) / 4
    assert_same_bits(qjax.load(tmp_path).model, llm.model)


def test_saving_over_the_models_own_folder_keeps_only_the_users_files_of_the_old(llm, version_1, tmp_path):
    folder = shutil.copytree(version_1, tmp_path / "a b%20#")
    (old,) = folder.glob("qjax-data-*")
    mine = [folder / "README.md", folder / "config.json", old / "notes.txt", old / "tokenizer" / "notes.txt"]
    for path in mine:
        path.write_text("mine")
    loaded = qjax.load(folder)
    for _ in range(2):
        loaded.save(folder)
    assert [path.read_text() for path in mine] == ["mine"] * 4
    assert len(files(old)) == 2
    assert len(list(folder.glob("qjax-data-*"))) == 2
    assert_same_bits(qjax.load(folder).model, llm.model)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("thesis.tex", "years of work"),
        ("qjax-data-mine/file", "mine"),
        ("qjax.json", '{"version": 1}'),
        ("qjax.json", "{"),
        ("qjax.json", '{"format": "qjax", "version": 4}'),
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(llm, tmp_path, name, text):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    before = files(tmp_path)
    for target in (tmp_path, tmp_path / name):
        with pytest.raises(ValueError, match="new or empty folder"):
            llm.save(target)
    assert files(tmp_path) == before


def before_each_step(monkeypatch, action):
    """Calls `action` before each change to the file system that Python makes, unless `action` itself makes it."""
    busy = []

    def watched(step):
        def run(*args, **options):
            if not busy:
                busy.append(True)
                try:
                    action(step.__name__)
                finally:
                    busy.clear()
            return step(*args, **options)

        return run

    for name in ("mkdir", "rename", "replace", "unlink", "rmdir", "symlink"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))


@pytest.mark.parametrize("has_earlier", [True, False])
def test_a_save_killed_at_any_step_leaves_a_whole_model(llm, doubled, version_1, tmp_path, monkeypatch, has_earlier):
    folder, states = tmp_path / "model", {}
    shutil.copytree(version_1, folder) if has_earlier else folder.mkdir()

    def keep_what_a_kill_would_leave(step):
        if (names := frozenset(files(folder))) not in states:
            states[names] = shutil.copytree(folder, tmp_path / f"killed-{len(states)}")

    with monkeypatch.context() as patch:
        before_each_step(patch, keep_what_a_kill_would_leave)
        doubled.save(folder)

    factors = []
    for state in states.values():
        if has_earlier or (state / "qjax.json").exists():
            assert load_tokenizer(state).chat_template
            factors.append((load_checkpoint(state).tensors[NORM].read() / llm.model.final_norm.weight).mean().item())
    for state in list(states.values())[::3]:
        llm.save(state)
        assert len(list(state.glob("qjax-data-*"))) == 1
        assert not list(state.glob(".qjax-draft-*"))
    assert [factor for factor, _ in itertools.groupby(factors)] == ([1, 2] if has_earlier else [2])


@pytest.mark.parametrize("failing", range(2))
def test_a_failed_save_cleans_up_after_itself(doubled, version_1, tmp_path, monkeypatch, failing):
    folder, renames = shutil.copytree(version_1, tmp_path / "model"), itertools.count()

    def fail(step):
        if step == "replace" and list(folder.rglob(".qjax-draft-*/qjax.json")) and next(renames) == failing:
            raise OSError("No space left on device")

    before_each_step(monkeypatch, fail)
    with pytest.raises(OSError, match="No space"):
        doubled.save(folder)
    assert {name: data for name, data in files(folder).items() if name.name != ".qjax-lock"} == files(version_1)


@pytest.mark.parametrize("limit", [300, 20_000], ids=["in the tokenizer", "in the arrays"])
def test_a_write_that_the_disk_refuses_is_an_os_error(doubled, version_1, tmp_path, caplog, limit):
    folder, usual = shutil.copytree(version_1, tmp_path / "model"), resource.getrlimit(resource.RLIMIT_FSIZE)
    doubled.save(tmp_path / "first")  # so that nothing is left to import or compile
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        with pytest.raises(OSError) as caught:
            doubled.save(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert caught.value.errno == errno.EFBIG and caught.value.filename == str(folder) and not caplog.records
    assert {name: data for name, data in files(folder).items() if name.name != ".qjax-lock"} == files(version_1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_diverged_model_does_not_replace_a_good_one(version_1, tmp_path, value):
    llm, folder = qjax.load(version_1), shutil.copytree(version_1, tmp_path / "model")
    model = llm.model
    for bad in (model.final_norm.weight, model.layers[0].mixer.expand.parts[0].weight.scale[0].values):
        llm.model = jax.tree.map(lambda leaf, bad=bad: leaf.at[0].set(value) if leaf is bad else leaf, model)
        with pytest.raises(ValueError, match="NaN or infinity"):
            llm.save(folder)
    assert files(folder) == files(version_1)


@pytest.mark.parametrize("name", ["out.gguf", "Out.GGUF", "model.safetensors"])
def test_a_files_name_is_refused(llm, tmp_path, name):
    with pytest.raises(ValueError, match="saves to a folder"):
        llm.save(tmp_path / name)
    assert not os.listdir(tmp_path)


def test_a_model_is_not_saved_under_another_models_adapter(llm, version_1, tmp_path):
    folder = shutil.copytree(version_1, tmp_path / "model")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="holds an adapter"):
        llm.save(folder)


def test_saves_to_one_folder_take_turns(llm, tmp_path):
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        list(threads.map(llm.save, [tmp_path] * 3))
    assert_same_bits(qjax.load(tmp_path).model, llm.model)


def test_a_kernels_layout_is_not_stored(zoo, tmp_path):
    source = "gguf-qwen2-q4_k_m/model.gguf"
    model = build_model(load_checkpoint(zoo / source), ModelOptions(dtype="bfloat16", backend=Target.H100))
    assert model.layers[0].mlp.expand.parts[0].weight.layout is not None
    saving.save(tmp_path, model, None, GenerationDefaults())
    saved = load_checkpoint(tmp_path).tensors
    for name, tensor in load_checkpoint(zoo / source).tensors.items():
        if isinstance(weight := tensor.read(), QuantizedArray):
            assert_same_bits(saved[name].read(), weight)


def test_importing_qjax_does_not_import_orbax():
    code = "import qjax, sys; qjax.load, qjax.compare; sys.exit(bool({'orbax', 'matplotlib'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)
