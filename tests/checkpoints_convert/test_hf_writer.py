"""Checkpoints written as Hugging Face folders, and read again. Nothing here compiles."""

import dataclasses
import errno
import itertools
import json
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import sentencepiece

from checkpoints_convert import (
    GenerationDefaults,
    KVScales,
    StoredTensor,
    UnsupportedError,
    load_checkpoint,
    load_tokenizer,
    read_config,
    spec,
    write_hf_folder,
)
from checkpoints_convert.families.common.family import changed
from checkpoints_convert.files.repository import open_folder
from checkpoints_convert.files.shards import read_tensors
from checkpoints_convert.formats.hf_writer import writer
from checkpoints_convert.formats.hf_writer.config import describe
from checkpoints_convert.tokenizers.writer import write_tokenizer
from pallas_kernels import InputQuantizer, QuantizedArray, Scheme, grid_shape, product, unpack_planes
from tests.families import tiny_models as tiny
from tests.qjax.test_saving import before_each_step, files

DATA, GGUF = Path(__file__).parent.parent / "data", Path(__file__).parent.parent / "families" / "data"
DOWN, NORM = "model.layers.0.mlp.down_proj", "model.norm.weight"
pytestmark = pytest.mark.filterwarnings("ignore:transformers 5.27")


def values(w):
    """`dequantize`, in numpy."""
    if not isinstance(w, QuantizedArray):
        return w.astype(np.float32)
    codes = unpack_planes(w.planes, w.scheme.bits, w.shape[1])
    floats = "float8_e4m3fn" if w.scheme.bits == 8 else "float4_e2m1fn"
    numbers = (codes.view(floats) if w.scheme.type == "float" else codes).astype(np.float32) - w.encoding.bias
    numbers -= 0 if w.zero_point is None else product((w.zero_point,), w.shape, (1, 1))
    numbers *= product(w.scale, w.shape, (1, 1), w.scale_divides)
    return numbers if w.column_order is None else numbers[:, np.argsort(w.column_order)]


def written(checkpoint, folder):
    write_hf_folder(folder, checkpoint, None)
    return load_checkpoint(folder)


def assert_same_weights(ours, found, rtol=0):
    for a in (*spec.tensors(ours.config), ours.config.head):
        (b,) = [b for b in {*spec.tensors(found.config), found.config.head} if (b.layer, b.role) == (a.layer, a.role)]
        one, other = (
            values(each.tensors[each.config.weight_name(t)].read())
            + (t.kind == "norm" and each.config.norms_of(t).adds_one)
            for each, t in ((ours, a), (found, b))
        )
        np.testing.assert_allclose(other, one, rtol=rtol, err_msg=a.path)


def with_tensors(checkpoint, arrays, **changes):
    stored = {name: StoredTensor("made", lambda array=array: array) for name, array in arrays.items()}
    return dataclasses.replace(checkpoint, tensors={**checkpoint.tensors, **stored}, **changes)


def packed(shape, scheme, rng):
    low, high = scheme.code_range
    codes, grid = rng.integers(low, high + 1, shape).astype(scheme.dtype), grid_shape(shape, scheme.block(shape))
    zeros = None if scheme.symmetric else rng.integers(low, high + 1, grid)
    return QuantizedArray.from_codes(codes, rng.uniform(1, 2, grid).astype(np.float32), scheme, zeros)


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    return load_checkpoint(tiny.write_case(tmp_path_factory.mktemp("mistral"), tiny.CASES["mistral"]))


@pytest.mark.parametrize(
    "name", ["zoo/ct-w4a16-group128", "zoo/ct-w8a8-dynamic-channel", "producers/mxfp4", "producers/mx-mixed"]
)
def test_a_file_of_compressed_tensors_comes_out_as_its_producer_wrote_it(name, tmp_path):
    ours = load_checkpoint(DATA / name)
    assert repr(written(ours, tmp_path).input_schemes) == repr(ours.input_schemes)
    theirs, found = (
        {each.name: (each.dtype, each.shape, each.array().tobytes()) for each in read_tensors(open_folder(folder))}
        for folder in (DATA / name, tmp_path)
    )
    assert found == theirs


@pytest.mark.parametrize(
    "source",
    [
        *(DATA / "producers" / name for name in ("gptq-mixed", "gptq-old-3-bit", "autoawq", "gptqmodel-fp8")),
        *(DATA / name for name in ("zoo/ct-marlin24-channel", "zoo/base-opt", "saved-v2/phi4-short-w4a16")),
        *(GGUF / f"{name}.gguf" for name in ("mixtral", "gemma", "gemma2", "gemma3", "phi3", "qwen2-moe", "qwen35")),
    ],
    ids=lambda path: path.name,
)
def test_any_source_keeps_its_weights(source, tmp_path):
    ours = load_checkpoint(source)
    assert_same_weights(ours, written(ours, tmp_path))


