"""How far one model's predictions are from another's on the same text."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from qjax import checks
from qjax.engine.scores import perplexity
from qjax.evaluation import scoring
from qjax.llm import LLM
from qjax.loading import Source, load
from qjax.model.mesh import outside_any_mesh
from qjax.text.prompts import Prompt


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Model `b` against the reference `a`, in nats. Entry `i` of each array is for `token_ids[i + 1]`.

    Attributes:
        window: The most tokens that were in context at once.
        kl_by_position: KL(a || b) between the two distributions over the next token.
        agreement_by_position: Whether both have the same likeliest token.
        logprobs_a: The log-probability that `a` gives to the text's own token.
    """

    token_ids: list[int]
    window: int
    kl_by_position: Float32[np.ndarray, " T-1"]
    agreement_by_position: Bool[np.ndarray, " T-1"]
    logprobs_a: Float32[np.ndarray, " T-1"]
    logprobs_b: Float32[np.ndarray, " T-1"]
    perplexity_a: float
    perplexity_b: float

    @property
    def kl_divergence(self) -> float:
        """The mean over all positions."""
        return float(self.kl_by_position.mean(dtype=np.float64))

    @property
    def top1_agreement(self) -> float:
        """The share of positions, from 0 to 1."""
        return float(self.agreement_by_position.mean())

    def plot(self, file: str | os.PathLike[str]) -> None:
        """Draws the figures by position into an image, such as a .png or .svg. It needs matplotlib."""
        from qjax.evaluation.plotting import plot_comparison

        plot_comparison(file, self.kl_by_position, self.agreement_by_position, A=self.logprobs_a, B=self.logprobs_b)

    def __repr__(self) -> str:
        median, high, highest = np.percentile(self.kl_by_position, [50, 99, 100])
        spread = f"median {median:.3g}, 99th percentile {high:.3g}, most {highest:.3g}"
        return "\n".join(
            [
                f"tokens           {scoring.describe_windows(len(self.token_ids), self.window)}",
                f"KL divergence    {self.kl_divergence:.4g} ({spread})",
                f"top-1 agreement  {self.top1_agreement:.1%}",
                f"perplexity A     {self.perplexity_a:.3f}",
                f"perplexity B     {self.perplexity_b:.3f}",
            ]
        )


def compare(a: Source | LLM, b: Source | LLM, text: Prompt, *, window: int | None = None) -> Comparison:
    """Runs two models over a text of any length, or over token ids. `a` is the reference, and tokenizes the text.

    Args:
        a, b: Each an `LLM`, or a source, which is loaded with default options and closed after.
        window: The most tokens in context at once. By default, the smaller of the models' `max_model_len`. A longer
            text is run in windows that overlap by half, and each token counts once.
    """
    window = checks.optional_integer("window", window, minimum=2)
    with _opened("a", a, window) as first, _opened("b", b, window) as second:
        shared = _shared_vocabulary(first, second)
        token_ids = checks.token_ids("the text", first._text_to_score(text, "the text"), shared)
        limit = min(llm.engine.capacity.max_model_len for llm in (first, second))
        if (window := window or limit) > limit:
            raise checks.refusal("window", f"at most max_model_len, {limit}", window)
        parts = [
            [column[part.skip :] for column in _compare_window(first, second, part.token_ids, shared, limit)]
            for part in scoring.windows(token_ids, window, first._bos_token_id)
        ]
    kl, agreement, logprobs_a, logprobs_b = map(np.concatenate, zip(*parts, strict=True))
    perplexities = perplexity(logprobs_a), perplexity(logprobs_b)
    return Comparison(token_ids, min(window, len(token_ids)), kl, agreement, logprobs_a, logprobs_b, *perplexities)


def _opened(name: str, model: Source | LLM, window: int | None) -> contextlib.AbstractContextManager[LLM]:
    if isinstance(model, LLM):
        return contextlib.nullcontext(model)
    if not isinstance(model, str | os.PathLike):
        raise checks.refusal(name, "an LLM, a Hub id or a path", model)
    return load(model, max_num_seqs=1, max_model_len=window, draft=None)


def _shared_vocabulary(a: LLM, b: LLM) -> int:
    """How many ids both models have. Past them one may have more rows, if those are only padding."""
    sizes = a.model.config.vocab_size, b.model.config.vocab_size
    problem = "Only models with the same vocabulary can be compared, but"
    if not (hasattr(a, "tokenizer") and hasattr(b, "tokenizer")):
        if sizes[0] != sizes[1]:
            raise ValueError(f"{problem} a has {sizes[0]} tokens and b has {sizes[1]}.")
        return sizes[0]
    spelled_a, spelled_b = _spellings(a), _spellings(b)
    for token_id in sorted(spelled_a.keys() | spelled_b.keys()):
        one, other = spelled_a.get(token_id), spelled_b.get(token_id)
        if one != other:
            raise ValueError(f"{problem} id {token_id} is {one or 'unused'!r} in a and {other or 'unused'!r} in b.")
    return min(sizes)


def _spellings(llm: LLM) -> dict[int, str]:
    """The tokens by id, without the names that GGUF converters make up for padding."""
    size = llm.model.config.vocab_size
    return {i: token for token, i in llm.tokenizer.get_vocab().items() if i < size and token != f"[PAD{i}]"}


@outside_any_mesh
def _compare_window(a: LLM, b: LLM, token_ids: Sequence[int], shared: int, limit: int) -> list[np.ndarray]:
    pairs = zip(*(scoring.predictions(llm.model, token_ids, limit) for llm in (a, b)), strict=True)
    chunks = [
        jax.device_get(_compare_logits(logits_a, jax.device_put(logits_b, logits_a.sharding), targets, shared))
        for (logits_a, targets), (logits_b, _) in pairs
    ]
    return [np.concatenate(column)[: len(token_ids) - 1] for column in zip(*chunks, strict=True)]


@functools.partial(jax.jit, static_argnames="shared")
def _compare_logits(
    a: Float32[Array, "T vocab_a"], b: Float32[Array, "T vocab_b"], targets: Int32[Array, " T"], shared: int
) -> tuple[Float32[Array, " T"], Bool[Array, " T"], Float32[Array, " T"], Float32[Array, " T"]]:
    log_a, log_b = jax.nn.log_softmax(a[:, :shared]), jax.nn.log_softmax(b[:, :shared])
    # Rounding can leave the sum just below zero.
    kl = jnp.maximum((jnp.exp(log_a) * (log_a - log_b)).sum(axis=1), 0)
    return kl, log_a.argmax(1) == log_b.argmax(1), scoring.logprobs_of(a, targets), scoring.logprobs_of(b, targets)
