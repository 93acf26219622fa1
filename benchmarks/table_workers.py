"""The processes in which the speed table's rows run: one for each group of rows and each checkout."""

import concurrent.futures
import dataclasses
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from table_results import Result
from table_rows import KERNEL_GROUPS, MODELS, Row, Work, select

_timer: Callable[[Work], Result]  # of the worker that this process is


class Worker:
    """Loads a group's model with the code of `checkout`, and times its rows when asked. It is idle in between.

    One that `shares` the card takes only the memory that it needs, and compiles all of its `rows` before it is `ready`.
    """

    def __init__(self, checkout: Path, rows: Sequence[Row], *, tiny: bool, shares: bool) -> None:
        self.checkout, self.rows, self._tiny = checkout, rows, tiny
        self._process = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        # Sized for the whole group, so that a figure does not depend on which other rows were asked for.
        group = rows[0].group
        works = list(map(self._work, select([group])[group]))
        warm_ups = [self._work(row).shortened() for row in rows if shares]
        self.ready = self._process.submit(_prepare, checkout, group, works, warm_ups, tiny)

    def time(self, row: Row) -> Result:
        self.ready.result()
        return dataclasses.replace(self._process.submit(_time, self._work(row)).result(), tiny=self._tiny)

    def close(self) -> None:
        self._process.shutdown()

    def _work(self, row: Row) -> Work:
        return row.work.scaled_down() if self._tiny else row.work


def _prepare(checkout: Path, group: str, works: Sequence[Work], warm_ups: Sequence[Work], tiny: bool) -> None:
    global _timer
    sys.path[:0] = str(checkout / "benchmarks"), str(checkout)
    if warm_ups:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    _timer = _make_timer(group, works, tiny)
    for work in warm_ups:
        _timer(work)


def _time(work: Work) -> Result:
    return _timer(work)


def _make_timer(group: str, works: Sequence[Work], tiny: bool) -> Callable[[Work], Result]:
    """Imports only what the group needs: JAX and PyTorch would each take a part of the card."""
    if group in KERNEL_GROUPS:
        from table_kernels import time_attention, time_gemm

        return time_gemm if group == "gemm" else time_attention
    if group == "transformers":
        from table_transformers import TransformersTimer

        return TransformersTimer("tiny" if tiny else MODELS["bf16"].shape)
    from table_engine import EngineTimer

    model = MODELS[group]
    if tiny:  # which has no experts to keep in MXFP4
        model = model._replace(shape="tiny", format=model.format.replace("mxfp4", "bf16"))
    return EngineTimer(model, works)