@pytest.mark.parametrize("name", tiny.CASES)
def test_each_family_reads_back_as_itself(name, tmp_path):
    ours = load_checkpoint(tiny.write_case(tmp_path / "source", tiny.CASES[name]))
    found = written(ours, tmp_path / "written")
    assert found.config.model_type.removesuffix("_text") == ours.config.model_type.removesuffix("_text").removesuffix(
        "_unified"
    )
    assert (found.config.longest_context, found.config.dtype) == (ours.config.longest_context, ours.config.dtype)
    assert_same_weights(ours, found)


@pytest.mark.parametrize("name", ["zoo/fp8-static-k-v-scale", "producers/modelopt-nvfp4"])
def test_the_scales_of_inputs_and_of_the_cache_are_kept(name, tmp_path):
    """ModelOpt's outer scale multiplies, and its reciprocal is rounded."""
    ours = load_checkpoint(DATA / name)
    found = written(ours, tmp_path)
    assert repr(found.input_schemes) == repr(ours.input_schemes) != "{}"
    np.testing.assert_equal(vars(found.kv_scales), vars(ours.kv_scales))
    assert_same_weights(ours, found, rtol=2e-7 * ("nvfp4" in name))


def test_cache_scales_by_head_beside_float_weights(tmp_path, rng):
    ours = load_checkpoint(DATA / "zoo" / "base-opt")
    scales = rng.uniform(1, 2, (2, ours.config.num_hidden_layers, ours.config.num_key_value_heads)).astype(np.float32)
    found = written(dataclasses.replace(ours, kv_scales=KVScales(*scales)), tmp_path).kv_scales
    np.testing.assert_array_equal([found.k, found.v], scales)


@pytest.mark.parametrize("bits", range(2, 9))
def test_every_width_of_integer_with_partial_groups(mistral, bits, tmp_path, rng):
    schemes = {
        DOWN: Scheme(bits, "int", "group", 64, symmetric=False),  # it is 96 wide
        "model.layers.1.mlp.up_proj": Scheme(bits, "int", "group", 64),
        "model.layers.1.self_attn.q_proj": Scheme(bits, "int", "block", block_size=(48, 48)),
        "model.embed_tokens": Scheme(bits, "int", "channel", symmetric=False),
        "lm_head": Scheme(bits, "int", "tensor"),
    }
    shapes = {each.path: each.shape for each in spec.tensors(mistral.config)}
    ours = with_tensors(mistral, {f"{path}.weight": packed(shapes[path], s, rng) for path, s in schemes.items()})
    found = written(ours, tmp_path)
    assert_same_weights(ours, found)
    for path, scheme in schemes.items():
        expected = dataclasses.replace(scheme, group_size=scheme.group_size and 32)
        assert found.tensors[f"{path}.weight"].read().scheme == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("zoo/gguf-qwen2-q4_k_m/model.gguf", r"q_proj is Q4_K, .* no offsets .* dequantize=True"),
        ("zoo/gguf-qwen2-iq4_xs/model.gguf", "is IQ4_XS, .* index a table"),
        ("producers/gptq-act-order", "is gptq, .* no act-order"),
        ("producers/modelopt-mixed", "rounded up to powers of two"),
        ("zoo/fp8-block", "inputs in groups of 128, which do not divide 320"),
    ],
)
def test_what_the_format_lacks_is_refused_before_anything_is_written(source, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        write_hf_folder(tmp_path / "new", load_checkpoint(DATA / source), None)
    assert not list(tmp_path.iterdir())


def test_more_that_is_refused(mistral, tmp_path, rng):
    fp8, fp4 = (packed((64, 96), Scheme(bits, "float", "group", 16), rng) for bits in (8, 4))
    capped = InputQuantizer(Scheme(8, "float", "token", dynamic=True), max_magnitude=1200)
    phi = load_checkpoint(tiny.write_case(tmp_path / "phi", tiny.CASES["phi3"]))
    query = {"model.layers.0.self_attn.q_proj.weight": packed((192, 192), Scheme(), rng)}
    for checkpoint, message in [
        (with_tensors(mistral, {f"{DOWN}.weight": fp4}), "neither NVFP4's nor MXFP4's"),
        (with_tensors(mistral, {f"{DOWN}.weight": fp8}, input_schemes={DOWN: capped}), "a cap on"),
        (with_tensors(mistral, {f"{DOWN}.bias": np.ones(64, np.float32)}), "down_proj would have no bias"),
        (with_tensors(mistral, {}, config=changed(mistral.config, mixer={"soft_cap": 5.0})), "soft_cap would be None"),
        (with_tensors(phi, query), "qkv_proj are not quantized alike"),
    ]:
        with pytest.raises(ValueError, match=message):
            write_hf_folder(tmp_path / "new", checkpoint, None)


def test_a_bias_that_the_family_lacks_is_given_a_place(mistral, tmp_path):
    plain = dataclasses.replace(mistral, config=changed(mistral.config, mixer={"window": None}))
    biases = {f"{DOWN}.bias": np.ones(64, np.float32), "model.layers.0.self_attn.o_proj.bias": np.zeros(64, np.float32)}
    found = written(with_tensors(plain, biases), tmp_path)
    assert found.config.model_type == "llama"
    sums = {name: each.read().sum() for name, each in found.tensors.items() if name.endswith(".bias")}
    assert sums.pop(f"{DOWN}.bias") == 64 and list(sums.values()) == [0] * 5


def test_experts_that_transformers_misreads_are_written_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="transformers 5.27 cannot read experts"):
        write_hf_folder(tmp_path, load_checkpoint(DATA / "producers" / "modelopt-nvfp4"), None)


