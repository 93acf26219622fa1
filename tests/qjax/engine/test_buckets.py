import pytest

from qjax.engine import buckets


def test_prompt_buckets_are_few_and_waste_little():
    padded = {length: buckets.prompt_length(length, 8192) for length in range(1, 8192)}
    assert (padded[128], padded[2048]) == (128, 2048)
    assert len(set(padded.values())) <= 16
    assert all(length <= bucket for length, bucket in padded.items())
    assert all(bucket < 1.25 * length for length, bucket in padded.items() if length > 2048)


def test_a_batch_shrinks_only_when_far_too_large():
    assert [buckets.batch_size(rows, 24) for rows in (1, 3, 9, 17)] == [1, 4, 16, 24]
    assert [buckets.batch_size(rows, 24, current=16) for rows in (17, 9, 3, 2)] == [24, 16, 16, 2]


def test_an_accelerator_takes_8192_tokens_in_one_call_unless_much_can_be_reused():
    assert buckets.next_chunk(0, 8192, 8192, 32768) == (buckets.Shape("prefill", 1, 8192, 128), 8192)
    assert [buckets.worth_reusing(reusable, 8192, 8192) for reusable in (64, 4096)] == [False, True]
    assert buckets.worth_reusing(64, 1000, 8192) and buckets.worth_reusing(64, 8192, 512)


@pytest.mark.parametrize(("chunk_size", "max_model_len"), [(512, 2), (512, 65), (512, 700), (8192, 2300)])
def test_the_list_of_shapes_has_every_chunk(chunk_size, max_model_len):
    spans = [(start, stop) for stop in range(1, max_model_len) for start in range(0, stop, 64)]
    chunks = {buckets.next_chunk(*span, chunk_size, max_model_len)[0] for span in spans}
    chunks |= {buckets.next_scored_chunk(*span, max_model_len)[0] for span in spans}
    assert chunks == {shape for shape in buckets.all_shapes(1, chunk_size, max_model_len) if shape.kind != "decode"}
