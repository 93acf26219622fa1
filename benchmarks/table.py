"""The speed table: qjax on one H100, beside its peers.

    python benchmarks/table.py --chart docs/decode.svg     # every row, and then the chart
    python benchmarks/table.py q4_k_m fp8/prefill 'gemm/*' # groups, rows or patterns
    python benchmarks/table.py --no-run                    # the table as far as it is filled
    python benchmarks/table.py --tiny                      # a trial, which needs no GPU

Each group of rows runs in a fresh process, and each figure is merged into the results file as soon as it exists.
Timed work is always inside `timing.seconds_each`, `timing.timed_section` or `qjax.bench.timing.measure`.
The rows of 2000 requests need XLA_PYTHON_CLIENT_MEM_FRACTION=0.974.
The groups "gemm" and "transformers" need PyTorch, and the chart needs matplotlib.
"""

import argparse
import dataclasses
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import table_results
from table_results import Result
from table_rows import KERNEL_GROUPS, MODELS, ROWS, Row, Work, select
from table_text import markdown

DEFAULT_RESULTS = Path(__file__).resolve().parent.parent / "build" / "table.json"


def make_timer(group: str, tiny: bool) -> Callable[[Work], Result]:
    """Imports only what the group needs: JAX and PyTorch would each take a part of the card."""
    if group in KERNEL_GROUPS:
        from table_kernels import time_attention, time_gemm

        return time_gemm if group == "gemm" else time_attention
    if group == "transformers":
        from table_transformers import TransformersTimer

        return TransformersTimer("tiny" if tiny else MODELS["bf16"].shape)
    from table_engine import EngineTimer

    # Sized for the whole group, so that a figure does not depend on which other rows were asked for.
    works = [work_of(row, tiny) for row in select([group])[group]]
    model = MODELS[group]
    if tiny:  # which has no experts to keep in MXFP4
        model = model._replace(shape="tiny", format=model.format.replace("mxfp4", "bf16"))
    return EngineTimer(model, works)


def work_of(row: Row, tiny: bool) -> Work:
    return row.work.scaled_down() if tiny else row.work


def run_here(rows: Sequence[Row], results: Path, tiny: bool) -> bool:
    """Whether all of these rows, of one group, ran. One that fails does not cost the others their loaded model."""
    timer, all_ran = make_timer(rows[0].group, tiny), True
    for row in rows:
        try:
            result = dataclasses.replace(timer(work_of(row, tiny)), tiny=tiny)
        except Exception:
            print(f"{row.name} failed:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
            all_ran = False
        else:
            print(f"{row.name}: {result.figure:,.2f} {result.note}".rstrip(), file=sys.stderr, flush=True)
            table_results.merge(results, row.name, result)
    return all_ran


def run_in_child(rows: Sequence[Row], results: Path, tiny: bool) -> bool:
    command = [sys.executable, __file__, *(row.name for row in rows), "--in-process", "--results", str(results)]
    return subprocess.run(command + ["--tiny"] * tiny, stdout=sys.stderr).returncode == 0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows, as group/what:\n" + "\n".join(f"  {name:<22}{row.title}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="rows, groups or patterns; by default all")
    parser.add_argument("--only", nargs="+", action="extend", default=[], metavar="ROW", help="the same")
    parser.add_argument("--results", type=Path, default=DEFAULT_RESULTS, metavar="FILE", help="build/table.json")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw decode at batch 1 as an SVG")
    parser.add_argument("--tiny", action="store_true", help="the tiny shape, less work, and no kernel rows")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--no-run", action="store_true", help="only read the results file")
    mode.add_argument("--in-process", action="store_true", help="run one group in this process, and print no table")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    arguments = parser.parse_intermixed_args(argv)
    try:
        groups = select([*arguments.rows, *arguments.only] or ["*"])
    except ValueError as error:
        parser.error(str(error))
    if arguments.in_process and len(groups) > 1:
        parser.error(f"--in-process takes the rows of one group, not of {', '.join(groups)}.")
    if arguments.tiny:
        groups = {group: rows for group, rows in groups.items() if group not in KERNEL_GROUPS}
    table_results.read(arguments.results)  # A broken file should fail before anything is timed.

    run = run_here if arguments.in_process else run_in_child
    chosen = {} if arguments.no_run else groups
    failed = [group for group, rows in chosen.items() if not run(rows, arguments.results, arguments.tiny)]
    results = table_results.read(arguments.results)
    if not arguments.in_process:
        print(markdown(results), flush=True)
    problems = [f"Rows failed in {', '.join(failed)}, and keep any earlier figure."] if failed else []
    if arguments.chart:
        from table_chart import draw

        try:
            draw(results, arguments.chart)
        except ValueError as error:
            problems.append(str(error))
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
