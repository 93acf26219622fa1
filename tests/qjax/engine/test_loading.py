import dataclasses
import gc
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert import StoredTensor, load_checkpoint
from qjax import loading
from qjax.engine.programs import Programs
from qjax.loading import from_checkpoint
from tests.families import tiny_models as tiny


def test_importing_qjax_does_not_import_jax(zoo):
    code = "import sys, qjax; assert 'load' in dir(qjax) and 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=zoo.parents[2])
    assert all(getattr(qjax, name).__name__.endswith(name) for name in qjax.__all__)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float8"},
        {"max_model_len": 1},
        {"max_num_seqs": 0},
        {"kv_cache_bytes": "1GB"},
        {"generation_config": "vllm"},
        {"enforce_eager": "yes"},
        {"tokenizer": 3},
        {"quantization_param_path": 3},
    ],
    ids=str,
)
def test_bad_options_are_refused_before_the_checkpoint_is_opened(tmp_path, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} must be"):
        qjax.load(tmp_path / "missing", **options)


@pytest.mark.skipif(jax.default_backend() != "cpu" or jax.config.jax_platforms, reason="needs JAX to fall to the CPU")
@pytest.mark.parametrize(("card", "visible", "warns"), [(True, "0", True), (True, "", False), (False, "0", False)])
def test_an_unused_nvidia_card_is_mentioned(tmp_path, monkeypatch, recwarn, card, visible, warns):
    (tmp_path / ("nvidia0" if card else "nvidiactl")).touch()
    monkeypatch.setattr("qjax.loading.NVIDIA_DEVICES", (str(tmp_path / "nvidia[0-9]*"),))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(qjax.CheckpointError):
        qjax.load(tmp_path / "missing")
    assert [each.filename for each in recwarn if "qjax[cuda12]" in str(each.message)] == [__file__] * warns


