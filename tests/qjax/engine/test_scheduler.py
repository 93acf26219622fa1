"""The real engine, scheduler and runner, around a model of a few lines of NumPy.

As in a transformer, what it caches for a token depends on all those before, and its next token on all that it reads
back through the page table. So a page that is shared, lost or overwritten wrongly changes an answer.
A recurrent layer keeps one number for a whole sequence, which a token that is lost or taken twice changes too.
"""

import collections
import functools
import sys
import types
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from qjax.engine import packing, pools, steps
from qjax.engine.capacity import Capacity
from qjax.engine.engine import Engine
from qjax.engine.request import Request
from qjax.engine.shapes import Sizes
from qjax.model.state import Pool
from qjax.sampling.stages import NOT_FINITE

VOCAB, POISON, NAN = 97, 1000, -1
ENDS = frozenset({5})
RECURRENT = "recurrent"  # in place of a window


def reference(request, windows=(None,)):
    tokens = list(request.prompt_token_ids)
    for _ in range(request.max_tokens):
        tokens.append(next_token([np.cumsum(tokens)[-1 if each == RECURRENT else -(each or 0) :] for each in windows]))
        if tokens[-1] in request.end_token_ids:
            break
    return tokens[len(request.prompt_token_ids) :]


def next_token(seen):
    cached = np.concatenate(seen)
    return NOT_FINITE if NAN in cached else int((cached * cached).sum() % VOCAB)


class OnDevice(np.ndarray):
    def copy_to_host_async(self):
        pass


