"""One worker's Prometheus metrics. A router fetches them at each scrape, and adds the labels `shard` and `worker`."""

import itertools
import logging
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from shardsched.engine.framework.profile import Framework, plugin_name
from shardsched.engine.plugins.base import Filter, Plugin
from shardsched.engine.plugins.stopwatch import Stopwatch
from shardsched.rpc.protocol import MetricFamily

LOG = logging.getLogger(__name__)

_OUR_PREFIX = "shardsched_"  # A plugin's metric may not use this prefix.
_OUR_LABELS = ("shard", "worker", "profile")  # A plugin's label with one of these names is renamed.
# The results of an attempt. "lost_race": another commit came first. "repeated": the request was answered before.
# "redone": another request's failure forced a new attempt. "deferred": the request waits for a plugin.
# "handed_back": the request returns to the router undecided.
_RESULTS = ("placed", "refused", "error", "lost_race", "repeated", "redone", "deferred", "handed_back")
_ATTEMPT_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_PLUGIN_BUCKETS = (0.00001, 0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.1, 1)
# Plugins are timed in one decision out of this many. The number is prime, so that a repeating pattern in the
# requests is unlikely to bias the sample.
_DECISIONS_PER_SAMPLE = 61


class WorkerMetrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        counter = partial(Counter, namespace="shardsched", registry=self._registry)
        gauge = partial(Gauge, namespace="shardsched", registry=self._registry)
        histogram = partial(Histogram, namespace="shardsched", registry=self._registry)
        self._attempts = counter("attempts", "Attempts by a worker to decide a request, by result.", ["result"])
        for result in _RESULTS:
            self._attempts.labels(result)
        self._lost_races = counter("lost_races", "Claims that were rejected because the ledger had changed meanwhile.")
        help_text = "Seconds from reading the ledger to the commit. Each request records its whole batch's time."
        self._attempt_seconds = histogram("attempt_duration_seconds", help_text, buckets=_ATTEMPT_BUCKETS)
        help_text = "Seconds for one run of a filter or weigher, in a sample of the decisions."
        self._plugin_time = histogram("plugin_duration_seconds", help_text, ["plugin", "kind"], buckets=_PLUGIN_BUCKETS)
        # "lapsed" means expired. The metric's name is public, so it cannot change.
        self.expired_claims = counter("lapsed", "Claims of leases and moves that expired before they were confirmed.")
        self.table_nodes = gauge("table_nodes", "Nodes in the worker's table.")
        self.table_age = gauge("table_age_seconds", "Time since the worker's table was last refreshed.")
        self.waiting_requests = gauge("requests_deferred", "Requests that wait for an advisor, a permit or a bind.")
        help_text = "Decisions that an observer failed on, or missed because it was too far behind."
        self._missed_observations = counter("observations_missed", help_text, ["plugin", "cause"])
        self.stopwatch = Stopwatch(time.perf_counter, self._record_plugin_time)
        self._decisions = itertools.count()

    def start_decision(self) -> None:
        self.stopwatch.start_decision(is_sampled=next(self._decisions) % _DECISIONS_PER_SAMPLE == 0)

    def record_attempts(self, results: Mapping[str, int], seconds: float) -> None:
        observe = self._attempt_seconds.observe
        for result, count in results.items():
            self._attempts.labels(result).inc(count)
            for _ in range(count):
                observe(seconds)
        self._lost_races.inc(results.get("lost_race", 0))

    def record_missed_observation(self, plugin: str, cause: str) -> None:
        self._missed_observations.labels(plugin, cause).inc()

    def families(self, frameworks: Mapping[str | None, Framework]) -> list[MetricFamily]:
        """Return all metrics, including those of the plugins. `frameworks` has each profile's plugins."""
        # The first three fields of a sample are its name, its labels and its value.
        return _gather_plugin_metrics(frameworks) + [
            MetricFamily(family.name, family.documentation, family.type, [sample[:3] for sample in family.samples])
            for family in self._registry.collect()
        ]

    def _record_plugin_time(self, plugin: Plugin, seconds: float) -> None:
        # Use the class name. Some filters take their `name` from the request, which would give the label `plugin` an
        # unlimited number of values.
        kind = "filter" if isinstance(plugin, Filter) else "weigher"
        self._plugin_time.labels(type(plugin).__name__, kind).observe(seconds)


def _gather_plugin_metrics(frameworks: Mapping[str | None, Framework]) -> list[MetricFamily]:
    """Read the collectors in each plugin's `metrics`. Skip a plugin whose metrics are invalid, so the scrape works."""
    families: dict[str, MetricFamily] = {}
    seen_classes: set[type] = set()
    for profile, framework in frameworks.items():
        for plugin in framework.all_plugins:
            # Each profile has its own plugin instance, but collectors on the class are shared by all of them.
            is_per_instance = "metrics" in getattr(plugin, "__dict__", ())
            if not is_per_instance and type(plugin) in seen_classes:
                continue
            seen_classes.add(type(plugin))
            try:
                extra_labels = {"profile": profile} if profile and is_per_instance else {}
                for family in list(_families_of(plugin, extra_labels)):
                    families.setdefault(family.name, family._replace(samples=[])).samples.extend(family.samples)
            except Exception as error:
                LOG.warning("The metrics of the plugin %s are left out: %s", plugin_name(plugin), error)
    return list(families.values())


def _families_of(plugin: Any, labels: dict[str, str]) -> Iterator[MetricFamily]:
    for collector in getattr(plugin, "metrics", ()):
        for family in collector.collect():
            if family.name.startswith(_OUR_PREFIX):
                raise ValueError(f"{family.name} must not begin with {_OUR_PREFIX}")
            samples = [(each.name, _rename_clashes(each.labels) | labels, float(each.value)) for each in family.samples]
            yield MetricFamily(family.name, str(family.documentation), family.type, samples)


def _rename_clashes(labels: Mapping[str, object]) -> dict[str, str]:
    """Rename a label that clashes with one of ours, as Prometheus would."""
    return {f"exported_{name}" if name in _OUR_LABELS else name: str(value) for name, value in labels.items()}
