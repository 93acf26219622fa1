"""The program that drafts, verifies and accepts several times by itself.

The model chooses a token after each draft just as it would have without them, with the same random draw. It keeps
them up to the first that differs from the next draft. So drafts change no token.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels import PAGE_SIZE
from qjax.drafting import pairing
from qjax.drafting.drafter import Round
from qjax.engine import steps
from qjax.engine.steps import Report, Rows, Step, Weights
from qjax.model import Decoder
from qjax.model.mesh import on_each_device
from qjax.model.state import State
from qjax.sampling import sampler
from qjax.sampling.sampler import Draws, Needs
from qjax.sampling.stages import GENERATED

# In a report, these stand in for a token: where a draft was refused, and where there was none.
REFUSED, NO_DRAFT = -2, -3


# Each sequence's latest tokens, and the last one's position. The host learns of both only a launch later.
Lanes = tuple[Int32[Array, "B history"], Int32[Array, " B"]]


def run(
    step: Step, weights: Weights, state: State, rows: Rows, lanes: Lanes, bias: Float32[Array, "S V"], words: Array
) -> tuple[State, Rows, Lanes, Report]:
    inputs = steps.inputs_of(words, step)
    # The host may not have read the last tokens yet.
    lanes = lanes[0].at[:, -1].set(rows[0].at[steps.fields(inputs["settings"])["row"]].get(mode="clip")), lanes[1]
    (rows, lanes, report), state = _rounds(
        steps.model_of(step, weights, inputs), bias, inputs, rows, lanes, state, step=step
    )
    return state, rows, lanes, report


@on_each_device(cuts_batch=False)
def _rounds(
    model: Decoder, bias: Array, inputs: dict[str, Array], rows: Rows, lanes: Lanes, state: State, *, step: Step
) -> tuple[tuple[Rows, Lanes, Report], State]:
    count, settings, offsets = step.shape.drafts, steps.fields(inputs["settings"]), jnp.arange(step.shape.drafts + 1)
    end, is_recurrent = lanes[1] + inputs["counts"], any(pool.recurrent for pool in model.pools)
    plain = jax.tree.map(lambda leaf: leaf, model)
    plain.lm_head.bank = None  # A drafter that borrows the head has other tokens than the adapters are chosen for.

    def choose(logits: Array, drafts: Array, position: Array, history: Array) -> sampler.Choice:
        def draws() -> tuple[Draws, Needs]:
            later = (position - inputs["positions"])[:, None] + offsets
            own = steps.draws_of(inputs["settings"].repeat(count + 1, axis=0), bias, history, later.ravel())
            assumed = jnp.where(offsets[:, None] > offsets[:-1], drafts[:, None], -1).reshape(-1, count)
            assert own.adjustments is not None
            return own._replace(adjustments=own.adjustments._replace(assumed=assumed)), Needs(*(inputs["needs"] > 0))

        return sampler.choose(logits, inputs["is_greedy"] > 0, draws, inputs["num_tokens"], step.num_top, model.target)

    def advance(index: Int32[Array, ""], carry: Any) -> Any:
        parts, history, (recent, position), report = carry
        # A recurrent state that is left for others to reuse lies at a page's end, so no round may pass one.
        room = jnp.minimum(end - position, PAGE_SIZE - position % PAGE_SIZE) if is_recurrent else end - position
        features, tables = parts.features_of(settings["row"]), tuple(inputs["tables"])
        at = Round(plain, parts.target, recent, position, room, tables, features, inputs["num_tokens"])
        drafts, own = model.drafter.propose(at, count, parts.drafter)
        batch = at.batch(jnp.concatenate([recent[:, -1:], at.known(drafts)], axis=1))
        logits, features, parts = pairing.verify(model, batch, parts._replace(drafter=own))
        words = steps.as_words(choose(logits, drafts, position, history)).reshape(len(recent), count + 1, -1)

        chosen, is_real = words[..., 0], batch.positions >= 0
        is_kept = is_real & (jnp.pad(chosen[:, :-1] != drafts, ((0, 0), (1, 0))).cumsum(axis=1) == 0)
        kept, gained = batch._replace(positions=jnp.where(is_kept, batch.positions, -1)), is_kept.sum(axis=1)
        parts = pairing.settle(plain, kept, chosen, features, settings["row"], parts)
        history = history.at[settings["table"][:, None], chosen].add(GENERATED * is_kept, mode="drop")
        latest = gained[:, None] + jnp.arange(recent.shape[1])
        recent = jnp.take_along_axis(jnp.concatenate([recent, chosen], axis=1), latest, axis=1)
        words = words.at[..., 0].set(jnp.where(is_kept, chosen, jnp.where(is_real, REFUSED, NO_DRAFT)))
        report = jnp.where(jnp.arange(len(report))[:, None, None, None] == index, words.swapaxes(0, 1), report)
        return parts, history, (recent, position + gained), report

    nothing = jnp.zeros((step.shape.steps, count + 1, step.shape.tokens, 2 + 2 * step.num_top), jnp.int32)
    start = pairing.Parts.of(model, state), rows[1], lanes, nothing
    parts, history, lanes, report = jax.lax.fori_loop(jnp.int32(0), jnp.int32(step.shape.steps), advance, start)
    last = rows[0].at[settings["row"]].set(lanes[0][:, -1], mode="drop")
    return ((last, history), lanes, report.reshape(-1, *report.shape[2:])), parts.joined()