def test_rotary_settings_are_found_again():
    rng = np.random.default_rng(0)
    for _ in range(60):
        factor, length = float(rng.choice([1.5, 4, 8, 32, 40])), int(rng.choice([1024, 4096, 8192, 32768]))
        stretch = {"factor": factor, "original_max_position_embeddings": length}
        betas = {"beta_fast": int(rng.choice([2, 16, 32])), "beta_slow": float(rng.choice([0.5, 1, 2]))}
        scalings = [
            {"rope_type": "linear", "factor": factor},
            {"rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": int(rng.choice([1, 4, 32]))} | stretch,
            {"rope_type": "yarn"} | stretch,
            {"rope_type": "yarn", "truncate": False, "attention_factor": 1} | stretch | betas,
            {"rope_type": "yarn"} | stretch | betas,
        ]
        keys = {"rope_scaling": scalings[rng.integers(5)], "rope_theta": float(rng.choice([1e4, 1.5e5, 5e5, 1e7]))}
        keys |= {
            "head_dim": int(rng.choice([32, 80, 128])),
            "max_position_embeddings": length * int(rng.choice([1, 4])),
        }
        config = read_config(tiny.MISTRAL | keys)
        ours, found = (each.layers[0].mixer.rope for each in (config, read_config(describe(config, [])[0])))
        np.testing.assert_allclose([*found.frequencies, found.magnitude], [*ours.frequencies, ours.magnitude], 2e-6)


def test_frequencies_that_no_scaling_gives_are_refused(mistral):
    with pytest.raises(ValueError, match="rotary frequencies"):
        describe(changed(mistral.config, mixer={"rope": spec.Rope((1.0, 0.1, 0.7, 0.2, 0.01))}), [])


@pytest.mark.slow
def test_every_public_config_is_found_again(shared):
    count = 0
    for path in shared.glob("**/public-configs/*/config.json"):
        try:
            config = read_config(json.loads(path.read_text()))
        except UnsupportedError:
            continue
        keys, found = describe(config, [each for each in spec.tensors(config) if each.biased])
        assert (found.longest_context, list(spec.tensors(found))) == (
            config.longest_context,
            list(spec.tensors(config)),
        )
        assert read_config(json.loads(json.dumps(keys))) == found
        count += 1
    assert count > 15


def test_sampling_defaults_are_kept(mistral, tmp_path):
    defaults = GenerationDefaults((2, 7), 0.6, 20, 0.9, 0.05, 1.1, rules={"suppress_tokens": [3]})
    assert written(dataclasses.replace(mistral, generation=defaults), tmp_path).generation == defaults
    with pytest.warns(UserWarning, match="without num_beams=4"):
        greedy = GenerationDefaults(temperature=0, unfollowed=("num_beams=4",))
        assert written(dataclasses.replace(mistral, generation=greedy), tmp_path).generation == GenerationDefaults()


