"""Speed and memory of a checkpoint, or of a named shape with random weights.

`run` does it all. A script that varies the workload can `build` once, then `warm_up` and time as it likes.
"""

from qjax.bench.report import Report
from qjax.bench.shapes import SHAPES
from qjax.bench.timing import Workload, build, measure, run, time_decode, time_prefill, time_reused_prefill, warm_up

__all__ = [
    "SHAPES",
    "Report",
    "Workload",
    "build",
    "measure",
    "run",
    "time_decode",
    "time_prefill",
    "time_reused_prefill",
    "warm_up",
]
