"""The README's chart: decode at batch 1, beside the best peer."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from table_results import Results, best_peer
from table_rows import ROWS

# The background is transparent, and these have a contrast of about 4 to 1 with both white and near black.
BLUE, GREY = "#2f7de1", "#767d86"
STYLE = {
    "svg.fonttype": "none",  # text rather than outlines, which is smaller
    "svg.hashsalt": "qjax",  # ids are otherwise random
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 10,
    "text.color": GREY,
    "ytick.labelcolor": GREY,
}
_BAR = 0.38


def draw(results: Results, file: Path) -> None:
    """Writes an SVG, the same for the same results. Rows that were not run, or only tried, are left out."""
    rows = [row for row in ROWS.values() if row.chart_label and row.name in results and not results[row.name].tiny]
    if not rows:
        raise ValueError("There is nothing to draw: no row of decode at batch 1 has been run at its full size.")
    machines = sorted({results[row.name].machine for row in rows})
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 0.8 + 0.55 * len(rows)), layout="constrained")
        axes = figure.subplots()

        def bar(place: float, rate: float, label: str, color: str, weight: str) -> None:
            drawn = axes.barh(place, rate, _BAR, color=color)
            axes.bar_label(drawn, [f"{rate:,.0f}  {label}"], padding=4, color=color, weight=weight)

        for place, row in enumerate(rows):
            bar(place - _BAR / 2, results[row.name].figure, "qjax", BLUE, "bold")
            if peer := best_peer(row, results):
                bar(place + _BAR / 2, peer.figure, f"{peer.name} ({peer.origin})", GREY, "normal")
        axes.set_yticks(range(len(rows)), [str(row.chart_label) for row in rows])
        axes.set(xticks=[], xlim=(0, 1.7 * axes.dataLim.xmax), ylim=(len(rows) - 0.5, -0.5), frame_on=False)
        axes.tick_params(length=0)
        title = "Decode at batch 1, in tokens per second, with Llama-3-8B's shapes"
        axes.set_title("\n".join([title, *machines]), loc="left", fontsize=10)
        file.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(file, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
