"""The chart of KL divergence against size."""

from collections.abc import Collection, Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from table_chart import BLUE, GREY, STYLE

ORANGE = "#c9690a"


def draw(results: Mapping[str, Mapping[str, float]], of_llama_cpp: Collection[str], title: str, file: Path) -> None:
    """A recipe is a hollow mark, with a line down to a filled one if it was also calibrated."""
    points = {name: (each["MB"], each["KL"]) for name, each in results.items() if each["MB"] < results["float"]["MB"]}
    with matplotlib.rc_context(STYLE | dict.fromkeys(["axes.edgecolor", "axes.labelcolor", "xtick.color"], GREY)):
        figure = Figure(figsize=(8, 5.5), layout="constrained")
        axes, labelled = figure.subplots(), dict[tuple[float, float], list[str]]()
        for name, (size, kl) in points.items():
            plain = name.removesuffix(", calibrated").removesuffix(", imatrix")
            tool = "llama.cpp" if name in of_llama_cpp else name if name == "llm-compressor" else "qjax"
            color, marker = {"qjax": (BLUE, "o"), "llama.cpp": (ORANGE, "s"), "llm-compressor": (GREY, "D")}[tool]
            is_calibrated = plain != name or tool == "llm-compressor"
            label = tool + ", calibrated" * is_calibrated
            axes.plot(size, kl, marker, color=color, markerfacecolor=color if is_calibrated else "none", label=label)
            if plain != name and plain in points:
                axes.plot(*zip(points[plain], (size, kl), strict=True), color=color, linewidth=0.6)
            elif tool != "llm-compressor":  # marks that nearly coincide share a label
                near = (at for at in labelled if abs(at[0] - size) < 1 and 0.7 < at[1] / kl < 1.4)
                labelled.setdefault(next(near, (size, kl)), []).append(name)
        for at, names in labelled.items():
            color, offset = (ORANGE, (-8, 10)) if names[0] in of_llama_cpp else (BLUE, (6, 0))
            text = "\n".join(names).replace(", ", ",\n")
            axes.annotate(text, at, offset, textcoords="offset points", color=color, fontsize=8, va="center")
        axes.set(xlabel="weights (MB)", ylabel="KL divergence (nats)", yscale="log", title=title)
        axes.set_xlim(right=1.06 * axes.dataLim.xmax)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="both", color=GREY)
        axes.spines[["top", "right"]].set_visible(False)
        handles, labels = axes.get_legend_handles_labels()
        legend = dict(sorted(zip(labels, handles, strict=True), key=lambda each: each[0]))
        axes.legend(legend.values(), legend.keys(), frameon=False, loc="lower left")
        figure.savefig(file, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
