"""The queue's Prometheus metrics, which the leading router counts."""

from collections.abc import Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_EVENTS = (
    *(f"request.{status}" for status in ("placed", "cancelled", "timed_out", "error")),
    *(f"preemption.{step}" for step in ("announced", "withdrawn", "expired")),
)
_WAIT_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 4 * 3600, 24 * 3600)


class QueueMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.leading = Gauge("shardsched_queue_runner", "Whether this router runs the queue.", registry=registry)
        self._attempts = Counter(
            "shardsched_queue_attempts",
            "Attempts to place a queued request or gang, by result.",
            ["result"],
            registry=registry,
        )
        self._events = Counter(
            "shardsched_queue_events", "Outcomes and preemptions that were announced.", ["event"], registry=registry
        )
        self._wait = Histogram(
            "shardsched_queue_wait_seconds",
            "Seconds from submission to placement.",
            buckets=_WAIT_BUCKETS,
            registry=registry,
        )
        self._victims = Counter(
            "shardsched_preemption_victims", "Instances announced for preemption.", registry=registry
        )
        self.record_attempts(0, 0)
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