def test_a_load_that_fails_leaves_the_collector_as_it_was(zoo, monkeypatch):
    during, before = [], gc.get_threshold()
    monkeypatch.setattr(loading, "build_model", lambda *_: during.append(gc.get_threshold()) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        qjax.load(zoo / "ct-w4a16-group128")
    assert during[0][:2] == before[:2] and during[0] != before == gc.get_threshold()


def test_a_context_beyond_the_models_own_is_refused(zoo):
    with pytest.raises(ValueError, match="at most this model's context of 128, got 129"):
        qjax.load(zoo / "base-opt", max_model_len=129)


def test_scaled_rope_allows_a_context_as_long_as_it_reaches(tmp_path):
    folder = tiny.write_case(tmp_path, tiny.Case(tiny.QWEN2 | tiny.ONE_LAYER | {"max_position_embeddings": 80}))
    checkpoint = load_checkpoint(folder)
    assert from_checkpoint(checkpoint, None).engine.capacity.max_model_len == 80
    assert len(from_checkpoint(checkpoint, None, max_model_len=256).score(list(range(100))).logprobs) == 99
    with pytest.raises(ValueError, match="at most this model's context of 256, got 257"):
        from_checkpoint(checkpoint, None, max_model_len=257)


def test_generation_config_gives_defaults_and_end_tokens(zoo, tmp_path, assert_greedy, capsys):
    folder = shutil.copytree(zoo / "base-opt", tmp_path / "model")
    settings = {"do_sample": True, "temperature": 3.0, "top_k": 30, "eos_token_id": [2, 77]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    common = {"max_tokens": 6, "seed": 0}

    llm = qjax.load(folder, dtype="float32", progress=True)
    assert "Loading weights" in capsys.readouterr().err
    sampled, greedy = llm.generate("The", **common), llm.generate("The", temperature=0, **common)
    assert sampled == llm.generate("The", temperature=3, top_k=30, **common) != greedy
    assert_greedy(llm.model, greedy)
    with pytest.raises(ValueError, match="no chat template"):
        llm.chat([{"role": "user", "content": "Hello"}])
    capsys.readouterr()

    plain = {"dtype": "float32", "generation_config": None, "tokenizer": llm.tokenizer, "enforce_eager": True}
    assert qjax.generate(folder, "The", **plain, **common) == greedy
    assert qjax.generate(folder, "The", logit_bias={77: 100}, **plain).token_ids == [77]
    assert capsys.readouterr().err == ""


def test_ids_beyond_the_tokenizer_are_never_chosen(zoo):
    llm = qjax.load(zoo / "gguf-qwen2-q4_k_m" / "model.gguf")
    assert len(llm.tokenizer) == 503 < llm.model.config.vocab_size
    outs = llm.generate("The", n=20, max_tokens=1, temperature=100, logit_bias={503: 1e4, 511: 1e4}, seed=0)
    assert max(out.token_ids[0] for out in outs) < 503
    for end_token in (500, 502):
        assert llm.generate("The", max_tokens=1, logit_bias={end_token: 100}).finish_reason == "stop"


def test_a_scales_file_reaches_the_cache(zoo, tmp_path):
    scales = {"dtype": "float8_e4m3fn", "scaling_factor": {"0": {"0": 0.25, "1": 0.5}}}
    (tmp_path / "scales.json").write_text(json.dumps({"model_type": "opt", "kv_cache": scales}))
    llm = qjax.load(zoo / "base-opt", quantization_param_path=tmp_path / "scales.json")
    assert llm.summary().kv_cache_dtype == "fp8_e4m3"
    np.testing.assert_array_equal(llm.summary().k_scales, [[0.25] * 4, [0.5] * 4])
    with pytest.raises(ValueError, match="scales of an fp8 cache, but kv_cache_dtype is 'model'"):
        qjax.load(zoo / "base-opt", kv_cache_dtype="model", quantization_param_path=tmp_path / "scales.json")


def test_a_float16_overflow_is_named(zoo):
    checkpoint = load_checkpoint(zoo / "base-opt")
    name = next(name for name in checkpoint.tensors if name.endswith("layers.0.final_layer_norm.weight"))
    huge = StoredTensor("float16", lambda: np.full(128, 6e4, np.float16))
    checkpoint = dataclasses.replace(checkpoint, tensors={**checkpoint.tensors, name: huge})
    with pytest.raises(ValueError, match=r"overflow float16.*bfloat16"):
        from_checkpoint(checkpoint, None, dtype="float16").generate([2, 50, 60], max_tokens=1)


@pytest.fixture
def no_cycle_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def test_ids_stream_without_a_tokenizer_and_closing_frees_the_arrays_at_once(zoo, no_cycle_collector, monkeypatch):
    before = live_bytes()
    with from_checkpoint(load_checkpoint(zoo / "base-opt"), None) as llm:
        pieces = list(llm.stream([2, 50, 60], max_tokens=4))
        out = llm.generate([2, 50, 60], max_tokens=4)
        assert [(piece.text, *piece.token_ids) for piece in pieces] == [("", token) for token in out.token_ids]
        with pytest.raises(ValueError, match="no tokenizer"):
            llm.generate("The")

        def interrupt(*arguments):
            raise KeyboardInterrupt

        # A notebook keeps the last exception, with its frames.
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as last_exception:
            patch.setattr(Programs, "__getitem__", lambda *_: interrupt)
            llm.generate([2, 50, 60])
        paused = llm.stream([2, 50, 60])
        next(paused)
        assert live_bytes() > before + llm.summary().weight_bytes

    assert last_exception.tb and live_bytes() == before
    with pytest.raises(RuntimeError, match="closed"):
        list(paused)
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate([2])


def test_loading_again_or_deleting_frees_the_arrays_at_once(zoo, no_cycle_collector):
    before = live_bytes()
    llm = qjax.load(zoo / "base-opt", quantization="w4a16")
    one_model = live_bytes()
    llm.generate("The", max_tokens=1, temperature=1, logprobs=1)
    assert live_bytes() > one_model > before
    llm = qjax.load(zoo / "base-opt", quantization="w4a16")
    assert live_bytes() == one_model
    del llm
    assert live_bytes() == before
