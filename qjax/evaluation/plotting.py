"""Drawing a comparison. matplotlib is an optional dependency."""

import os

import numpy as np
from jaxtyping import Bool, Float32

from qjax.engine import scores

try:
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("Plots need matplotlib: pip install 'qjax[plot]'", name="matplotlib") from error

MOST_POINTS = 100


def plot_comparison(
    file: str | os.PathLike[str],
    divergences: Float32[np.ndarray, " T"],
    agrees: Bool[np.ndarray, " T"],
    **logprobs: Float32[np.ndarray, " T"],
) -> None:
    """Single tokens are too noisy to read, so each point is the mean over a stretch of the text."""
    count = len(divergences)

    def means(values: np.ndarray) -> np.ndarray:
        return np.array([stretch.mean() for stretch in np.array_split(values, min(count, MOST_POINTS))])

    positions = means(np.arange(1, count + 1))
    figure = Figure(figsize=(8, 7), layout="constrained")  # without pyplot, which keeps global state
    kl, agreement, perplexity = figure.subplots(3, sharex=True)
    kl.plot(positions, means(divergences))
    kl.set(ylabel="KL divergence (nats)", ylim=(0, None))
    agreement.plot(positions, 100 * means(agrees))
    agreement.set(ylabel="top-1 agreement (%)", ylim=(None, 101))
    for name, each in logprobs.items():
        perplexity.plot(positions, np.exp(-means(each)), label=f"{name}: {scores.perplexity(each):.3f}")
    perplexity.set(xlabel="position in the text (tokens)", ylabel="perplexity", yscale="log")
    perplexity.legend()
    figure.savefig(os.path.expanduser(file))