@pytest.mark.parametrize("source", ["ct-w4a16-group128", "gguf-llama-split/model-00001-of-00002.gguf"])
def test_a_sentencepiece_vocabulary_is_written_for_sentencepiece_too(zoo, source, tmp_path):
    tokenizer, text = load_tokenizer(zoo / source), "The class  definition of a naïve tuple:\n    日本語 12345"
    write_tokenizer(tokenizer, tmp_path)
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert pieces.encode(text) == tokenizer.encode(text, add_special_tokens=False)
    assert load_tokenizer(tmp_path).encode(text) == tokenizer.encode(text)
    assert load_tokenizer(tmp_path).chat_template == tokenizer.chat_template


def test_the_host_holds_one_shard_at_a_time(mistral, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 50_000)
    held = {}

    def counted(name):
        held[name] = len(list(tmp_path.glob(".qjax-draft-*/new/shard-*")))
        return mistral.tensors[name].read()

    tensors = {name: StoredTensor("bfloat16", lambda name=name: counted(name)) for name in mistral.tensors}
    assert_same_weights(mistral, written(dataclasses.replace(mistral, tensors=tensors), tmp_path))
    sizes = [mistral.tensors[name].nbytes for name in held]
    # The tensor that does not fit is read before its shard is let go.
    assert np.bincount(list(held.values()), weights=sizes).max() <= 50_000 + max(sizes) < sum(sizes) / 2
    assert len({path.stat().st_mode for path in tmp_path.glob("[!.]*")}) == 1


@pytest.fixture
def doubled(mistral):
    return with_tensors(mistral, {NORM: 2 * mistral.tensors[NORM].read()})


def whole_files(folder):
    return {name: data for name, data in files(folder).items() if name.name != ".qjax-lock"}


@pytest.mark.parametrize("shards", [(None, 10**6), (10**6, 150_000), (150_000, 10**6)], ids=str)
def test_a_save_killed_at_any_step_leaves_a_whole_model(mistral, doubled, tmp_path, monkeypatch, shards):
    folder, states, (earlier, later) = tmp_path / "model", [], shards
    folder.mkdir()
    if earlier:
        monkeypatch.setattr(writer, "SHARD_BYTES", earlier)
        write_hf_folder(folder, mistral, None)
        (folder / "README.md").write_text("mine")
    monkeypatch.setattr(writer, "SHARD_BYTES", later)

    def keep_what_a_kill_would_leave(step):
        if step in ("replace", "unlink"):
            states.append(shutil.copytree(folder, tmp_path / f"killed-{len(states)}", symlinks=True))

    with monkeypatch.context() as patch:
        before_each_step(patch, keep_what_a_kill_would_leave)
        write_hf_folder(folder, dataclasses.replace(doubled, generation=GenerationDefaults((9,))), None)

    opened = [load_checkpoint(state) for state in (*states, folder) if earlier or (state / "config.json").exists()]
    first = mistral.tensors[NORM].read()[0]
    found = [(each.tensors[NORM].read()[0] / first, each.generation.eos_token_ids) for each in opened]
    assert [key for key, _ in itertools.groupby(found)] == [(1, (2,)), (2, (9,))][not earlier :]
    for state in (*states[::4], folder):
        write_hf_folder(state, mistral, None)
    assert all(whole_files(state) == whole_files(folder) for state in states[::4])
    assert (folder / "README.md").exists() == bool(earlier)
    assert not any(path.is_symlink() for state in (*states[::4], folder) for path in state.iterdir())


def test_a_save_that_fails_changes_nothing(mistral, doubled, zoo, tmp_path, monkeypatch):
    write_hf_folder(tmp_path, mistral, None)
    (tmp_path / "tokenizer.json").write_text("mine")
    before, usual = whole_files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ValueError, match=r"your own tokenizer\.json"):
        write_hf_folder(tmp_path, doubled, load_tokenizer(zoo / "fp8-block"))
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, usual[1]))
    try:
        with pytest.raises(OSError) as caught:
            write_hf_folder(tmp_path, doubled, None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path))

    def refuse(*arguments, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    with pytest.raises(ValueError, match="a drive without links"):
        write_hf_folder(tmp_path, doubled, None)
    assert whole_files(tmp_path) == before
    assert_same_weights(doubled, written(doubled, tmp_path / "new"))


@pytest.mark.parametrize(("name", "message"), [("zoo/base-opt", "holds config.json"), ("saved-v1/model", "own format")])
def test_a_folder_that_another_wrote_is_left_alone(mistral, name, message, tmp_path):
    folder = shutil.copytree(DATA / name, tmp_path / "model")
    with pytest.raises(ValueError, match=message):
        write_hf_folder(folder, mistral, None)
    assert files(folder) == files(DATA / name)