class ToyPrograms:
    """Takes the words that the real programs take. In place of logits it keeps the token that they would choose."""

    drafting = None

    def __init__(self, capacity):
        self.capacity, self.width, self.shapes, self.interrupts = capacity, capacity.max_model_len // 64, [], False
        self.model = types.SimpleNamespace(mesh=None, dtype=np.float32)
        self.weights, self.placement = [], types.SimpleNamespace(is_fully_addressable=True)

    def request(self, names, urgency):
        return {}

    def choice(self, num_top):
        return 0

    def step(self, shape):
        rows = self.capacity.max_num_seqs
        tables = min(shape.tokens, rows), len(self.capacity.pages), self.width
        return steps.Step(None, shape, *tables, shape.tokens if shape.steps > 1 else rows, 0)

    def new_arrays(self):
        rows, state = self.capacity.max_num_seqs, [np.full(pages * 64, NAN) for pages in self.capacity.pages]
        return {"state": state, "pending": ([0] * rows, None), "rows": ([0] * rows, None), "bias": None, "allowed": ()}

    def __getitem__(self, name):
        return self.choose if name == 0 else functools.partial(self.run if name.steps > 1 else self.forward, name)

    def forward(self, shape, weights, state, pending, last, words):
        inputs, chosen = self.inputs(shape, last, words), {}
        owners = np.repeat(inputs["strips"], 64) if shape.has_chunks else np.full(shape.tokens, -1)
        owners = np.where(inputs["positions"] < 0, -1, np.where(owners < 0, np.arange(shape.tokens), owners))
        for owner in set(owners.tolist()) - {-1}:
            (own,) = np.nonzero(owners == owner)
            tables, start = inputs["tables"][:, owner], inputs["positions"][own[0]]
            chosen[own[-1]] = self.extend(state, inputs["token_ids"][own], start, tables)
        self.maybe_interrupt()
        tokens = [chosen.get(place, 0) for place in inputs.get("wanted", range(shape.tokens))]
        return state, (tokens + [0] * (self.capacity.max_num_seqs - len(tokens)), inputs["rows"])

    def choose(self, pending, rows, report, bias, allowed):
        for token, row in zip(*pending, strict=True):
            if row < len(rows[0]):
                rows[0][row] = token
        return rows, np.array([[[token, 0] for token in pending[0]]], np.int32).view(OnDevice)

    def run(self, shape, weights, state, rows, bias, words):
        inputs, report = self.inputs(shape, rows[0], words), np.zeros((shape.steps, shape.tokens, 2), np.int32)
        for place, (token, start) in enumerate(zip(inputs["token_ids"], inputs["positions"], strict=True)):
            for step in range(inputs["counts"][place]):
                token = self.extend(state, [token], start + step, inputs["tables"][:, place])
                report[step, place, 0] = rows[0][inputs["rows"][place]] = token
        self.maybe_interrupt()
        return state, rows, report.view(OnDevice)

    def inputs(self, shape, last, words):
        self.shapes.append(shape)
        inputs = packing.unpack(words, self.step(shape).layout)
        token_ids = np.array([last[~each] if each < 0 else each for each in inputs["token_ids"].tolist()])
        return inputs | {"token_ids": token_ids, "rows": inputs["settings"].view(steps.SETTINGS)["row"][:, 0]}

    def extend(self, state, new, start, tables):
        positions, seen = np.arange(start + len(new)), []
        for cache, table, pool in zip(state, tables, self.capacity.pools, strict=True):
            places = table[positions // 64] * 64 + (0 if pool.recurrent else positions % 64)
            before = cache[places[start - 1]] if start else 0
            # NaN spreads to earlier tokens of the same chunk, since attention multiplies it by their weight of 0.
            cache[places[start:]] = NAN if POISON in new or before == NAN else before + np.cumsum(new)
            seen.append(cache[places[-1 if pool.recurrent else -(pool.window or 0) :]])
        return next_token(seen)

    def maybe_interrupt(self):
        if self.interrupts:
            self.interrupts = False
            raise KeyboardInterrupt


def toy_engine(num_pages, max_num_seqs, chunks=(64, 128), runs=(), windows=(None,), states=None, most_pages=10):
    sizes = Sizes(batches=(1, 4), chunks=chunks, streaming=128, scoring=64, choices=(), runs=runs, lone_steps=8)
    pages = tuple({None: num_pages, RECURRENT: states}.get(window, max(3, num_pages // 2)) for window in windows)
    layout = tuple(Pool(None, 1, recurrent=True) if window == RECURRENT else Pool(window, 1) for window in windows)
    return Engine(ToyPrograms(Capacity(layout, pages, min(num_pages, most_pages) * 64, max_num_seqs, sizes)), VOCAB)


def request_of(seed, length, max_tokens, **fields):
    prompt = np.random.default_rng(seed).integers(VOCAB, size=length).tolist()
    return Request(prompt_token_ids=prompt, max_tokens=max_tokens, **fields)


# A few pages' worth of tokens in any order, so that prompts often begin alike. Most end near the edge of a page.
prompts = st.builds(
    lambda seeds, tail: [token for seed in seeds for token in request_of(seed, 64, 1).prompt_token_ids] + [9] * tail,
    st.lists(st.integers(0, 2), max_size=2) | st.lists(st.integers(0, 2), max_size=9),
    st.sampled_from([62, 64, 63, 1, 30]),
)


class Serving(RuleBasedStateMachine):
    @initialize(
        num_pages=st.sampled_from([3, 4, 6, 9, 16]),
        max_num_seqs=st.sampled_from([8, 3, 12, 2, 1]),
        runs=st.sampled_from([(1, 4), ()]),
        windows=st.sampled_from([(None,), (100, None), (64,)]),
    )
    def start(self, num_pages, max_num_seqs, runs, windows):
        self.engine = toy_engine(num_pages, max_num_seqs, runs=runs, windows=windows)
        self.requests, self.windows = [], windows

    def submit(self, prompt, max_tokens, ends):
        longest = self.engine.capacity.max_model_len
        prompt = prompt[: longest - 1]
        request = Request(prompt_token_ids=prompt, max_tokens=min(max_tokens, longest - len(prompt)))
        request.end_token_ids = ENDS if ends else frozenset()
        self.requests.append(request)
        self.engine.add([request])

    @rule(
        prompt=prompts, max_tokens=st.sampled_from([70, 6, 2, 1]), ends=st.booleans(), copies=st.sampled_from([2, 6, 1])
    )
    def add(self, prompt, max_tokens, ends, copies):
        for _ in range(copies):
            self.submit(prompt, max_tokens, ends)

    @rule(prompt=prompts)
    def add_one_that_overflows_and_one_that_begins_alike(self, prompt):
        self.submit([*prompt, POISON], 3, False)
        self.submit(prompt, 3, False)

    @precondition(lambda self: self.requests)
    @rule(index=st.integers(0, 99))
    def add_a_second_turn(self, index):
        first = self.requests[index % len(self.requests)]
        self.submit([*first.prompt_token_ids, *first.token_ids, 1], 6, True)

    @precondition(lambda self: self.engine.scheduler.running)
    @rule(index=st.integers(0, 99))
    def cancel(self, index):
        scheduler = self.engine.scheduler
        live = [*(slot.request for slot in scheduler.running), *scheduler.waiting]
        request = live[index % len(live)]
        request.cancelled = True
        self.engine.step()
        assert all(slot.request is not request for slot in scheduler.running)

    @rule()
    def interrupt(self):
        self.engine.runner.programs.interrupts = True
        with pytest.raises(KeyboardInterrupt):
            self.submit([1], 1, False)
            for _ in range(3):
                self.engine.step()
            raise KeyboardInterrupt
        self.engine.runner.programs.interrupts = False

    @rule(count=st.sampled_from([1, 2, 5, 40]))
    def step(self, count):
        for _ in range(count):
            self.engine.step()
            self.pages_are_accounted_for()
            self.nobody_overtakes()

    @invariant()
    def pages_are_accounted_for(self):
        scheduler, capacity = self.engine.scheduler, self.engine.capacity
        assert len(scheduler.running) <= capacity.max_num_seqs
        for index, (pool, (window, _, recurrent)) in enumerate(zip(scheduler.pools, capacity.pools, strict=True)):
            held = [(slot, slot.holdings[index]) for slot in scheduler.running]
            holders = collections.Counter(page for _, own in held for page in set(own.pages[own.first :]))
            assert len(holders) + pool.num_free == capacity.pages[index]
            for slot, own in held:
                assert all(holders[page] == 1 for page in own.pages[slot.confirmed // 64 :])
                if recurrent:
                    assert own.first == max(slot.confirmed - 1, 0) // 64 and 64 * len(own.pages) > slot.launched
                    continue
                assert 64 * len(own.pages) < max(slot.launched + capacity.sizes.lone_steps, len(slot.prefix)) + 64
                assert own.first == (max(slot.confirmed - window + 1, 0) // 64 if window else 0)

    @invariant()
    def nobody_overtakes(self):
        scheduler = self.engine.scheduler
        live = [each for each in (*(slot.request for slot in scheduler.running), *scheduler.waiting) if not each.done]
        assert live == [request for request in self.requests if not request.done]

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        # Nothing starves: the oldest request ends in a bounded time, though short ones never stop coming.
        for request in list(self.requests):
            for _ in range(100 * (request.max_tokens + 10)):
                if request.done:
                    break
                if len(self.engine.scheduler.waiting) < 2:
                    self.submit([2, 3], 1, False)
                self.step(1)
            assert request.done
        for _ in range(100):
            self.engine.step()

        assert not self.engine.has_work and self.engine.stats().free_pages == self.engine.capacity.num_pages
        assert set(self.engine.runner.programs.shapes) <= set(self.engine.capacity.shapes.all)
        for request in self.requests:
            if POISON in request.prompt_token_ids:
                assert not request.token_ids and (request.cancelled or "not finite" in request.failure)
            else:
                expected = reference(request, self.windows)
                assert request.token_ids == expected[: len(request.token_ids) if request.cancelled else None]


class RecurrentServing(Serving):
    @initialize(
        num_pages=st.sampled_from([16, 9, 4, 40]),
        max_num_seqs=st.sampled_from([8, 3, 1]),
        runs=st.sampled_from([(1, 4), ()]),
        windows=st.sampled_from([(RECURRENT, None), (100, RECURRENT), (RECURRENT,)]),
        states=st.sampled_from([5, 12, 3, 2, 1]),
    )
    def start(self, num_pages, max_num_seqs, runs, windows, states):
        self.engine = toy_engine(num_pages, max_num_seqs, runs=runs, windows=windows, states=states)
        self.requests, self.windows = [], windows


@pytest.fixture
def short_interval():
    with mock.patch.object(pools, "STATE_INTERVAL", 2):
        yield


TestServing, TestRecurrentServing = (
    Serving.TestCase,
    pytest.mark.usefixtures("short_interval")(RecurrentServing.TestCase),
)
TestServing.settings = TestRecurrentServing.settings = settings(
    max_examples=40,
    stateful_step_count=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def test_ten_thousand_prompts_return_in_order_and_short_ones_share_steps():
    engine, rng = toy_engine(100, 64, chunks=(128, 512)), np.random.default_rng(0)
    lengths = rng.choice([3, 20, 60, 100, 300], 10_000, p=[0.3, 0.3, 0.3, 0.08, 0.02])
    requests = [request_of(seed, length, 1 + seed % 7) for seed, length in enumerate(lengths)]
    finished = []
    outs = engine.complete(requests, finished.append)

    assert [out.token_ids for out in outs] == [reference(request) for request in requests]
    assert len(finished) == len(set(finished)) == 10_000 and finished != requests
    assert sum(shape.has_chunks for shape in engine.runner.programs.shapes) < 4000


def test_a_steps_work_does_not_grow_with_the_queue():
    def lines_run(queued):
        engine, count = toy_engine(20, 8), collections.Counter()
        engine.add([request_of(seed, 10, 1 + seed % 9) for seed in range(queued)])

        def trace(frame, event, argument):
            count[event] += 1
            return trace if "qjax" in frame.f_code.co_filename else None

        before = sys.gettrace()
        sys.settrace(trace)
        for _ in range(50):
            engine.step()
        sys.settrace(before)
        return count["line"]

    assert lines_run(2000) == lines_run(200) > 0


def test_a_long_prompt_does_not_stall_a_running_request():
    engine, running = toy_engine(20, 2, chunks=(128, 512)), request_of(0, 5, 50)
    engine.add([running])
    while len(running.token_ids) < 2:
        engine.step()
    engine.runner.programs.shapes.clear()
    before = len(running.token_ids)
    engine.complete([request_of(1, 320, 1)])
    shapes = engine.runner.programs.shapes
    assert [shape.tokens for shape in shapes if shape.has_chunks] == [128] * 5
    assert len(running.token_ids) - before == len(shapes)


def test_only_requests_with_one_scope_reuse_each_others_pages():
    engine = toy_engine(20, 4)
    requests = [request_of(0, 130, 1, prefix_scope=scope) for scope in ("a", "b", "a", None, "b")]
    engine.complete(requests)
    assert [request.reused_tokens for request in requests] == [0, 0, 128, 0, 128]


def test_a_window_takes_a_few_pages_however_long_the_sequence_and_still_serves_a_second_turn():
    engine, first = toy_engine(10, 1, windows=(100, None)), request_of(0, 500, 80)
    assert engine.capacity.pages == (5, 10)
    engine.complete([first])
    second = Request(prompt_token_ids=[*first.prompt_token_ids, *first.token_ids, 1], max_tokens=5)
    engine.complete([second])
    assert second.reused_tokens == 576 and engine.stats().preemptions == 0
    assert all(each.token_ids == reference(each, (100, None)) for each in (first, second))


HYBRID = (RECURRENT, None)


def hybrid_engine(states, max_num_seqs=4):
    return toy_engine(900, max_num_seqs, (128, 4096), (1, 4), HYBRID, states, most_pages=300)


@pytest.mark.parametrize(("chats", "states", "dropped"), [(1, 4, 0), (1, 4, 2), (2, 8, 0), (2, 8, 64), (3, 40, 2)])
def test_a_long_chats_next_turn_recomputes_little_with_or_without_its_reasoning(chats, states, dropped):
    """A template that drops an answer's reasoning also drops the prompt's last tokens, which opened it."""
    engine = hybrid_engine(states)
    turns = [request_of(seed, 16_001 + 31 * seed, 1100) for seed in range(chats)]
    engine.complete(turns)
    for max_tokens in (30, 3):
        old = [
            each.prompt_token_ids[:-dropped] if dropped else each.prompt_token_ids + each.token_ids for each in turns
        ]
        turns = [Request(prompt_token_ids=tokens + [96] * 200, max_tokens=max_tokens) for tokens in old]
        engine.complete(turns)
        assert all(0 <= len(tokens) - turn.reused_tokens <= 512 for tokens, turn in zip(old, turns, strict=True))
    assert all(turn.token_ids == reference(turn, HYBRID) for turn in turns)


def test_samples_of_one_prompt_wait_for_its_state_and_then_start_together():
    engine, samples = hybrid_engine(8), [request_of(0, 1000, 50) for _ in range(4)]
    engine.add(samples)
    while not samples[1].admitted:
        engine.step()
    assert [each.reused_tokens for each in samples] == [0, 896, 896, 896]


def test_a_state_is_left_where_prompts_part():
    system = request_of(9, 330, 1).prompt_token_ids
    requests = [Request(prompt_token_ids=system + [seed] * 300, max_tokens=2) for seed in range(4)]
    hybrid_engine(8).complete(requests)
    assert [each.reused_tokens for each in requests] == [0, 0, 320, 320]
    assert all(each.token_ids == reference(each, HYBRID) for each in requests)


def test_spare_slots_serve_a_prompt_that_changes_far_from_its_end_and_give_way_to_other_chats():
    engine, other, first = hybrid_engine(10), request_of(1, 300, 1), request_of(0, 8000, 1)
    edited = Request(prompt_token_ids=first.prompt_token_ids[:7000] + [1] * 1000, max_tokens=2)
    again = request_of(1, 300, 1)
    for request in (other, first, edited, request_of(2, 16_000, 1), again):
        engine.complete([request])
    assert (edited.reused_tokens, again.reused_tokens) == (6656, 192) and edited.token_ids == reference(edited, HYBRID)


def test_pages_that_are_computed_again_last_as_long_as_those_after_them():
    engine, tokens = toy_engine(12, 1, windows=HYBRID, states=8), request_of(0, 500, 1).prompt_token_ids
    last = Request(prompt_token_ids=tokens, max_tokens=1)
    engine.complete([Request(prompt_token_ids=tokens[:length], max_tokens=1) for length in (260, 500)])
    engine.complete([request_of(1, 380, 1), last])
    assert last.reused_tokens == 384


def test_a_batch_that_just_fits_runs_at_once():
    engine = toy_engine(16, 16)
    engine.add([request_of(seed, 60, 5) for seed in range(16)])
    engine.step()
    assert (engine.stats().running, engine.stats().free_pages) == (16, 0)


def test_steady_decoding_uploads_once_a_step_and_never_waits():
    engine, request, uploads = toy_engine(8, 1), request_of(0, 5, 300), []
    engine.add([request])
    while len(request.token_ids) < 2:
        engine.step()
    engine.runner._put = lambda arrays: uploads.append(arrays) or arrays
    for count in range(3, 300):
        engine.step()
        assert len(request.token_ids) == count and engine.scheduler.running[0].launched == 5 + count
    assert len(uploads) == 297


def test_a_step_that_raises_fails_the_running_requests_only():
    engine = toy_engine(8, 1)
    running, waiting = request_of(0, 5, 9), request_of(1, 5, 9)
    engine.add([running, waiting])
    with mock.patch.object(ToyPrograms, "extend", side_effect=MemoryError), pytest.raises(MemoryError):
        engine.step()
    while engine.has_work:
        engine.step()
    assert "MemoryError" in running.failure and waiting.token_ids == reference(waiting)


@pytest.mark.parametrize(("windows", "stride"), [((None,), 13), (HYBRID, 41)])
def test_an_interrupt_at_any_line_leaves_every_answer_right_or_failed(windows, stride):
    def run(interrupted_line):
        engine, lines = toy_engine(4, 2, windows=windows, states=3), [0]
        requests = [request_of(0, 126, 4), request_of(0, 126, 4), request_of(1, 63, 4)]
        engine.add(requests)

        def trace(frame, event, argument):
            lines[0] += event == "line"
            if lines[0] == interrupted_line:
                raise KeyboardInterrupt  # which also ends the tracing
            # A real interrupt cannot come between a `with` and its lock's release, as this one could.
            in_engine = "/qjax/engine/" in frame.f_code.co_filename.replace("\\", "/").replace("tests/qjax", "")
            return trace if in_engine and frame.f_code.co_name not in ("step", "_turn") else None

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            while engine.has_work:
                engine.step()
        except KeyboardInterrupt:
            for _ in range(50):
                engine.step()
        finally:
            sys.settrace(before)
        assert engine.stats().free_pages == engine.capacity.num_pages
        assert sum(bool(request.failure) for request in requests) <= 1
        assert all(request.failure or request.token_ids == reference(request, windows) for request in requests)
        return lines[0]

    for line in range(1, run(-1), stride):
        run(line)


@pytest.mark.parametrize(("length", "max_tokens"), [(0, 1), (128, 1), (100, 29)])
def test_a_request_that_could_never_run_is_refused(length, max_tokens):
    with pytest.raises(ValueError, match="max_model_len=128"):
        toy_engine(2, 1).add([request_of(0, length, max_tokens)])


def test_prefixes_whose_hashes_collide_are_not_shared():
    first, second = [1] * 64, [1] * 63 + [1 + sys.hash_info.modulus]
    assert hash(tuple(first)) == hash(tuple(second))
    keys = [[], [], []]
    for own, token_ids in zip(keys, (first + first, first + second, second + first), strict=True):
        pools.extend_keys(own, token_ids, None)
    pool = pools.PagePool(2)
    held = pool.start([], 128)
    for index, key in enumerate(keys[0]):
        pool.publish(held, index, key)
    assert [max(pool.match(own)) for own in keys] == [2, 1, 0]
