"""What `/metrics` reports, in Prometheus's format."""

import types
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from qjax.engine.engine import Engine

_SECONDS = [*(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)), float("inf")]


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_EngineCollector(engine))
        self.requests = Counter(
            "qjax_requests", "POST requests, by status. 499 is a disconnect.", ["status"], registry=registry
        )
        self.first_token = Histogram(
            "qjax_time_to_first_token_seconds", "From a request's arrival.", buckets=_SECONDS, registry=registry
        )
        self.between_tokens = Histogram(
            "qjax_time_between_tokens_seconds", "Within a completion.", buckets=_SECONDS, registry=registry
        )
        self.duration = Histogram(
            "qjax_request_duration_seconds", "From arrival to the last token.", buckets=_SECONDS, registry=registry
        )

    def render(self, *, with_prompts: bool) -> bytes:
        """The counts of prompt tokens tell how long each prompt is, and how much of it its sender had sent before."""
        families = [each for each in self._registry.collect() if with_prompts or "prompt" not in each.name]
        return generate_latest(types.SimpleNamespace(collect=lambda: families))


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        yield GaugeMetricFamily("qjax_sequences_running", "Completions that hold pages.", stats.running)
        yield GaugeMetricFamily("qjax_sequences_waiting", "Completions that wait for room.", stats.waiting)
        yield GaugeMetricFamily("qjax_kv_pages", "Pages of the KV cache.", stats.total_pages)
        yield GaugeMetricFamily("qjax_kv_pages_free", "Pages that no completion holds.", stats.free_pages)
        yield CounterMetricFamily("qjax_preemptions", "Times that a completion gave up its pages.", stats.preemptions)
        yield CounterMetricFamily("qjax_prompt_tokens_computed", "Tokens prefilled.", stats.prompt_tokens_computed)
        yield CounterMetricFamily("qjax_prompt_tokens_reused", "Tokens found in the cache.", stats.prompt_tokens_reused)
        yield CounterMetricFamily("qjax_generated_tokens", "Tokens generated.", stats.generated_tokens)
        yield CounterMetricFamily("qjax_drafted_tokens", "Drafts that the model checked.", stats.drafted_tokens)
        yield CounterMetricFamily("qjax_accepted_tokens", "Drafts that it kept.", stats.accepted_tokens)
