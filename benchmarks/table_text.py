"""The speed table in Markdown."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from table_results import Result, Results, best_peer
from table_rows import ROWS, Row

_COLUMNS = ("Work", "Figure", "Status", "Best peer", "Notes")
_LEGEND = (
    "Llama-3-8B's shapes with random weights, unless another model is named. Figures are tokens per second, or ratios "
    'where the work says "over". Decode leaves out the prompt\'s time, and the 2000 requests include it.'
)


def markdown(results: Results) -> str:
    table = _table(_COLUMNS, [_cells(row, results) for row in ROWS.values()])
    machines = sorted({result.machine for result in results.values()})
    return f"{table}\n\n{_LEGEND}" + "".join(f"\nMeasured on {machine}." for machine in machines)


def comparison(figures: Mapping[Path, Mapping[str, float]]) -> str:
    """Each checkout's figures by row, and how far those of the others lie from the first one's."""
    first, *others = figures.values()

    def beside(other: Mapping[str, float], name: str) -> str:
        return f"{_number(other[name])} ({other[name] / first[name] - 1:+.1%})" if name in other else "failed"

    lines = [(name, _number(first[name]), *(beside(other, name) for other in others)) for name in first]
    return _table(("Row", *(checkout.name for checkout in figures)), lines)


def _table(columns: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *lines))


def _cells(row: Row, results: Results) -> tuple[str, ...]:
    peer, result = best_peer(row, results), results.get(row.name)
    figure = _figure(row, results)
    if result is None:
        status = "not run"
    elif figure is None:
        status = f"needs {row.share_of}"
    else:
        status = "tiny trial" if result.tiny else "measured"
    return (
        row.title,
        _number(figure),
        status,
        f"{_number(peer.figure)} ({peer.name}; {peer.origin})" if peer else "",
        _notes(row, result) if result else "",
    )


def _figure(row: Row, results: Results) -> float | None:
    if (result := results.get(row.name)) is None:
        return None
    if row.share_of is None:
        return result.figure
    base = results.get(row.share_of)
    if base is None or base.tiny != result.tiny or not base.bandwidth_share or not result.bandwidth_share:
        return None
    return result.bandwidth_share / base.bandwidth_share


def _notes(row: Row, result: Result) -> str:
    notes = [f"{_number(result.figure)} tokens/s"] if row.share_of else []
    if result.bandwidth_share is not None:
        notes.append(f"{result.bandwidth_share:.0%} of the bandwidth limit")
    if row.share_of and result.load_peak_bytes is not None:
        notes.append(f"the load peaks at {result.load_peak_bytes / 1e9:.1f} GB")
    return "; ".join([*notes, result.note] if result.note else notes)


def _number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2f}" if value < 10 else f"{value:,.0f}"
