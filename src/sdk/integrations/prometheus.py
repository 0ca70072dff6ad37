"""The Prometheus collector reads the engine's counters when it is scraped, and costs nothing in between."""

import weakref
from collections.abc import Iterable, Iterator
from itertools import accumulate, count
from typing import ClassVar

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ...histogram import BOUNDS
from ..session import Session

_GAUGES = {
    "running": "Requests that hold KV cache and take part in steps",
    "waiting": "Requests in the queue",
    "swapped": "Requests whose KV cache is swapped out",
    "kv_tokens_total": "Tokens that the KV cache can hold",
    "kv_tokens_used": "KV cache tokens held by unfinished requests",
    "kv_bytes_held": "Bytes of memory that the KV cache holds",
}
_COUNTERS = {
    "preemptions": "Times that a request was preempted and gave up its KV cache",
    "swap_outs": "Preemptions that swapped the KV cache out",
    "prompt_tokens": "Prompt tokens received",
    "cached_tokens": "Prompt tokens that came from the prefix cache",
    "generated_tokens": "Tokens generated",
    "recomputed_tokens": "Tokens computed again after a preemption",
    "finished": "Requests that finished",
    "failed": "Requests that failed or timed out",
    "cancelled": "Requests that their caller cancelled or abandoned",
}


class EngineCollector(Collector):
    """Collectors may share a registry. If another engine has the same model, this one adds the label `engine`."""

    _owners: ClassVar["weakref.WeakValueDictionary[tuple[str, int], EngineCollector]"] = weakref.WeakValueDictionary()

    def __init__(self, session: Session, key: tuple[str, int]) -> None:
        self.session = session
        self._key = key

    @classmethod
    def of(cls, session: Session) -> "EngineCollector":
        """An engine has one collector. A new engine continues the time series of a closed one of the same model."""
        owners = dict(cls._owners.items())  # by its keys, a collection of garbage in between would raise
        if known := next((owner for owner in owners.values() if owner.session is session), None):
            return known
        keys = ((session.model, number) for number in count(1))
        key = next(key for key in keys if key not in owners or owners[key].session.finished)
        collector = cls._owners[key] = cls(session, key)
        return collector

    def describe(self) -> list[Metric]:
        return []  # otherwise a registry would refuse a second collector with the same metric names

    def collect(self) -> Iterator[Metric]:
        if self._owners.get(self._key, self) is not self:
            return
        stats, latencies = self.session.stats(), self.session.latencies
        model, number = self._key
        labels = {"model": model} if number == 1 else {"model": model, "engine": str(number)}
        for kind, descriptions in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, description in descriptions.items():
                # Prometheus reserves the suffix _total for counters.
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


class JoinedCollector(Collector):
    """Prometheus refuses a page that lists a metric twice, so this puts several engines' samples under one."""

    def __init__(self, sessions: Iterable[Session]) -> None:
        self._collectors = list(dict.fromkeys(map(EngineCollector.of, sessions)))

    def describe(self) -> list[Metric]:
        return []

    def collect(self) -> Iterable[Metric]:
        joined: dict[str, Metric] = {}
        for metric in (each for collector in self._collectors for each in collector.collect()):
            if joined.setdefault(metric.name, metric) is not metric:
                joined[metric.name].samples += metric.samples
        return joined.values()
