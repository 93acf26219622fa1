"""Drawing a comparison. matplotlib is an optional dependency."""

import os
from typing import TYPE_CHECKING

import numpy as np

try:
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Plots need matplotlib: pip install 'qjax[plot]'", name="matplotlib") from error

if TYPE_CHECKING:
    from qjax.evaluation.comparison import Comparison

MOST_POINTS = 100


def plot_comparison(result: "Comparison", file: str | os.PathLike[str]) -> None:
    """Single tokens are too noisy to read, so each point is the mean over a stretch of the text."""
    count = len(result.kl_by_position)

    def means(values: np.ndarray) -> np.ndarray:
        return np.array([stretch.mean() for stretch in np.array_split(values, min(count, MOST_POINTS))])

    positions = means(np.arange(1, count + 1))
    figure = Figure(figsize=(8, 7), layout="constrained")  # without pyplot, which keeps global state
    kl, agreement, perplexity = figure.subplots(3, sharex=True)
    kl.plot(positions, means(result.kl_by_position))
    kl.set(ylabel="KL divergence (nats)", ylim=(0, None))
    agreement.plot(positions, 100 * means(result.agreement_by_position))
    agreement.set(ylabel="top-1 agreement (%)", ylim=(None, 101))
    perplexity.plot(positions, np.exp(-means(result.logprobs_a)), label=f"A: {result.perplexity_a:.3f}")
    perplexity.plot(positions, np.exp(-means(result.logprobs_b)), label=f"B: {result.perplexity_b:.3f}")
    perplexity.set(xlabel="position in the text (tokens)", ylabel="perplexity", yscale="log")
    perplexity.legend()
    figure.savefig(os.path.expanduser(file))
