"""One worker's Prometheus metrics. A router fetches them at each scrape, and adds the labels `shard` and `worker`."""

import itertools
import time
from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from shardsched.engine.framework.profile import Framework
from shardsched.engine.plugins.base import Filter, Plugin
from shardsched.engine.plugins.stopwatch import Stopwatch
from shardsched.rpc.protocol import MetricFamily
from shardsched.shards import plugin_metrics

_RESULTS = ("placed", "refused", "error", "lost_race", "repeated", "redone", "deferred", "handed_back")
_ATTEMPT_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_PLUGIN_BUCKETS = (0.00001, 0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.1, 1)
# This is a prime, so that the sample does not line up with a pattern in the requests.
_DECISIONS_PER_SAMPLE = 61


class WorkerMetrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._attempts = Counter(
            "shardsched_attempts", "Times that a worker decided a request, by result.", ["result"], registry=registry
        )
        for result in _RESULTS:
            self._attempts.labels(result)
        self._lost_races = Counter(
            "shardsched_lost_races",
            "Claims that were rejected because the ledger had changed meanwhile.",
            registry=registry,
        )
        self._attempt_seconds = Histogram(
            "shardsched_attempt_duration_seconds",
            "Seconds from reading the ledger to the commit. Each request of a batch counts the whole time.",
            buckets=_ATTEMPT_BUCKETS,
            registry=registry,
        )
        self._plugin_seconds = Histogram(
            "shardsched_plugin_duration_seconds",
            "Seconds for one run of a filter or weigher, in a sample of the decisions.",
            ["plugin", "kind"],
            buckets=_PLUGIN_BUCKETS,
            registry=registry,
        )
        self.expired = Counter("shardsched_lapsed", "Leases and moves that expired unconfirmed.", registry=registry)
        self.table_nodes = Gauge("shardsched_table_nodes", "Nodes in the worker's table.", registry=registry)
        self.table_age = Gauge(
            "shardsched_table_age_seconds", "Time since the worker's table was last refreshed.", registry=registry
        )
        self.deferred = Gauge(
            "shardsched_requests_deferred", "Requests that wait for an advisor, a permit or a bind.", registry=registry
        )
        self._unobserved = Counter(
            "shardsched_observations_missed",
            "Decisions that an observer failed on, or missed because it was too far behind.",
            ["plugin", "cause"],
            registry=registry,
        )
        self.stopwatch = Stopwatch(time.perf_counter, self._record_plugin_time)
        self._decisions = itertools.count()

    def start_decision(self) -> None:
        self.stopwatch.running = next(self._decisions) % _DECISIONS_PER_SAMPLE == 0

    def record_attempts(self, results: Mapping[str, int], seconds: float) -> None:
        observe = self._attempt_seconds.observe
        for result, count in results.items():
            self._attempts.labels(result).inc(count)
            for _ in range(count):
                observe(seconds)
        self._lost_races.inc(results.get("lost_race", 0))

    def record_missed_observation(self, plugin: str, cause: str) -> None:
        self._unobserved.labels(plugin, cause).inc()

    def families(self, frameworks: Mapping[str | None, Framework]) -> list[MetricFamily]:
        """Return the worker's metrics and those of each profile's plugins."""
        return plugin_metrics.gather(frameworks) + [
            MetricFamily(family.name, family.documentation, family.type, [sample[:3] for sample in family.samples])
            for family in self._registry.collect()
        ]

    def _record_plugin_time(self, plugin: Plugin, seconds: float) -> None:
        # The label is the class name, because some filters take their names from the request and so are unbounded.
        kind = "filter" if isinstance(plugin, Filter) else "weigher"
        self._plugin_seconds.labels(type(plugin).__name__, kind).observe(seconds)
