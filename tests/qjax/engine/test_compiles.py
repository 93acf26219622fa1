"""Compiling ahead, showing compiles, and keeping them on disk."""

import collections
import dataclasses
import signal
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import qjax
from pallas_kernels import Target
from qjax.compiling import Recipe, Urgency, compiler, recipe, threads
from qjax.compiling import cache as compile_cache
from qjax.compiling.lowering import export_apart
from qjax.engine import steps
from qjax.model import Decoder


@pytest.fixture
def new_process(monkeypatch):
    """Forgets the programs that this process has compiled, now and at each call."""

    def forget():
        monkeypatch.setattr(compiler, "_jobs", collections.OrderedDict())

    forget()
    return forget


@pytest.mark.slow
def test_after_warmup_nothing_compiles_and_shared_prefills_are_right(zoo, new_process, compiles, assert_greedy):
    llm = qjax.load(zoo / "base-opt", dtype="float32", max_num_seqs=5)
    llm.warmup()
    programs = [each for each in compiles if each["fun_name"][4:-1] in ("forward", "choose", "set_tables", "run")]
    assert len(programs) == len(llm.engine.runner.programs.names)  # each once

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


def test_a_compile_is_shown_once_and_a_warm_start_traces_nothing(
    zoo, cache_home, new_process, disk_hits, capsys, monkeypatch
):
    settings = dict(jax.config.values)
    first, _ = qjax.load(zoo / "base-opt", progress=True).score([[5, 6, 7], [8, 9]])
    assert capsys.readouterr().err.count("compiling a step of 128 tokens") == 1
    stored = set(cache_home.glob("qjax/compiled/*-cache"))
    assert any(path.name.startswith("jit_forward") for path in stored) and not disk_hits

    new_process()
    monkeypatch.delattr(Decoder, "step")
    monkeypatch.delattr(steps, "sampler")
    assert qjax.load(zoo / "base-opt").score([5, 6, 7]).perplexity == first.perplexity
    compile_something()
    assert disk_hits and set(cache_home.glob("qjax/compiled/*-cache")) == stored
    assert dict(jax.config.values) == settings


def small_recipe(width=4):
    placement, table = jax.device_put(0).sharding, np.zeros((2, width), np.int32)
    arguments = table, table.view(np.float32), np.zeros(2 * width + 1, np.int32)
    return Recipe.of(steps.set_tables, (), arguments, donated=(0, 1), target=Target.of("xla"), placement=placement)


def assert_runs(width=4, apart=False):
    program = compiler.request(small_recipe(width), "test", Urgency.NOW, apart=apart).take()
    table = np.zeros((2, width), np.int32)
    history, _ = program(table, table.view(np.float32), np.ones(2 * width + 1, np.int32))
    assert history.tolist() == [[0] * width, [1] * width]


@pytest.mark.parametrize("damage", ["truncated", "empty", "flipped", "foreign"])
def test_a_damaged_or_foreign_program_file_is_replaced_and_never_run(cache_home, new_process, damage):
    assert_runs(4), assert_runs(8)
    path, other = (compile_cache.programs_folder() / small_recipe(width).key() for width in (4, 8))
    whole = path.read_bytes()
    flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
    bad = {"truncated": whole[:-9], "empty": b"", "flipped": flipped, "foreign": other.read_bytes()}[damage]
    path.write_bytes(bad)
    new_process()
    assert_runs(4)
    assert path.read_bytes() != bad and compile_cache.read_program(path.parent, path.name)


def test_a_programs_key_follows_the_source_the_target_the_settings_and_the_arguments(monkeypatch):
    keys = [small_recipe().key(), small_recipe(8).key(), dataclasses.replace(small_recipe(), target=Target.H100).key()]
    assert keys[0] == small_recipe().key()
    with jax.default_matmul_precision("highest"):
        keys.append(small_recipe().key())
    monkeypatch.setattr(recipe, "code_versions", lambda: ("another release",))
    assert len({*keys, small_recipe().key()} - {None}) == 5
    assert dataclasses.replace(small_recipe(), body=assert_runs).key() is None  # qjax would not notice it changing


