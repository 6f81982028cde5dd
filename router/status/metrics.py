"""One router's Prometheus metrics.

The values of the `shard` label come from routes and hosts, so API clients cannot create an unbounded number of series.
"""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric

from shardsched.model.decision import Decision, Placed
from shardsched.model.errors import ErrorCode
from shardsched.model.requests.resize import OPERATIONS
from shardsched.router.dispatch.shard_queue import InProgressCounts
from shardsched.router.routing.routed_request import RoutedRequest

_DURATION_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_RESULTS = ("placed", *(code.value for code in ErrorCode))
# The metric's name and help text for each field of `InProgressCounts`.
_IN_PROGRESS_GAUGES = {
    "waiting": ("shardsched_requests_waiting", "Requests that wait in the router for a worker."),
    "in_flight": ("shardsched_requests_in_hand", "Requests that the router has sent to a worker."),
    "calls": ("shardsched_calls_in_hand", "Calls that count against max_calls_per_shard."),
}
_EVENTS = (
    *(f"request.{status}" for status in ("placed", "cancelled", "timed_out", "error")),
    *(f"preemption.{step}" for step in ("announced", "withdrawn", "expired")),
)
_WAIT_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 4 * 3600, 24 * 3600)


class RouterMetrics:
    def __init__(self, in_progress: Callable[[], Mapping[str, InProgressCounts]]) -> None:
        self._in_progress = in_progress
        self._known_shards: set[str] = set()
        self._registry = registry = CollectorRegistry()
        counter = partial(Counter, namespace="shardsched", registry=registry)
        self._requests = counter("requests", "Requests answered, by result.", ["shard", "result"])
        histogram = partial(Histogram, namespace="shardsched", registry=registry)
        help_text = "Seconds from a request's arrival at the router to its reply."
        self._seconds = histogram("request_duration_seconds", help_text, ["shard"], buckets=_DURATION_BUCKETS)
        self._fallbacks = counter("fallbacks", "Requests that fell back from a shard to another.", ["shard"])
        self._resends = counter("resends", "Requests sent again because a worker gave no decision.", ["shard"])
        help_text = "Resizes, moves, reschedules, confirmations and reverts, by result."
        self._changes = counter("changes", help_text, ["operation", "result"])
        for operation in OPERATIONS:
            for result in _RESULTS:
                self._changes.labels(operation, result)
        self.queue = QueueMetrics(registry)
        self.history_dropped = counter("history_dropped", "Requests that could not be written to the history.")

    def add_shard(self, shard: str) -> None:
        """Start a shard's counters at zero, because Prometheus does not count a series' first value as an increase."""
        if shard not in self._known_shards:
            self._known_shards.add(shard)
            for result in _RESULTS:
                self._requests.labels(shard, result)
            for metric in (self._seconds, self._fallbacks, self._resends):
                metric.labels(shard)

    def record_decisions(self, results: Sequence[RoutedRequest], seconds: float) -> None:
        counts = collections.Counter(
            (routed.decision.shard or "", _result_label(routed.decision)) for routed in results if routed.decision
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
            self._changes.labels(operation, _result_label(decision)).inc()

    def record_invalid_request(self) -> None:
        self._requests.labels("", ErrorCode.INVALID_REQUEST.value).inc()

    def collect(self) -> Iterator[Metric]:
        yield from self._registry.collect()
        in_progress = dict.fromkeys(list(self._known_shards), InProgressCounts(0, 0, 0)) | dict(self._in_progress())
        for field, (name, help_text) in _IN_PROGRESS_GAUGES.items():
            family = GaugeMetricFamily(name, help_text, labels=["shard"])
            for shard, counts in sorted(in_progress.items()):
                family.add_metric([shard], getattr(counts, field))
            yield family


class QueueMetrics:
    """The metrics of the request queue. Only the router that runs the queue (the leader) counts anything here."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.is_leader = Gauge("shardsched_queue_runner", "Whether this router runs the queue.", registry=registry)
        counter = partial(Counter, namespace="shardsched", registry=registry)
        self._attempts = counter("queue_attempts", "Attempts to place a queued request or gang, by result.", ["result"])
        self._events = counter("queue_events", "Notifications of request outcomes and preemptions.", ["event"])
        histogram = partial(Histogram, namespace="shardsched", registry=registry)
        self._wait = histogram("queue_wait_seconds", "Seconds from submission to placement.", buckets=_WAIT_BUCKETS)
        self._victims = counter("preemption_victims", "Instances announced for preemption.")
        # Start every series at zero, for the reason that `RouterMetrics.add_shard` gives.
        self.record_attempts(placed=0, refused=0)
        for event in _EVENTS:
            self._events.labels(event)

    def record_attempts(self, placed: int, refused: int) -> None:
        self._attempts.labels("placed").inc(placed)
        self._attempts.labels("refused").inc(refused)

    def record_notification(self, event: str, ticket: Mapping[str, Any]) -> None:
        self._events.labels(event).inc()
        if event == "request.placed":
            self._wait.observe(ticket["wait_seconds"])
        elif event == "preemption.announced":
            self._victims.inc(len(ticket["victims"]))


def _result_label(decision: Decision) -> str:
    return "placed" if isinstance(decision, Placed) else decision.error.value
