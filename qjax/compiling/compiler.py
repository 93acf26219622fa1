"""Compiles recipes in threads, so that whoever waits can be interrupted, and nobody need wait for a later one.

The process has one queue, and keeps its latest programs, so that a model which is loaded again finds them.
"""

import atexit
import collections
import concurrent.futures
import dataclasses
import enum
import logging
import os
import subprocess
import threading
from typing import Any

import jax

from qjax.compiling import cache
from qjax.compiling.lowering import export_apart
from qjax.compiling.recipe import Recipe
from qjax.compiling.threads import try_to_start

_MOST_KEPT = 64
_BYTES_FOR_A_COMPILE = 4 * 2**30

# Reentrant, since the garbage collector may withdraw an owner at any time.
_lock = threading.RLock()
_jobs: collections.OrderedDict[Recipe, "Job"] = collections.OrderedDict()
_queued: list["Job"] = []
_threads: dict["Job", threading.Thread] = {}
_pauses: set[object] = set()


class Urgency(enum.IntEnum):
    """`NOW` starts at once, `SOON` when there are cores for it, and `LATER` only when nothing more urgent is left."""

    LATER = 0
    SOON = 1
    NOW = 2


@dataclasses.dataclass(eq=False)
class Job:
    """One recipe's compile. It is given up when no `owners` are left, unless XLA has begun.

    Attributes:
        apart: Whether it is worth lowering in a process of its own.
    """

    recipe: Recipe
    apart: bool
    urgency: Urgency = Urgency.LATER
    owners: set[object] = dataclasses.field(default_factory=set)
    result: concurrent.futures.Future[jax.stages.Compiled] = dataclasses.field(
        default_factory=concurrent.futures.Future
    )
    process: subprocess.Popen[bytes] | None = None
    is_usable: bool = True

    def take(self) -> jax.stages.Compiled:
        """Waits for it. A failure is raised once, and the next request tries again."""
        if self.result.exception() is not None:
            self.is_usable = False
        return self.result.result()


def request(recipe: Recipe, owner: object, urgency: Urgency, *, apart: bool) -> Job:
    # Not in the job's thread: this sets environment variables, which can fail another thread's launch of ptxas.
    recipe.target.load_runtime()
    with _lock:
        job = _jobs.get(recipe)
        if job is None or not job.is_usable:
            job = _jobs[recipe] = Job(recipe, apart)
            _queued.append(job)
        _jobs.move_to_end(recipe)
        if len(_jobs) > _MOST_KEPT:
            _jobs.popitem(last=False)
        job.owners.add(owner)
        job.urgency = max(job.urgency, urgency)
        _start_queued()
        return job


def pause(seconds: float) -> None:
    """No `LATER` job starts for so long. Even from a warm cache they hold Python's lock, and so slow all else."""

    def resume() -> None:
        with _lock:
            _pauses.remove(timer)
            _start_queued()

    timer = threading.Timer(seconds, resume)
    timer.daemon = True
    with _lock:
        _pauses.add(timer)
    timer.start()


def withdraw(owner: object) -> None:
    with _lock:
        for job in [*_queued, *_threads]:
            job.owners.discard(owner)
            if not job.owners:
                _give_up(job)


def exit_at_once(status: int) -> None:
    """Ends the process if a compile would hold up its exit. What has been lowered is kept."""
    threads = _give_up_all()
    for thread in threads:
        thread.join(0.3 / len(threads))  # for a killed process's files to be removed
    if any(thread.is_alive() for thread in threads):
        os._exit(status)


def _give_up(job: Job) -> None:
    if job in _queued:
        _queued.remove(job)
        _cancel(job)
    elif job.process is not None and job.process.poll() is None:
        job.is_usable = False
        job.process.kill()


def _cancel(job: Job) -> None:
    job.is_usable = False
    job.result.set_exception(concurrent.futures.CancelledError())


def _start_queued() -> None:
    """A quarter of the cores are left to the engine and the user."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
    most = max(1, min(cores * 3 // 4, memory // _BYTES_FOR_A_COMPILE))
    while _queued:
        job = max(_queued, key=lambda each: each.urgency)
        is_busy = _pauses or any(each.urgency > Urgency.LATER for each in _threads)
        gives_way = job.urgency == Urgency.LATER and is_busy
        if job.urgency < Urgency.NOW and (gives_way or len(_threads) >= most):
            return
        _start(job)


def _start(job: Job) -> None:
    """If there is no thread to be had, only what somebody waits for is compiled, and in this one."""
    _queued.remove(job)
    _threads[job] = threading.Thread(target=_run, args=(job,), name="qjax-compile", daemon=True)
    if try_to_start(_threads[job]):
        return
    if job.urgency == Urgency.NOW:
        _run(job)
    else:
        del _threads[job]
        _cancel(job)


def _run(job: Job) -> None:
    try:
        exported = _exported(job)
        with cache.persistent_compiles():
            program = job.recipe.compile(exported)
    except BaseException as error:
        job.result.set_exception(error)
    else:
        job.result.set_result(program)
    with _lock:
        del _threads[job]
        _start_queued()


def _exported(job: Job) -> bytes | None:
    """From its file if that is whole. None if there is no reason to export it."""
    recipe, folder = job.recipe, cache.programs_folder()
    apart = job.apart and recipe.target.lowers_anywhere and recipe.mesh is None
    if not (apart or folder) or (key := recipe.key()) is None:
        return None
    if folder and (exported := cache.read_program(folder, key)):
        return exported

    def on_start(process: subprocess.Popen[Any]) -> None:
        with _lock:
            job.process = process
            if not job.owners:
                _give_up(job)

    exported = export_apart(recipe, on_start) if apart else None
    if exported is None:
        if not job.is_usable:  # Its process was killed.
            raise concurrent.futures.CancelledError
        exported = recipe.export()
        if apart:
            logging.getLogger(__name__).warning("No other process could lower a program, so starting takes longer.")
    if folder:
        cache.write_program(folder, key, exported)
    return exported


@atexit.register
def _finish() -> None:
    """XLA cannot be stopped, and would crash if the interpreter went away under it. What it compiles is kept."""
    for thread in _give_up_all():
        thread.join()


def _give_up_all() -> list[threading.Thread]:
    with _lock:
        for job in [*_queued, *_threads]:
            job.owners.clear()
            _give_up(job)
        return list(_threads.values())
