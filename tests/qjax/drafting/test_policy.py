"""What is drafted, and when. Nothing here runs a model."""

import random

import jax
import numpy as np
import pytest

import qjax
from checkpoints_convert import random_checkpoint
from pallas_kernels import Target
from qjax.bench import SHAPES
from qjax.drafting.drafter import Round
from qjax.drafting.ngram import LONGEST_MATCH, NGram
from qjax.drafting.pairing import paired
from qjax.engine.capacity import Capacity
from qjax.engine.drafts import Drafting, Outlook
from qjax.engine.request import Request
from qjax.engine.scheduler import Scheduler
from qjax.engine.shapes import ACCELERATOR_SIZES, Shape
from qjax.model.state import Pool
from qjax.weights import ModelOptions, outline_model


def looked_up(text, count):
    """By trying every place."""

    def match(end):
        return next(
            (n for n in range(min(end + 1, LONGEST_MATCH)) if text[end - n] != text[-1 - n]),
            min(end + 1, LONGEST_MATCH),
        )

    length, end = max(((match(end), end) for end in range(len(text) - 1)), default=(0, 0))
    for index in range(count):
        text = [*text, text[end + 1 + index] if length else -1]
    return text[-count:]


def test_ngram_drafts_follow_the_longest_and_latest_match():
    rng = random.Random(0)
    texts = [rng.choices(range(rng.choice([1, 2, 3, 30])), k=rng.randint(1, 40)) for _ in range(300)]
    recent = np.array([[-1] * (40 - len(text)) + text for text in texts], np.int32)
    found = jax.jit(lambda recent: NGram().propose(Round(None, (), recent, *[None] * 5), 5, ())[0])(recent)
    assert found.tolist() == [looked_up(text, 5) for text in texts]


@pytest.fixture(scope="module")
def for_ngrams():
    model = outline_model(random_checkpoint(SHAPES["tiny"], "bf16"), ModelOptions(backend=Target.H100))
    return Drafting.of(paired(model, NGram()), None, ACCELERATOR_SIZES, 256)


def extra_cost(drafting, answer, accepted):
    """The time that a lone request takes, over that of plain steps.

    As in the scheduler, each choice is made before the last is read, but for that after rounds that may be in vain.
    """
    request = Request(prompt_token_ids=[9000], max_tokens=len(answer))
    outlook, spent, under_way = Outlook(request), 0.0, None
    while len(request.token_ids) < len(answer):
        shape, under_way = under_way, drafting.shape_for([outlook])
        for _ in range(4):
            gained = min(accepted, shape.drafts) if shape else 0
            request.token_ids += answer[len(request.token_ids) :][: 1 + gained]
            spent += drafting.costs.get(shape, 1)
            if shape:
                outlook.record(gained, shape.drafts)
        if shape and not drafting.goes_on([outlook]):
            under_way = drafting.shape_for([outlook])
    return spent / len(answer)


def test_text_that_repeats_nothing_is_never_drafted(for_ngrams):
    assert extra_cost(for_ngrams, list(range(1000)), 0) == 1


def test_drafts_that_are_never_accepted_are_soon_given_up(for_ngrams):
    teasing = [token for index in range(200) for token in (1, 2, 3, 4, 10 + index)]
    assert 1 < extra_cost(for_ngrams, teasing, 0) < 1.01
    trained = Drafting({Shape(1, 1, steps=4, drafts=drafts): 1 + 0.15 * drafts for drafts in (1, 3)}, by_match=False)
    assert extra_cost(trained, list(range(512)), 0) == pytest.approx(1 + 4 * (0.45 + 0.15) / 512)


@pytest.mark.parametrize("by_match", [False, True])
def test_only_rounds_that_need_the_text_wait_for_the_step_before(by_match):
    rounds = Shape(1, 1, steps=4, drafts=3)
    scheduler = Scheduler(
        Capacity((Pool(None, 1),), (8,), 512, 1, ACCELERATOR_SIZES), Drafting({rounds: 1.4}, by_match)
    )
    scheduler.add([Request(prompt_token_ids=[1] * 9, max_tokens=99)])
    scheduler.launch(scheduler.plan(all_read=True))
    work = scheduler.plan(all_read=False)
    assert work is None if by_match else (work.shape, work.singles[0].start, work.follows) == (rounds, 9, False)


def test_drafts_that_are_accepted_go_on_at_full_length(for_ngrams):
    assert extra_cost(for_ngrams, [1, 2, 3] * 500, 7) < 1.3 / 8


@pytest.mark.parametrize(("batch", "drafts"), [(1, 7), (3, 7), (16, 3), (17, None)])
def test_larger_batches_get_fewer_drafts_and_then_none(for_ngrams, batch, drafts):
    shape = for_ngrams.shape_for([Outlook(Request(prompt_token_ids=[1] * 9, max_tokens=9)) for _ in range(batch)])
    assert (shape and shape.drafts) == drafts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft": 3}, "draft must be"),
        ({"draft": None, "num_speculative_tokens": 3}, "given with a draft"),
        ({"draft": "ngram", "num_speculative_tokens": 16}, "at most 15"),
        ({"draft": "gguf-qwen2-q4_k_m"}, "another vocabulary"),
    ],
)
def test_what_cannot_draft_is_refused_before_any_weights_are_read(zoo, monkeypatch, options, message):
    monkeypatch.setattr("qjax.loading.build_model", None)
    monkeypatch.chdir(zoo)
    with pytest.raises(ValueError, match=message):
        qjax.load("ct-w4a16-group128", **options)
