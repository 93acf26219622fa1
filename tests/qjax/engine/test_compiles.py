"""Compiling ahead, showing compiles, and keeping them on disk."""

import jax
import numpy as np
import pytest

import qjax
from qjax.compiling import cache as compile_cache


@pytest.mark.slow
def test_after_warmup_nothing_compiles_and_shared_prefills_are_right(zoo, compiles, assert_greedy):
    llm = qjax.load(zoo / "base-opt", dtype="float32", max_num_seqs=5)
    llm.warmup()
    steps = [each["fun_name"] for each in compiles if each["fun_name"] in ("jit(prefill)", "jit(decode)", "jit(score)")]
    assert len(steps) == 6 + 4 + 2  # each shape once

    compiles.clear()
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(1, 64, 5), *rng.integers(65, 120, 5), 127, 3, 64]
    outs = llm.generate([rng.integers(500, size=length).tolist() for length in lengths], max_tokens=6, ignore_eos=True)
    outs += llm.generate(rng.integers(500, size=70).tolist(), n=6, max_tokens=3, ignore_eos=True)
    for count in (1, 2, 3):
        llm.generate(["The"] * count, max_tokens=3, temperature=1, top_p=0.5, repetition_penalty=2, logprobs=3)
    llm.score([[5] * 10, [6] * 128], top_k=5)
    llm.score("The end")
    llm.warmup()
    assert compiles == []
    for out in outs:
        assert_greedy(llm.model, out)


@pytest.fixture
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    as_jax_starts = {
        "jax_enable_compilation_cache": True,
        "jax_compilation_cache_dir": None,
        "jax_persistent_cache_min_compile_time_secs": 1.0,
    }
    before = {name: jax.config.values[name] for name in as_jax_starts}
    compile_cache._apply(as_jax_starts)
    yield tmp_path / "cache"
    compile_cache._apply(before)


@pytest.fixture
def disk_hits():
    seen = []

    def listen(event, **details):
        if event.endswith("cache_hits"):
            seen.append(event)

    jax.monitoring.register_event_listener(listen)
    yield seen
    jax.monitoring.unregister_event_listener(listen)


def compile_something():
    assert jax.jit(lambda x: x + 7)(1) == 8


def test_a_compile_is_shown_once_and_found_on_disk_by_the_next_load(zoo, cache_home, disk_hits, capsys):
    settings = dict(jax.config.values)
    first, _ = qjax.load(zoo / "base-opt", progress=True).score([[5, 6, 7], [8, 9]])
    assert capsys.readouterr().err.count("compiling scoring, 1 x 64 tokens") == 1
    stored = set(cache_home.glob("qjax/compiled/*-cache"))
    assert any(path.name.startswith("jit_score") for path in stored) and not disk_hits

    assert qjax.load(zoo / "base-opt").score([5, 6, 7]).perplexity == first.perplexity
    compile_something()
    assert disk_hits and set(cache_home.glob("qjax/compiled/*-cache")) == stored
    assert dict(jax.config.values) == settings


@pytest.mark.parametrize("setting", ["jax_enable_compilation_cache", "jax_compilation_cache_dir"])
def test_the_users_own_settings_hold(cache_home, tmp_path, setting):
    jax.config.update(setting, str(tmp_path / "own") if setting.endswith("dir") else False)
    settings = dict(jax.config.values)
    with compile_cache.persistent_compiles():
        assert dict(jax.config.values) == settings
    assert not cache_home.exists()


def test_a_folder_that_cannot_be_made_is_harmless(cache_home, recwarn):
    cache_home.write_text("a file")
    with compile_cache.persistent_compiles():
        compile_something()
    assert not recwarn
