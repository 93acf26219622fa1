"""The real engine, scheduler and runner, around a model of a few lines of NumPy.

As in a transformer, what it caches for a token depends on all those before, and its next token on all that it reads
back through the page table. So a page that is shared, lost or overwritten wrongly changes an answer.
"""

import collections
import sys
import types
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from qjax.engine import buckets, pages, runner
from qjax.engine.capacity import Capacity
from qjax.engine.engine import Engine
from qjax.engine.request import Request
from qjax.sampling.stages import NOT_FINITE

VOCAB, POISON, NAN = 97, 1000, -1
ENDS = frozenset({5})


def reference(request):
    tokens = list(request.prompt_token_ids)
    for _ in range(request.max_tokens):
        tokens.append(next_token(np.cumsum(tokens)))
        if tokens[-1] in request.end_token_ids:
            break
    return tokens[len(request.prompt_token_ids) :]


def next_token(cached):
    return NOT_FINITE if NAN in cached else int((cached * cached).sum() % VOCAB)


class OnDevice(np.ndarray):
    def copy_to_host_async(self):
        pass


class ToyPrograms:
    def __init__(self, model, capacity, num_tokens, **options):
        self.model, self.num_pages, self.shapes, self.interrupts = model, capacity.num_pages, [], False
        self.forget_cache()

    def forget_cache(self):
        self.cache = np.full(self.num_pages * 64, NAN)

    def new_logits(self, rows):
        return np.zeros((rows, VOCAB), np.float32)

    def run(self, shape, *inputs):
        self.shapes.append(shape)
        tokens, lengths, *rest = map(np.asarray, inputs[-4:])
        if shape.kind == "decode":
            (max_lengths, table), chosen = rest, []
            for _ in range(shape.length):
                chosen.append(tokens := self.extend(tokens[:, None], lengths - 1, lengths, table))
                lengths = np.where((lengths > 0) & (lengths < max_lengths), lengths + 1, 0)
            outputs = [inputs[0], tokens, lengths]
            if shape.length > 1:
                outputs = [np.stack(chosen).view(OnDevice), inputs[1], tokens, lengths, None]
        else:
            table, starts = rest if shape.kind == "continue" else (*rest, 0 * lengths)
            outputs = [None, self.extend(tokens, starts, starts + lengths, table)]
        if self.interrupts:
            self.interrupts = False
            raise KeyboardInterrupt
        return outputs

    def extend(self, tokens, starts, stops, table):
        chosen = np.zeros(len(tokens), np.int32)
        for row in np.flatnonzero(stops):
            start, positions = starts[row], np.arange(stops[row])
            places, new = table[row, positions // 64] * 64 + positions % 64, tokens[row, : stops[row] - start]
            before = self.cache[places[start - 1]] if start else 0
            # NaN spreads to earlier tokens of the same chunk, since attention multiplies it by their weight of 0.
            self.cache[places[start:]] = NAN if POISON in new or before == NAN else before + np.cumsum(new)
            chosen[row] = next_token(self.cache[places])
        return chosen.view(OnDevice)


def toy_engine(num_pages, max_num_seqs, chunk_size=128, run_length=1):
    config = types.SimpleNamespace(vocab_size=VOCAB)
    model = types.SimpleNamespace(config=config, mesh=None, placement=jax.devices()[0], dtype=np.float32)
    with mock.patch.object(runner, "Programs", ToyPrograms):
        capacity = Capacity(num_pages, min(num_pages, 10) * 64, max_num_seqs, chunk_size, run_length)
        engine = Engine(model, capacity, VOCAB)
    engine.runner._compile_sampling = lambda size: None
    engine.runner._put = lambda arrays: arrays
    return engine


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
        run_length=st.sampled_from([4, 1]),
    )
    def start(self, num_pages, max_num_seqs, run_length):
        self.engine, self.requests = toy_engine(num_pages, max_num_seqs, run_length=run_length), []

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
        holders = collections.Counter(page for slot in scheduler.running for page in slot.pages)
        assert sorted([*holders, *scheduler.free_pages]) == list(range(capacity.num_pages))
        assert len(scheduler.running) <= capacity.max_num_seqs
        for slot in scheduler.running:
            assert all(holders[page] == 1 for page in slot.pages[slot.confirmed // 64 :])
            assert len(slot.pages) <= buckets.pages_for(max(slot.launched + capacity.run_length, len(slot.prefix)))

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
        capacity = self.engine.capacity
        listed = buckets.all_shapes(
            capacity.max_num_seqs, capacity.chunk_size, capacity.max_model_len, capacity.run_length
        )
        assert set(self.engine.runner.programs.shapes) <= set(listed)
        for request in self.requests:
            if POISON in request.prompt_token_ids:
                assert not request.token_ids and (request.cancelled or "not finite" in request.failure)
            else:
                expected = reference(request)
                assert request.token_ids == expected[: len(request.token_ids) if request.cancelled else None]


TestServing = Serving.TestCase
TestServing.settings = settings(
    max_examples=40,
    stateful_step_count=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def test_ten_thousand_prompts_return_in_order_and_short_ones_share_steps():
    engine, rng = toy_engine(100, 64, chunk_size=512), np.random.default_rng(0)
    lengths = rng.choice([3, 20, 60, 100, 300], 10_000, p=[0.3, 0.3, 0.3, 0.08, 0.02])
    requests = [request_of(seed, length, 1 + seed % 7) for seed, length in enumerate(lengths)]
    finished = []
    outs = engine.complete(requests, finished.append)

    assert [out.token_ids for out in outs] == [reference(request) for request in requests]
    assert len(finished) == len(set(finished)) == 10_000 and finished != requests
    assert sum(shape.kind != "decode" for shape in engine.runner.programs.shapes) < 4000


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
    engine, running = toy_engine(20, 2), request_of(0, 5, 50)
    engine.add([running])
    while len(running.token_ids) < 2:
        engine.step()
    engine.runner.programs.shapes.clear()
    engine.complete([request_of(1, 320, 1)])
    kinds = [shape.kind for shape in engine.runner.programs.shapes]
    assert kinds[:5] == ["prefill", "decode", "continue", "continue", "decode"]


def test_a_batch_that_just_fits_runs_at_once():
    engine = toy_engine(16, 16)
    engine.add([request_of(seed, 60, 5) for seed in range(16)])
    engine.step()
    assert (engine.stats().running, engine.stats().free_pages) == (16, 0)


def test_steady_decoding_uploads_only_a_table_for_each_new_page_and_never_waits():
    engine, request, uploads = toy_engine(8, 1), request_of(0, 5, 300), []
    engine.add([request])
    while len(request.token_ids) < 2:
        engine.step()
    engine.runner._put = lambda arrays: uploads.append(arrays) or arrays
    for count in range(3, 300):
        engine.step()
        assert len(request.token_ids) == count and engine.scheduler.running[0].launched == 5 + count
    assert [table.shape for table in uploads] == [(1, 8)] * 4


def test_a_step_that_raises_fails_the_running_requests_only():
    engine = toy_engine(8, 1)
    running, waiting = request_of(0, 5, 9), request_of(1, 5, 9)
    engine.add([running, waiting])
    with mock.patch.object(ToyPrograms, "extend", side_effect=MemoryError), pytest.raises(MemoryError):
        engine.step()
    while engine.has_work:
        engine.step()
    assert "MemoryError" in running.failure and waiting.token_ids == reference(waiting)


def test_an_interrupt_at_any_line_leaves_every_answer_right_or_failed():
    def run(interrupted_line):
        engine, lines = toy_engine(4, 2), [0]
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
        assert engine.stats().free_pages == 4 and sum(bool(request.failure) for request in requests) <= 1
        assert all(request.failure or request.token_ids == reference(request) for request in requests)
        return lines[0]

    for line in range(1, run(-1), 13):
        run(line)


@pytest.mark.parametrize(("length", "max_tokens"), [(0, 1), (128, 1), (100, 29)])
def test_a_request_that_could_never_run_is_refused(length, max_tokens):
    with pytest.raises(ValueError, match="max_model_len=128"):
        toy_engine(2, 1).add([request_of(0, length, max_tokens)])


def test_prefixes_whose_hashes_collide_are_not_shared():
    first, second = [1] * 64, [1] * 63 + [1 + sys.hash_info.modulus]
    assert hash(tuple(first)) == hash(tuple(second))
    pool = pages.PagePool(2)
    held = [pool.take(), pool.take()]
    pool.publish(first + first, held)
    assert (pool.find(first + first), pool.find(first + second), pool.find(second + first)) == (held, held[:1], [])
