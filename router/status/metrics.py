"""One router's Prometheus metrics. Shard labels come from routes and hosts, so callers cannot add label values."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from shardsched.model.decision import Decision, Placed
from shardsched.model.errors import ErrorCode
from shardsched.model.resize import OPERATIONS
from shardsched.router.dispatch.shard_queue import Load
from shardsched.router.routing.routed_request import RoutedRequest
from shardsched.router.status.queue_metrics import QueueMetrics

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_RESULTS = ("placed", *(code.value for code in ErrorCode))
_LOAD = {
    "waiting": ("shardsched_requests_waiting", "Requests that wait in the router for a worker."),
    "in_flight": ("shardsched_requests_in_hand", "Requests that the router has sent to a worker."),
    "calls": ("shardsched_calls_in_hand", "Calls that count against max_calls_per_shard."),
}


class RouterMetrics:
    def __init__(self, loads: Callable[[], Mapping[str, Load]]) -> None:
        self._loads = loads
        self._known: set[str] = set()
        self._registry = registry = CollectorRegistry()
        self._requests = Counter(
            "shardsched_requests", "Requests answered, by result.", ["shard", "result"], registry=registry
        )
        self._seconds = Histogram(
            "shardsched_request_duration_seconds",
            "Seconds from a request's arrival at the router to its reply.",
            ["shard"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self._fallbacks = Counter(
            "shardsched_fallbacks", "Requests that fell back from a shard to another.", ["shard"], registry=registry
        )
        self._resends = Counter(
            "shardsched_resends", "Requests taken back from a worker undecided.", ["shard"], registry=registry
        )
        self._changes = Counter(
            "shardsched_changes",
            "Resizes, moves, reschedules, confirmations and reverts, by result.",
            ["operation", "result"],
            registry=registry,
        )
        for operation in OPERATIONS:
            for result in _RESULTS:
                self._changes.labels(operation, result)
        self.queue = QueueMetrics(registry)
        self.history_dropped = Counter(
            "shardsched_history_dropped", "Requests that could not be written to the history.", registry=registry
        )

    def add_shard(self, shard: str) -> None:
        """Start a shard's counters at zero, because Prometheus does not count a series' first value as an increase."""
        if shard not in self._known:
            self._known.add(shard)
            for result in _RESULTS:
                self._requests.labels(shard, result)
            for metric in (self._seconds, self._fallbacks, self._resends):
                metric.labels(shard)

    def record_decisions(self, results: Sequence[RoutedRequest], seconds: float) -> None:
        counts = Tally(
            (decision.shard or "", "placed" if isinstance(decision, Placed) else decision.error.value)
            for routed in results
            if (decision := routed.decision)
        )
        for (shard, result), count in counts.items():
            self._requests.labels(shard, result).inc(count)
            observe = self._seconds.labels(shard).observe
            for _ in range(count):
                observe(seconds)
        for routed in results:
            for visit in routed.visits:
                if visit.resends:
                    self._resends.labels(visit.shard).inc(visit.resends)
                if visit is not routed.visits[-1]:
                    self._fallbacks.labels(visit.shard).inc()

    def record_changes(self, operation: str, decisions: Sequence[Decision]) -> None:
        for decision in decisions:
            self._changes.labels(operation, "placed" if isinstance(decision, Placed) else decision.error.value).inc()

    def record_invalid_request(self) -> None:
        self._requests.labels("", ErrorCode.INVALID_REQUEST.value).inc()

    def collect(self) -> Iterator[Metric]:
        yield from self._registry.collect()
        loads = dict.fromkeys(list(self._known), Load(0, 0, 0)) | dict(self._loads())
        for field, (name, help_text) in _LOAD.items():
            family = GaugeMetricFamily(name, help_text, labels=["shard"])
            for shard, load in sorted(loads.items()):
                family.add_metric([shard], getattr(load, field))
            yield family
