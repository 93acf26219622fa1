import dataclasses
import json
import logging
import math
import types

import jax
import numpy as np
import pytest

from checkpoints_convert.formats.synthetic import random_checkpoint
from checkpoints_convert.spec import tensors
from qjax import bench
from qjax.bench import timing
from qjax.bench.shapes import shape_of
from qjax.text.outputs import Completion, Timing
from qjax.weights import ModelOptions, build_model

WORKLOAD = bench.Workload(batch_size=2, input_len=10, output_len=4, prefill_len=40, repeats=1)


@pytest.fixture(scope="module")
def llm():
    with bench.build("tiny", "w4a16", WORKLOAD, dtype="float32") as llm:
        yield llm


@pytest.mark.parametrize(
    ("shape", "billions"),
    [
        ("llama-3-8b", 8.03),
        ("llama-3-70b", 70.55),
        ("llama-3.2-1b", 1.236),
        ("qwen2.5-7b", 7.616),
        ("smollm2-135m", 0.1345),
    ],
)
def test_shapes_have_the_published_parameter_counts(shape, billions):
    count = sum(math.prod(module.shape) for module in tensors(bench.SHAPES[shape]))
    assert count / 1e9 == pytest.approx(billions, rel=1e-3)


def test_decode_is_timed_from_the_last_first_token(llm, monkeypatch):
    def completion(first, last):
        return Completion(
            text="", token_ids=[0] * 4, prompt_token_ids=[], finish_reason="length", timing=Timing(0, first, last)
        )

    monkeypatch.setattr(llm, "generate", lambda *_, **__: [completion(5, 8), completion(6, 8)])
    assert bench.time_decode(llm, WORKLOAD) == 2 * 3 / (8 - 6)


def test_measure_leaves_the_first_call_out_of_the_median(monkeypatch):
    clock, durations = [0.0], iter([10, 1, 4, 2])

    def timer(llm, workload):
        seconds = next(durations)
        clock[0] += seconds
        return 100 / seconds

    with monkeypatch.context() as patch:
        patch.setattr(timing.time, "perf_counter", lambda: clock[0])
        assert bench.measure(None, bench.Workload(repeats=3), timer) == (50, 8)


def test_nothing_compiles_after_warming_up(llm, caplog):
    for timer in (bench.time_decode, bench.time_prefill):
        bench.warm_up(llm, WORKLOAD, timer)
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            timer(llm, WORKLOAD)
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_the_first_token_is_timed_with_and_without_a_reused_prefix(monkeypatch):
    workload = bench.Workload(input_len=4, output_len=2, prefill_len=200, repeats=1)
    with bench.build("tiny", "bf16", workload) as llm:
        # On this clock, each prompt token that the engine computes takes a second.
        def clock():
            return llm.engine.stats().prompt_tokens_computed

        with monkeypatch.context() as patch:
            patch.setattr(timing, "time", types.SimpleNamespace(perf_counter=clock))
            patch.setattr(timing, "build", lambda *_: llm)
            report = bench.run("tiny", "bf16", workload)
    assert (report.first_token_seconds, report.reused_first_token_seconds, report.reused_tokens) == (200, 8, 192)
    assert "200,000.0 ms, or 8,000.0 ms with 192 tokens reused" in str(report)


def test_a_batch_that_would_queue_is_refused(llm):
    with pytest.raises(ValueError, match="3 x 14 tokens does not run at once"):
        bench.time_decode(llm, dataclasses.replace(WORKLOAD, batch_size=3))


def test_a_report_counts_the_bytes_of_a_step():
    report = bench.run("tiny", "w4a16", WORKLOAD, dtype="bfloat16")
    layer_weights = (256 + 128 + 128 + 256 + 3 * 512) * 256
    token_bytes = 2 * 2 * 128 * 2  # layers, keys and values, width, bytes
    head = 512 * 256 * 2
    assert report.step_bytes == 2 * layer_weights * (1 / 2 + 2 / 128) + head + 2 * 12 * token_bytes
    assert report.cache_bytes == 2 * 64 * token_bytes
    steps_per_second = report.decode_tokens_per_second / 2
    assert report.bandwidth_share == pytest.approx(report.step_bytes * steps_per_second / report.bandwidth)
    assert report.weight_bytes < report.peak_bytes_after_decode <= report.peak_bytes_after_prefill
    assert f"{report.prefill_tokens_per_second:,.0f} tokens/s (40 tokens)" in str(report)
    assert bench.Report(**json.loads(report.to_json())) == report


@pytest.mark.slow
def test_random_weights_route_evenly_in_deep_layers():
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 2048}
    sizes |= {"num_hidden_layers": 16, "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    checkpoint = random_checkpoint(shape_of("qwen3-30b-a3b", **sizes), "bf16")
    model = build_model(checkpoint, ModelOptions(dtype="float32"))
    last = model.layers[-1]
    # Routing by the layer's input leaves out one attention's share, of sixteen.
    scores = last.mlp.router.product(last.mlp_norm(model.hidden_states(np.arange(512)[None])[-2]), np.float32)
    counts = np.bincount(np.argsort(scores[0])[:, -2:].ravel(), minlength=16)
    assert counts.max() < 2 * counts.mean() < 4 * counts.min()
