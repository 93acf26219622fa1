"""The programs that the engine runs. They take a model's leaves, since flattening a module at every step is slow.

Each gives back the arguments that it is donated, and then any report. A step is `forward` and then `choose`, so that
the host can work out a grammar's masks in between. A `run` does both several times by itself, and a guided
one gets its masks over a line.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from pallas_kernels import STRIP, Target, pad_to
from qjax.drafting import pairing
from qjax.engine import lines
from qjax.engine.packing import Layout, held_still, unpack
from qjax.engine.shapes import Shape
from qjax.model import Decoder
from qjax.model.batch import Batch
from qjax.model.state import State
from qjax.sampling import sampler, stages
from qjax.sampling.sampler import Adjustments, Choice, Draws, Needs
from qjax.sampling.stages import GENERATED, Filters, Penalties
from qjax.weights.banks import Banks, lend_banks

# A model's leaves, and in a step with adapters its banks too.
Weights = list[Array] | tuple[list[Array], Banks]
# What stays on the device for each row: its last token, and the history of each token for penalties.
Rows = tuple[Int32[Array, " S"], Int32[Array, "S V"]]
# What `forward` leaves for `choose`: logits, and the words that say how to choose among them.
Pending = tuple[Float32[Array, "H V"], Int32[Array, " words"]]
# For each step and wanted token, the fields of a `Choice` side by side.
Report = Int32[Array, "steps R fields"]

# A request's settings, each in a word. `row` is beyond the last for a token that is not fed back, as `table` is for
# one with no penalties.
SETTINGS = np.dtype(
    [(name, np.float32) for name in ("temperature", "top_p", "min_p", "repetition", "presence", "frequency")]
    + [(name, np.uint32) for name in ("key_high", "key_low")]
    + [(name, np.int32) for name in ("top_k", "min_tokens", "table", "row", "step", "forced")]
)


@dataclasses.dataclass(frozen=True)
class Step:
    """All that a program which runs the model is compiled for.

    Attributes:
        sequences: The rows of each of the `pools`' tables, which have `width` entries.
        choosing: The rows of settings for the sampler.
        looks_ahead: Whether a drafter needs the token after each of a chunk's.
    """

    structure: Any
    shape: Shape
    sequences: int
    pools: int
    width: int
    choosing: int
    num_top: int
    looks_ahead: bool = False

    @functools.cached_property
    def layout(self) -> Layout:
        """A negative token id stands for the last token of row `~id`. `counts` are the most that each row caches."""
        tokens, wanted, has_chunks, *_ = self.shape
        layout = {"token_ids": (tokens,), "positions": (tokens,), "tables": (self.pools, self.sequences, self.width)}
        if has_chunks:
            layout |= {"strips": (tokens // STRIP,), "wanted": (wanted,)}
            layout |= {"following": (tokens,)} if self.looks_ahead else {}
        if self.shape.room is not None:
            layout |= {"adapters": (tokens,)}
        layout |= {"line": (1,)} if self.shape.is_guided else {}
        return layout | ({"counts": (tokens,)} if self.shape.chooses else {}) | choice_layout(self.choosing)


def choice_layout(rows: int) -> dict[str, tuple[int, ...]]:
    return {
        "settings": (rows, len(SETTINGS.names or ())),
        "needs": (len(Needs._fields),),
        **dict.fromkeys(("is_greedy", "num_tokens", "branch"), ()),
    }


def forward(
    step: Step, weights: Weights, state: State, pending: Pending, last: Int32[Array, " S"], words: Array
) -> tuple[State, Pending]:
    """Overwrites the first rows of logits. A new buffer of that size would push XLA's scratch memory to and fro."""
    inputs = inputs_of(words, step)
    own, state = _step(model_of(step, weights, inputs), _batch(inputs, last), inputs, state)
    for_choice = jnp.concatenate([inputs[name].ravel() for name in choice_layout(step.choosing)])
    return state, (jax.lax.dynamic_update_slice(pending[0], own, (0, 0)), for_choice)


