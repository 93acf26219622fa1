"""The speed table: qjax on one H100, beside its peers.

    python benchmarks/table.py --chart docs/decode.svg            # every row, and then the chart
    python benchmarks/table.py q4_k_m fp8/prefill 'gemm/*'        # groups, rows or patterns
    python benchmarks/table.py q4_k_m --together --against ../old # beside another checkout, on one card
    python benchmarks/table.py --no-run                           # the table as far as it is filled
    python benchmarks/table.py --tiny                             # a trial, which needs no GPU

Each group of rows runs in a fresh process, and each figure is merged into the results file as soon as it exists.
The rows of 2000 requests need XLA_PYTHON_CLIENT_MEM_FRACTION=0.974, and the card to themselves.
The groups "gemm" and "transformers" need PyTorch, and the chart needs matplotlib.
"""

import argparse
import concurrent.futures
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import table_results
from table_results import Result
from table_rows import KERNEL_GROUPS, ROWS, Row, select
from table_text import comparison, markdown
from table_workers import Worker

THIS_CHECKOUT = Path(__file__).resolve().parent.parent


def run(
    jobs: Sequence[tuple[Path, list[Row]]], *, tiny: bool, together: bool
) -> Iterator[tuple[Path, Row, Result | None]]:
    """Times one row at a time, and only while nothing compiles. A row that fails has no result, and spares the rest."""
    for wave in [jobs] if together else [[job] for job in jobs]:
        workers = [Worker(checkout, rows, tiny=tiny, shares=together) for checkout, rows in wave]
        concurrent.futures.wait([worker.ready for worker in workers])
        # A card's speed drifts, so the checkouts take turns at each row.
        for row, worker in [(row, worker) for row in ROWS.values() for worker in workers if row in worker.rows]:
            try:
                result = worker.time(row)
            except Exception:
                result, outcome = None, f"failed\n{traceback.format_exc()}"
            else:
                outcome = f"{result.figure:,.2f} {result.note}".rstrip()
            print(f"{row.name} of {worker.checkout.name}: {outcome}", file=sys.stderr, flush=True)
            yield worker.checkout, row, result
        for worker in workers:
            worker.close()


def checkout(name: str) -> Path:
    """With the wrong folder, the installed qjax would be compared with itself."""
    if not all((Path(name) / part).is_dir() for part in ("qjax", "benchmarks")):
        raise argparse.ArgumentTypeError(f"{name} is not a checkout of qjax")
    return Path(name).resolve()


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="rows, as group/what:\n" + "\n".join(f"  {name:<28}{row.title}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="rows, groups or patterns; by default all")
    add("--results", type=Path, default=THIS_CHECKOUT / "build" / "table.json", metavar="FILE", help="build/table.json")
    add("--chart", type=Path, metavar="FILE", help="draw decode at batch 1 as an SVG")
    add("--against", type=checkout, action="append", default=[], metavar="DIR", help="time another checkout too")
    add("--together", action="store_true", help="compile all groups at once; they must fit on the card side by side")
    add("--tiny", action="store_true", help="the tiny shape, less work, and no kernel rows")
    add("--no-run", action="store_true", help="only read the results file")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    arguments = parser.parse_intermixed_args(argv)
    try:
        groups = select(arguments.rows or ["*"])
    except ValueError as error:
        parser.error(str(error))
    table_results.read(arguments.results)  # A broken file should fail before anything is timed.

    chosen = [rows for group, rows in groups.items() if not (arguments.tiny and group in KERNEL_GROUPS)]
    figures: dict[Path, dict[str, float]] = {each: {} for each in (THIS_CHECKOUT, *arguments.against)}
    jobs = [] if arguments.no_run else [(each, rows) for rows in chosen for each in figures]
    problems = []
    for source, row, result in run(jobs, tiny=arguments.tiny, together=arguments.together):
        if result is None:
            problems.append(f"{row.name} of {source.name} failed, and keeps any earlier figure.")
            continue
        figures[source][row.name] = result.figure
        if source == THIS_CHECKOUT:
            table_results.merge(arguments.results, row.name, result)
    results = table_results.read(arguments.results)
    print(comparison(figures) if arguments.against else markdown(results), flush=True)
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
