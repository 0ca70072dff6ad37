"""A Prometheus collector. It reads the engine's counters when scraped, and costs nothing in between."""

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ...histogram import BOUNDS
from ..blocking import Engine
from ..engine import AsyncEngine

_GAUGES = {
    "running": "Requests that hold cache and take part in steps",
    "waiting": "Requests in the queue",
    "swapped": "Requests whose cache is swapped out",
    "kv_tokens_total": "Tokens that the cache can hold",
    "kv_tokens_used": "Cache tokens held by live requests",
}
_COUNTERS = {
    "preemptions": "Times that a request gave up its cache",
    "swap_outs": "Preemptions that swapped",
    "prompt_tokens": "Prompt tokens taken in",
    "cached_tokens": "Prompt tokens that came from the prefix cache",
    "generated_tokens": "Tokens generated",
    "recomputed_tokens": "Tokens computed again after a preemption",
    "finished": "Requests that finished",
    "failed": "Requests that failed or timed out",
    "cancelled": "Requests that their caller left",
}


class EngineCollector(Collector):
    def __init__(self, engine: AsyncEngine | Engine) -> None:
        self._session = engine.session

    def collect(self) -> Iterator[Metric]:
        stats = self._session.stats()
        latencies = self._session.latencies
        labels = [self._session.model]
        for kind, descriptions in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, description in descriptions.items():
                # Prometheus keeps the ending _total for counters.
                metric = kind(f"headrace_{name.replace('_total', '_capacity')}", description, labels=["model"])
                metric.add_metric(labels, getattr(stats, name))
                yield metric
        for name, description, histogram in (
            ("first_token", "Time from a call to its first token", latencies.first_token),
            ("between_tokens", "Time from one token of a request to the next", latencies.between_tokens),
        ):
            family = HistogramMetricFamily(f"headrace_{name}_seconds", description, labels=["model"])
            buckets = list(zip([*map(str, BOUNDS), "+Inf"], accumulate(histogram.counts)))
            family.add_metric(labels, buckets, histogram.total)
            yield family
