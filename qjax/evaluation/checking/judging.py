"""Runs both sides over the same tokens, and judges the difference."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from checkpoints_convert import ModelConfig, load_checkpoint
from qjax import checks
from qjax.evaluation.checking import own_side, tolerance
from qjax.evaluation.checking.reference import CannotTellError, Probe, Reference
from qjax.evaluation.checking.server_side import Server, ServerReference
from qjax.evaluation.checking.texts import CHAT, SHORT_TEXTS, long_text
from qjax.evaluation.checking.verdict import Gap, Verdict
from qjax.llm import LLM
from qjax.loading import Source, load
from qjax.model import Decoder
from qjax.model.mesh import outside_any_mesh

_DTYPES = (None, "float32", "bfloat16", "float16")
_USUAL_TOKENS, _PAST_A_WINDOW, _WIDEST_WINDOW = 1024, 512, 4096
_SHORT_POSITIONS, _LONG_POSITIONS = 24, 96
# A near tie between experts moves one position by far more than any rounding, so the worst few are left out.
_SHARE_LEFT_OUT = 1 / 32


def judge(
    source: Source | LLM,
    *,
    against: str = "transformers",
    against_dtype: str | None = None,
    original: Source | None = None,
    served_model_name: str | None = None,
    api_key: str | None = None,
    tokens: int | None = None,
    **options: Any,
) -> Verdict:
    """`qjax.testing.check` describes the arguments."""
    tokens = checks.optional_integer("tokens", tokens, minimum=16)
    if not isinstance(source, str | os.PathLike | LLM):
        raise checks.refusal("source", "an LLM, a Hub id or a path", source)
    if isinstance(source, LLM) and options:
        raise ValueError(f"{min(options)} is an option for loading, and this model is loaded already.")
    if against_dtype not in _DTYPES:
        raise checks.refusal("against_dtype", "'float32', 'bfloat16' or 'float16'", against_dtype)
    try:
        if against == "transformers":
            if served_model_name or api_key:
                raise ValueError("served_model_name and api_key are for a server, and not for transformers.")
            open_reference = _transformers(source, original, against_dtype, options)
        elif original is not None:
            raise ValueError("original is what transformers opens, and a server has its model already.")
        else:
            server = Server(str(against), api_key, served_model_name)
            open_reference = functools.partial(ServerReference, server, against_dtype)
        with _opened(source, tokens, options) as llm:
            return _compare(llm, open_reference(llm), tokens or _usual_length(llm.model.config))
    except CannotTellError as error:
        return Verdict("unknown", f"{error}.")


def _transformers(
    source: Source | LLM, original: Source | None, dtype: str | None, options: dict[str, Any]
) -> Callable[[LLM], Reference]:
    revision = None
    if original is None:
        if isinstance(source, LLM):
            raise ValueError("To check a loaded model against transformers, name its files as original.")
        if changes := [name for name in ("quantization", "adapter") if options.get(name) is not None]:
            raise CannotTellError(f"transformers would run without {changes[0]}. qjax compare measures what it changes")
        original, revision = source, options.get("revision")
    if importlib.util.find_spec("torch") is None:
        raise CannotTellError("transformers needs PyTorch. Install torch and accelerate, or check against a server")
    from qjax.evaluation.checking.transformers_side import TransformersReference

    return lambda llm: TransformersReference(original, revision, dtype, llm.summary())


def _opened(
    source: Source | LLM, tokens: int | None, options: dict[str, Any]
) -> contextlib.AbstractContextManager[LLM]:
    if isinstance(source, LLM):
        return contextlib.nullcontext(source)
    config = load_checkpoint(source, revision=options.get("revision")).config
    if tokens is not None and tokens > config.longest_context:
        raise checks.refusal("tokens", f"at most this model's context of {config.longest_context}", tokens)
    usual: dict[str, Any] = {"max_num_seqs": 1, "max_model_len": tokens or _usual_length(config), "draft": None}
    return load(source, **usual | options)


def _usual_length(config: ModelConfig) -> int:
    """Well past each window. transformers picks longrope's factors by a text's length, so all stay on one side."""
    windows = [getattr(layer.mixer, "window", None) or 0 for layer in config.layers]
    length = max(_USUAL_TOKENS, *(window + _PAST_A_WINDOW for window in windows if window <= _WIDEST_WINDOW), 0)
    return min(length, config.short_rope_context or length, config.max_position_embeddings)


@outside_any_mesh
def _compare(llm: LLM, reference: Reference, tokens: int) -> Verdict:
    # A server needs room for the token that it makes, and llama.cpp for one more.
    width = min(tokens, llm.engine.capacity.max_model_len, (reference.context or tokens + 2) - 2)
    own_roundings = tolerance.roundings_of(llm.summary())
    roundings = {"qjax": ", ".join(own_roundings), "reference": reference.rounding}
    if difference := _token_difference(llm, reference, width):
        return Verdict("fail", f"{difference}.", roundings=roundings)

    models = [llm.model, *tolerance.shaken_models(llm.model, [*own_roundings, reference.rounding])]
    groups = {
        "short": [_probe(llm, text, width, _SHORT_POSITIONS) for text in SHORT_TEXTS],
        "long": [_probe(llm, long_text(width // 8), width, _LONG_POSITIONS)],
    }
    gaps = {name: _gap(models, reference, probes, width) for name, probes in groups.items()}
    verdict = functools.partial(Verdict, gaps=gaps, roundings=roundings)
    if not (parted := [name for name, gap in gaps.items() if not gap.is_close]):
        if max(gap.tolerance for gap in gaps.values()) > tolerance.WIDEST:
            return verdict("unknown", "rounding moves this model so far that it could hide a fault. Try float32.")
        return verdict("pass", f"qjax agrees with {reference.name}.")
    if fault := reference.known_fault():
        return verdict("unknown", f"{reference.name} cannot judge this checkpoint: {fault}.")
    where = "every text" if len(parted) > 1 else "the long text only" if "long" in parted else "the short texts only"
    layer = _first_layer(models, reference, groups[parted[-1]][0])
    reason = f"qjax differs from {reference.name} on {where}." + (f" They part at {layer}." if layer else "")
    return verdict("fail", reason, first_layer=layer)


def _token_difference(llm: LLM, reference: Reference, width: int) -> str | None:
    prompts: list[tuple[Any, list[int]]] = [(text, llm._text_to_score(text, "the text")) for text in SHORT_TEXTS]
    if llm.tokenizer.chat_template:
        chat = llm._builder.render(CHAT, {}, tools=None, template=None, variables=None)
        prompts.append((list(CHAT), chat.token_ids))
    for prompt, token_ids in prompts:
        kind = "text" if isinstance(prompt, str) else "chat"
        if token_ids[:2] == [llm.tokenizer.bos_token_id] * 2:
            return f"a {kind} starts with two BOS tokens"
        if len(token_ids) <= width and (difference := reference.token_difference(prompt, token_ids)):
            return f"a {kind} is encoded differently: {difference}"
    return None


def _probe(llm: LLM, text: str, width: int, count: int) -> Probe:
    token_ids = llm._text_to_score(text, "the text")[:width]
    return Probe(token_ids, np.unique(np.linspace(1, len(token_ids) - 1, count).round()).astype(int).tolist())


def _gap(models: Sequence[Decoder], reference: Reference, probes: Sequence[Probe], width: int) -> Gap:
    """The first of the `models` is the real one, and the others are shaken."""
    listed: list[np.ndarray] = []
    found: list[list[np.ndarray]] = [[] for _ in models]
    for probe in probes:
        tops = reference.likeliest(probe)
        if any(not 0 <= token_id < models[0].config.vocab_size for top in tops for token_id in top):
            raise CannotTellError(f"{reference.name} has another vocabulary, so it runs another model")
        listed += [np.array(list(top.values())) for top in tops]
        for model, rows in zip(models, found, strict=True):
            rows += own_side.logprobs(
                model, probe, tops, width, "float32" if model is models[0] else reference.rounding
            )
    answered = [index for index, row in enumerate(listed) if row.size]
    if 2 * len(answered) < len(listed):
        raise CannotTellError(f"{reference.name} gives log-probabilities at {len(answered)} of {len(listed)} positions")

    def distance(others: list[np.ndarray]) -> float:
        means = np.sort([np.abs(found[0][index] - others[index]).mean() for index in answered])
        return float("nan") if np.isnan(means[-1]) else float(means[: round(len(means) * (1 - _SHARE_LEFT_OUT))].mean())

    noise = np.mean([distance(rows) for rows in found[1:]] or [0])
    allowed = tolerance.LEAST_GAP + tolerance.MARGIN * float(noise)
    return Gap(distance(listed), allowed, sum(len(probe.token_ids) for probe in probes), len(answered))


def _first_layer(models: Sequence[Decoder], reference: Reference, probe: Probe) -> str | None:
    if not (theirs := reference.layers(probe)):
        return None
    ours, *shaken = (own_side.layers(model, probe) for model in models)
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return None

    def share(index: int, others: Sequence[np.ndarray]) -> float:
        lengths = np.linalg.norm(ours[index] - others[index], axis=1), np.linalg.norm(ours[index], axis=1)
        return float(np.mean(lengths[0] / np.maximum(lengths[1], 1e-30)))

    for index in range(len(ours)):
        # No noise reaches the embeddings, which are allowed that of the first layer.
        noise = max((share(max(index, 1), each) for each in shaken), default=0)
        if not share(index, theirs) <= tolerance.LEAST_SHARE + tolerance.MARGIN * noise:
            return f"layer {index - 1}" if index else "the embeddings"
    return "the head"