def choose(
    sizes: tuple[int, ...],
    num_top: int,
    target: Target,
    pending: Pending,
    rows: Rows,
    old_report: Report,
    bias: Float32[Array, "S V"],
    allowed: Sequence[UInt32[Array, "size words"]],
) -> tuple[Rows, Report]:
    """Has a branch for each of `sizes`, with its own mask, and a last one that only scores. It overwrites a report."""
    (logits, words), allowed = pending, held_still(allowed)
    inputs, (last, history) = unpack(words, choice_layout(len(logits))), rows

    def among(size: int, mask: UInt32[Array, "size words"] | None) -> Int32[Array, "H fields"]:
        def settings() -> tuple[Draws, Needs]:
            draws, needs = draws_of(inputs["settings"][:size], bias, history, 0), Needs(*(inputs["needs"] > 0))
            return draws._replace(allowed=mask), Needs(reports=True, ranks=needs.ranks) if mask is None else needs

        is_greedy = mask is not None and inputs["is_greedy"] > 0
        choice = sampler.choose(logits[:size], is_greedy, settings, inputs["num_tokens"], num_top, target)
        return pad_to(as_words(choice), (len(logits), 2 + 2 * num_top))

    branches = [functools.partial(among, *each) for each in (*zip(sizes, allowed, strict=True), (len(logits), None))]
    report, settings = jax.lax.switch(inputs["branch"], branches), fields(inputs["settings"])
    last = last.at[settings["row"]].set(report[:, 0], mode="drop")
    return (last, history.at[settings["table"], report[:, 0]].add(GENERATED, mode="drop")), report[None]


class _Progress(NamedTuple):
    """What a run's steps hand on. The `features` are for a drafter that observes several steps at once.

    Each step fills the `report` from its own place to the end, so that the next tokens to feed are always last.
    """

    state: State
    history: Int32[Array, "S V"]
    report: Report
    features: Float32[Array, "B steps width"] | None
    made: Int32[Array, ""]
    stops: Bool[Array, ""]

    @property
    def tokens(self) -> Int32[Array, " B"]:
        return self.report[-1, :, 0]


def run(
    step: Step, weights: Weights, state: State, rows: Rows, bias: Float32[Array, "S V"], words: Array
) -> tuple[State, Rows, Report]:
    """A guided one reports only its last `steps`."""
    inputs, is_guided = inputs_of(words, step), step.shape.is_guided
    model, first, settings = model_of(step, weights, inputs), _batch(inputs, rows[0]), fields(inputs["settings"])
    offsets, lags = jnp.arange(step.shape.steps, dtype=jnp.int32), pairing.may_lag(model)
    is_greedy = jax.lax.optimization_barrier(inputs["is_greedy"] > 0)  # or each step would compare again

    def at(token_ids: Int32[Array, "B T"], later: Int32[Array, "*T"]) -> Batch:
        positions = jnp.where(later < inputs["counts"][:, None], first.positions + later, -1)
        return first._replace(token_ids=token_ids, positions=positions)

    def advance(index: Int32[Array, ""], progress: _Progress) -> _Progress:
        (state, history, report, features, made, stops), tokens = progress, progress.tokens
        later, allowed = made + index if is_guided else index, None
        if is_guided:
            message = jnp.concatenate([inputs["line"], report[index - 1].ravel()])
            tokens = lines.post(message, tokens)
        if lags:
            (logits, own), state = pairing.unobserved_step(model, at(tokens[:, None], later), state)
            features = None if own is None or features is None else jnp.where(offsets[:, None] == index, own, features)
        else:
            logits, state = _step(model, at(tokens[:, None], later), inputs, state)
        if is_guided:
            allowed, stops = lines.ask(message, logits)
        likeliest = stages.greedy(logits, inputs["num_tokens"])

        def with_choice(report: Report, choice: Choice) -> Report:
            # XLA would make an update by index a copy on a stream of its own, outside the graph.
            is_set = (offsets[:, None] >= index) & (later < inputs["counts"])
            return jnp.where(is_set[..., None], as_words(choice), report)

        def in_stages(history: Array, report: Report) -> tuple[Array, Report]:
            draws = draws_of(inputs["settings"], bias, history, later)._replace(allowed=allowed)
            plain, needs = sampler.unreported(likeliest, step.num_top), Needs(*(inputs["needs"] > 0))
            choice = sampler.in_stages(logits, plain, draws, needs, inputs["num_tokens"], model.target)
            counted = GENERATED * (later < inputs["counts"])
            return history.at[settings["table"], choice.tokens].add(counted, mode="drop"), with_choice(report, choice)

        report = with_choice(report, sampler.unreported(likeliest, step.num_top))
        if is_guided:
            history, report = in_stages(history, report)
        else:  # A greedy step's branch launches nothing.
            history, report = jax.lax.cond(is_greedy, lambda *own: own, in_stages, history, report)
        return _Progress(state, history, report, features, made, stops)

    def stretch(before: _Progress) -> _Progress:
        after = jax.lax.fori_loop(jnp.int32(0), jnp.int32(len(offsets)), advance, before)
        if lags:
            fed = jnp.hstack([before.tokens[:, None], jnp.maximum(after.report[:-1, :, 0].T, 0)])
            seen = at(fed, before.made + offsets)
            after = after._replace(state=pairing.catch_up(model, seen, after.features, settings["row"], after.state)[1])
        return after._replace(made=before.made + len(offsets))

    given = jnp.broadcast_to(first.token_ids, (step.shape.steps, step.shape.wanted, 2 + 2 * step.num_top))
    width = len(model.drafter.taps) * model.config.hidden_size if lags else 0
    features = jnp.zeros((step.shape.tokens, step.shape.steps, width), jnp.float32) if width else None
    start = _Progress(state, rows[1], given, features, jnp.int32(0), jnp.bool(False))
    # The host waits for the device at each of an open-ended loop's turns, so those have several steps.
    end = jax.lax.while_loop(lambda progress: ~progress.stops, stretch, start) if is_guided else stretch(start)
    return end.state, (rows[0].at[settings["row"]].set(end.tokens, mode="drop"), end.history), end.report


