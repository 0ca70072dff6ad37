"""A Prometheus collector. It reads the engine's counters when scraped, and costs nothing in between."""

import weakref
from collections.abc import Iterator
from itertools import accumulate, count
from typing import ClassVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ...histogram import BOUNDS
from ..session import Session

_GAUGES = {
    "running": "Requests that hold cache and take part in steps",
    "waiting": "Requests in the queue",
    "swapped": "Requests whose cache is swapped out",
    "kv_tokens_total": "Tokens that the cache can hold",
    "kv_tokens_used": "Cache tokens held by live requests",
    "kv_bytes_held": "Memory that the cache has taken",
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
    """Several may share a registry. One whose model is already being served also has the label `engine`."""

    _owners: ClassVar["weakref.WeakValueDictionary[tuple[str, int], EngineCollector]"] = weakref.WeakValueDictionary()

    def __init__(self, session: Session) -> None:
        self.session = session
        keys = ((session.model, number) for number in count(1))
        self._key = next(key for key in keys if not (owner := self._owners.get(key)) or owner.yields_to(self))
        self._owners[self._key] = self

    def yields_to(self, newer: "EngineCollector") -> bool:
        """An engine that takes the place of a closed one carries its series on."""
        return self.session.finished and newer.session is not self.session

    def describe(self) -> list[Metric]:
        return []  # or a registry would refuse a second collector of the same names

    def collect(self) -> Iterator[Metric]:
        if self._owners.get(self._key, self) is not self:
            return
        stats, latencies = self.session.stats(), self.session.latencies
        model, number = self._key
        labels = {"model": model} if number == 1 else {"model": model, "engine": str(number)}
        for kind, descriptions in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, description in descriptions.items():
                # Prometheus keeps the ending _total for counters.
                metric = kind(f"headrace_{name.replace('_total', '_capacity')}", description, labels=list(labels))
                metric.add_metric(list(labels.values()), getattr(stats, name))
                yield metric
        for name, description, histogram in (
            ("first_token", "Time from a call to its first token", latencies.first_token),
            ("between_tokens", "Time from one token of a request to the next", latencies.between_tokens),
        ):
            family = HistogramMetricFamily(f"headrace_{name}_seconds", description, labels=list(labels))
            buckets = list(zip([*map(str, BOUNDS), "+Inf"], accumulate(histogram.counts)))
            family.add_metric(list(labels.values()), buckets, histogram.total)
            yield family
