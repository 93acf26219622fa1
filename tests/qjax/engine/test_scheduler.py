import random

import pytest

from qjax.engine import buckets
from qjax.engine.capacity import Capacity, Memory, plan_capacity
from qjax.engine.request import Request
from qjax.engine.scheduler import Scheduler


@pytest.mark.parametrize("seed", range(20))
def test_pages_have_one_owner_and_every_request_runs_in_order(seed):
    rng = random.Random(seed)
    num_pages, max_num_seqs = rng.randint(5, 20), rng.randint(1, 6)
    scheduler = Scheduler(num_pages, max_num_seqs)
    requests, admitted = [], []

    for step in range(4000):
        if step < 200 and rng.random() < 0.2:
            requests.append(Request(prompt_token_ids=[1] * rng.randint(1, 250), max_tokens=rng.randint(1, 70)))
            scheduler.add(requests[-1])
        if step < 200 and requests and rng.random() < 0.05:
            rng.choice(requests).cancelled = True
        scheduler.release_done()
        newcomer = scheduler.admit()
        admitted += [newcomer] if newcomer else []

        owned = [page for request in requests for page in request.pages]
        assert sorted(owned + scheduler.free_pages) == list(range(num_pages))
        assert len(scheduler.running) <= max_num_seqs
        for request in [newcomer] if newcomer else scheduler.decoding():
            assert not request.done and request.launched_length <= 64 * len(request.pages)
            request.launched += 1
            request.append(1)
        if step > 200 and not scheduler.running:
            break

    assert all(request.done for request in requests)
    assert admitted == [request for request in requests if request.token_ids]
    assert len(scheduler.free_pages) == num_pages


def test_prompt_buckets_are_few_and_waste_little():
    padded = {length: buckets.prompt_length(length, 8192, 8192) for length in range(1, 8192)}
    assert (padded[128], padded[2048]) == (128, 2048)
    assert len(set(padded.values())) <= 16
    assert all(length <= bucket for length, bucket in padded.items())
    assert all(bucket < 1.25 * length for length, bucket in padded.items() if length > 2048)
    assert buckets.prompt_length(90, 100, 100) == 100


def test_a_batch_shrinks_only_when_far_too_large():
    assert [buckets.batch_size(rows, 24) for rows in (1, 3, 9, 17)] == [1, 4, 16, 24]
    assert [buckets.batch_size(rows, 24, current=16) for rows in (17, 9, 3, 2)] == [24, 16, 16, 2]


MEMORY = Memory(default_bytes=100_000, max_bytes=360_000, default_max_num_seqs=8)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model_context": 128}, Capacity(16, 128, 8)),
        ({"model_context": 2048}, Capacity(100, 2048, 8)),
        ({"model_context": 2048, "max_num_seqs": 1}, Capacity(32, 2048, 1)),
        ({"model_context": 10**6}, Capacity(100, 6400, 8)),
        ({"model_context": 10**6, "max_model_len": 12_800}, Capacity(200, 12_800, 8)),
        ({"model_context": 10**6, "kv_cache_bytes": 3500}, Capacity(3, 192, 8)),
    ],
)
def test_capacity(options, expected):
    assert plan_capacity(MEMORY, page_bytes=1000, **options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_cache_bytes": 999}, "takes 1000 bytes, but kv_cache_bytes is 999"),
        ({"kv_cache_bytes": 10**6}, "does not fit: the device has room for 360.0 kB"),
        ({"kv_cache_bytes": 2000, "max_model_len": 129}, "needs a KV cache of 3.0 kB.*max_model_len=128 or less"),
        ({"max_model_len": 64_000}, "needs a KV cache of 1.0 MB.*max_model_len=23040 or less"),
    ],
)
def test_a_cache_that_cannot_fit_is_refused_with_the_numbers(options, message):
    with pytest.raises(ValueError, match=message):
        plan_capacity(MEMORY, page_bytes=1000, model_context=10**6, **options)