def set_tables(
    history: Int32[Array, "S V"], bias: Float32[Array, "S V"], words: Int32[Array, " 2*V+1"]
) -> tuple[Int32[Array, "S V"], Float32[Array, "S V"]]:
    """`words` are a row's history, the bits of its bias, and its number."""
    own_history, own_bias = words[:-1].reshape(2, -1)
    return history.at[words[-1]].set(own_history), bias.at[words[-1]].set(own_bias.view(jnp.float32))


def set_adapter(banks: Banks, contents: Banks, slot: Int32[Array, ""]) -> tuple[Banks]:
    """`contents` are banks of one slot."""

    def put(bank: Array, own: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(bank, own, slot, bank.ndim - 3)

    return (jax.tree.map(put, banks, contents),)


def read_choice(words: Int32[np.ndarray, "*batch fields"]) -> Any:
    top_ids, top = np.split(words[..., 2:], 2, axis=-1)
    return Choice(words[..., 0], words[..., 1].view(np.float32), top_ids, top.view(np.float32))  # type: ignore[arg-type]


def as_words(choice: Choice) -> Int32[Array, "R fields"]:
    return jnp.hstack([each.reshape(len(each), -1).view(jnp.int32) for each in choice])


def inputs_of(words: Int32[Array, " words"], step: Step) -> dict[str, Array]:
    """The barrier has them cut apart once, and not again in each layer's launch."""
    return jax.lax.optimization_barrier(unpack(held_still(words), step.layout))


def model_of(step: Step, weights: Weights, inputs: dict[str, Array]) -> Decoder:
    if not isinstance(weights, tuple):
        return jax.tree.unflatten(step.structure, weights)
    model = jax.tree.unflatten(step.structure, weights[0])
    lend_banks(model, weights[1], inputs["adapters"].repeat(step.shape.drafts + 1), inputs.get("wanted"))
    return model


def _step(model: Decoder, batch: Batch, inputs: dict[str, Array], state: State) -> tuple[Array, State]:
    if model.drafter is None or not model.drafter.blocks:
        return model.step(batch, state)
    return pairing.step(model, batch, inputs.get("following"), fields(inputs["settings"])["row"], state)


def _batch(inputs: dict[str, Array], last: Int32[Array, " S"]) -> Batch:
    token_ids = jnp.where(inputs["token_ids"] < 0, last[~inputs["token_ids"]], inputs["token_ids"])
    shape = (1, -1) if "strips" in inputs else (-1, 1)
    places = token_ids.reshape(shape), inputs["positions"].reshape(shape)
    return Batch(*places, tables=tuple(inputs["tables"]), strips=inputs.get("strips"), wanted=inputs.get("wanted"))


def fields(settings: Int32[Array, "R fields"]) -> dict[str, Array]:
    return {name: settings[:, index].view(SETTINGS[name]) for index, name in enumerate(SETTINGS.names or ())}


def draws_of(settings: Int32[Array, "R fields"], bias: Array, history: Array, later: Any) -> Draws:
    own = fields(settings)
    steps = own["step"] + later
    penalties = Penalties(own["repetition"], own["presence"], own["frequency"], steps < own["min_tokens"])
    filters, keys = Filters(own["top_k"], own["top_p"], own["min_p"]), jnp.stack([own["key_high"], own["key_low"]], 1)
    return Draws(
        own["temperature"], filters, keys, steps, own["forced"], Adjustments(penalties, own["table"], bias, history)
    )