def test_a_truncated_executable_is_compiled_and_kept_again(cache_home, new_process, disk_hits, after_the_main_thread):
    assert_runs()
    (entry,) = cache_home.glob("qjax/compiled/jit_set_tables*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    for hits in (0, 1):
        new_process()
        assert_runs()
        assert len(disk_hits) == hits


@pytest.mark.parametrize(("open_folder", "mode"), [("qjax/compiled", 0o777), ("qjax/compiled", 0o770), ("qjax", 0o777)])
def test_a_folder_that_others_can_write_to_is_neither_read_nor_written(
    cache_home, new_process, disk_hits, open_folder, mode
):
    assert_runs()
    new_process()
    (cache_home / open_folder).chmod(mode)
    before = {path: path.stat().st_mtime_ns for path in cache_home.rglob("*")}
    with pytest.warns(UserWarning, match="other users can write"):
        assert_runs(4), assert_runs(8)
    assert not disk_hits and {path: path.stat().st_mtime_ns for path in cache_home.rglob("*")} == before


@pytest.mark.slow
def test_another_process_lowers_a_program_that_runs_here(monkeypatch):
    for name, value in {"JAX_PLATFORM_NAME": "gpu", "JAX_DEFAULT_DEVICE": "gpu", "PYTHONWARNINGS": "error"}.items():
        monkeypatch.setenv(name, value)
    exported = export_apart(small_recipe(), lambda _: None)
    assert exported is not None
    program, table = small_recipe().compile(exported), np.zeros((2, 4), np.int32)
    assert program(table, table.view(np.float32), np.ones(9, np.int32))[0].tolist() == [[0] * 4, [1] * 4]


@pytest.mark.parametrize(
    ("name", "value"),
    [*(("sys.executable", each) for each in (None, "true", "false")), ("tempfile.tempdir", "/no/such/folder")],
)
def test_a_program_is_lowered_here_if_no_other_process_can(cache_home, new_process, monkeypatch, caplog, name, value):
    monkeypatch.setattr(Target, "lowers_anywhere", True)
    monkeypatch.setattr(name, value)
    assert_runs(apart=True)
    assert "No other process" in caplog.text


def test_without_new_threads_only_what_is_waited_for_compiles(cache_home, new_process, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert not compiler.request(small_recipe(8), "test", Urgency.SOON, apart=False).is_usable
    assert_runs(4), assert_runs(8)
    assert not compiler._threads


def test_programs_run_under_disable_jit(llm):
    table, programs = jax.numpy.zeros((2, 4), np.int32), llm.engine.runner.programs
    with jax.disable_jit():
        assert not programs.request(programs.names, Urgency.NOW)
        history, _ = programs["tables"](table, table.view(np.float32), jax.numpy.ones(9, np.int32))
    assert history.tolist() == [[0] * 4, [1] * 4]


def test_an_exit_handler_may_use_threads_that_are_younger():
    script = """
import atexit, runpy, sys
atexit.register(lambda: print(threads.submit(abs, -2).result(timeout=60)))
threads = runpy.run_path(sys.argv[1])["Threads"](1, "test")
threads.submit(abs, -1)
"""
    assert subprocess.check_output([sys.executable, "-S", "-c", script, threads.__file__], text=True) == "2\n"


def test_an_interrupt_returns_during_a_compile_and_the_compile_is_kept(llm, zoo, new_process, monkeypatch, request):
    # A shell's background jobs start with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    expected, compile = llm.generate([5, 6], max_tokens=1), Recipe.compile
    new_process()
    interrupted, begun = threading.Event(), []

    def slow(self, exported):
        begun.append(self)
        if self.body is steps.forward:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert interrupted.wait(60)
        return compile(self, exported)

    monkeypatch.setattr(Recipe, "compile", slow)
    other = qjax.load(
        zoo / "ct-w4a16-group128", dtype="float32", max_num_seqs=2, kv_cache_bytes=llm.engine.capacity.nbytes
    )
    with pytest.raises(KeyboardInterrupt):
        other.generate([5, 6], max_tokens=1)
    interrupted.set()
    assert other.generate([5, 6], max_tokens=1) == expected
    assert len(begun) == len(set(begun)) == 2


def test_the_kernels_runtime_is_loaded_by_the_thread_that_asks(new_process, monkeypatch):
    seen = []
    monkeypatch.setattr(Target, "load_runtime", lambda _: seen.append(threading.current_thread()))
    assert_runs()
    assert seen == [threading.current_thread()]


def test_programs_for_later_give_way_and_are_dropped_with_their_owner(new_process, monkeypatch):
    may_end = threading.Event()
    monkeypatch.setattr(Recipe, "compile", lambda *_: may_end.wait(60))
    urgent = compiler.request(small_recipe(1), "kept", Urgency.NOW, apart=False)
    later, dropped = (compiler.request(small_recipe(n), n, Urgency.LATER, apart=False) for n in (2, 3))
    compiler.withdraw(3)
    assert later in compiler._queued and not dropped.is_usable
    may_end.set()
    assert urgent.take() and later.take()


def test_a_pause_holds_back_only_programs_for_later(new_process, monkeypatch):
    monkeypatch.setattr(threading.Timer, "start", lambda timer: None)
    compiler.pause(1)
    later = compiler.request(small_recipe(1), "kept", Urgency.LATER, apart=False)
    assert compiler.request(small_recipe(2), "kept", Urgency.SOON, apart=False).take() and later in compiler._queued
    (timer,) = compiler._pauses
    timer.function()
    assert later.take()


@pytest.mark.parametrize("setting", ["jax_enable_compilation_cache", "jax_compilation_cache_dir"])
def test_the_users_own_settings_hold(cache_home, tmp_path, setting):
    jax.config.update(setting, str(tmp_path / "own") if setting.endswith("dir") else False)
    settings = dict(jax.config.values)
    with compile_cache.persistent_compiles():
        assert dict(jax.config.values) == settings
    assert not cache_home.exists()


def test_a_cache_that_the_user_chooses_during_a_compile_stays(cache_home, tmp_path):
    settings = jax.config.values | {"jax_compilation_cache_dir": str(tmp_path / "own")}
    with compile_cache.persistent_compiles():
        jax.config.update("jax_compilation_cache_dir", str(tmp_path / "own"))
    assert jax.config.values == settings


@pytest.mark.filterwarnings("ignore:Error (reading|writing) persistent compilation cache")
def test_a_drive_without_locks_is_harmless(cache_home, new_process, monkeypatch):
    def refuse(*arguments, **options):
        raise NotImplementedError("FileSystem does not appear to support flock")  # as filelock 3.20 does

    monkeypatch.setattr("filelock.FileLock.acquire", refuse)
    assert_runs()


def test_a_folder_that_cannot_be_made_is_harmless(cache_home, recwarn):
    cache_home.write_text("a file")
    with compile_cache.persistent_compiles():
        compile_something()
    assert not recwarn
