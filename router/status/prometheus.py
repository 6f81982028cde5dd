"""Renders `/metrics` from this router's metrics, every live worker's metrics, and the ledger (the database)."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric

from shardsched.conf.settings import Settings
from shardsched.db.inventory.loads import LoadCoverage
from shardsched.db.mirror.state import MirrorStatus
from shardsched.db.reporting.listings import ShardSummary
from shardsched.db.reporting.zones import ZoneSummary
from shardsched.db.services.worker_registrations import LiveWorker
from shardsched.model.reports.readiness import PLACEMENT
from shardsched.router.status import warnings
from shardsched.router.status.collector import StatusCollector
from shardsched.router.status.metrics import RouterMetrics
from shardsched.router.status.warnings import DeploymentStatus
from shardsched.rpc.protocol import MetricFamily

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# An inventory may have any number of custom resource classes, so the number of series needs a limit.
_MAX_CLASSES = 50
_MAX_WARNINGS_PER_KIND = 50
_MAX_MESSAGE_LENGTH = 400
# Warnings of these kinds get an empty `message` label. Their messages quote an age or a database error, so they would
# start a new series at every scrape.
_KINDS_WITH_CHANGING_MESSAGES = ("stale_mirror", "dead_cell")


class _FamilyCollector:
    """A Prometheus collector that yields metric families that are already built. A registry accepts only collectors."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterator[Metric]:
        for family in self._families:
            # The `_created` samples would double the number of series, and Prometheus's text format does not use them.
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            yield family


def render(collector: StatusCollector, router_metrics: RouterMetrics) -> bytes:
    health, settings, readiness = collector.health(), collector.settings(), collector.readiness()
    is_ready = not (health.errors or readiness.problems)
    families = [
        _gauge("database_up", "Whether this router can read the ledger.", [], [((), not health.database_error)]),
        _gauge("broker_up", "Whether this router can send to the broker.", [], [((), not health.broker_error)]),
        _gauge("ready", "Whether this router's /readyz succeeds.", [], [((), is_ready)]),
        _gauge("router_state", "Always 1. The label names this router's state.", ["state"], [([readiness.state], 1)]),
    ]
    if settings.nova:
        placement_up = [((), not readiness.has_problem(PLACEMENT))]
        families.append(_gauge("placement_up", "Whether this router can use Placement.", [], placement_up))
    if not health.database_error:
        families += _worker_metrics(collector.worker_metrics())
        if deployment := collector.deployment_status():
            families += _ledger_metrics(deployment, settings)
            families.append(_load_metric(collector.load_coverage() or {}))
    registry = CollectorRegistry()
    registry.register(_FamilyCollector([*router_metrics.collect(), *families]))
    return generate_latest(registry)


def _ledger_metrics(deployment: DeploymentStatus, settings: Settings) -> Iterator[Metric]:
    workers = (([each.shard], each.workers) for each in deployment.shards)
    yield _gauge("workers", "Live workers of the shard.", ["shard"], workers)
    yield from _usage_metrics("", "shard", {each.shard: each for each in deployment.shards})
    yield from _usage_metrics("zone_", "zone", {each.zone: each for each in deployment.zones})
    yield from _claim_and_quota_metrics(deployment)
    if deployment.mirror:
        yield from _mirror_metrics(deployment.mirror)
    queue = deployment.queue
    # A request is "gathering" while it waits for the other members of its gang to be submitted.
    states = ((["waiting"], queue.waiting), (["gathering"], queue.gathering))
    yield _gauge("queue_requests", "Submitted requests that are in the queue.", ["status"], states)
    for name, help_text, value in (
        ("queue_oldest_seconds", "How long the oldest request in the queue has waited.", queue.oldest_seconds),
        ("queue_holding", "Queued requests for which capacity is reserved.", queue.nominated),
        ("queue_unsent", "Transactions whose notifications are still to be sent.", queue.unsent_notifications),
        ("preemption_victims_leaving", "Victims that have not been released yet.", queue.leaving_victims),
    ):
        yield _gauge(name, help_text, [], [((), value)])
    running = Counter((process.role, process.version) for process in deployment.processes)
    yield _gauge("processes", "Routers and workers that are running.", ["role", "version"], running.items())
    yield _warnings_metric(warnings.find(deployment, settings))


def _warnings_metric(all_warnings: Sequence[warnings.DeploymentWarning]) -> Metric:
    counts: Counter[tuple[str, str, str]] = Counter()
    for kind in warnings.KINDS:
        of_kind = [each for each in all_warnings if each.kind == kind][:_MAX_WARNINGS_PER_KIND]
        length = 0 if kind in _KINDS_WITH_CHANGING_MESSAGES else _MAX_MESSAGE_LENGTH
        counts.update((kind, each.subject, each.message[:length]) for each in of_kind)
    labels = ["kind", "subject", "message"]
    return _gauge("sharding_mistakes", "Warnings that `shardsched status` lists.", labels, counts.items())


def _usage_metrics(prefix: str, label: str, summaries: Mapping[str, ShardSummary | ZoneSummary]) -> Iterator[Metric]:
    """Yield the hosts, capacity and usage of each shard or of each zone."""
    for name, help_text, field in (
        ("hosts", f"Hosts in the {label}.", "hosts"),
        ("hosts_disabled", f"Hosts in the {label} that are disabled or down.", "disabled"),
        ("instances", f"Instances on the {label}'s hosts.", "instances"),
    ):
        counts = (([key], getattr(summary, field)) for key, summary in summaries.items())
        yield _gauge(f"{prefix}{name}", help_text, [label], counts)
    for name, help_text in (
        ("capacity", f"The {label}'s capacity of a resource class, including overcommit and disabled hosts."),
        ("used", f"The {label}'s usage of a resource class."),
    ):
        amounts = (
            ([key, resource], getattr(summary, name).get(resource, 0))
            for key, summary in summaries.items()
            for resource in sorted(summary.capacity, key=lambda it: (it.startswith("CUSTOM_"), it))[:_MAX_CLASSES]
        )
        yield _gauge(f"{prefix}resource_{name}", help_text, [label, "resource"], amounts)


def _load_metric(coverage: Mapping[str, LoadCoverage]) -> Metric:
    counts = (([shard, state], count) for shard, each in coverage.items() for state, count in each._asdict().items())
    help_text = "Enabled hosts, by whether their load measurement is fresh, stale or missing."
    return _gauge("load_hosts", help_text, ["shard", "state"], counts)


def _mirror_metrics(mirror: MirrorStatus) -> Iterator[Metric]:
    """Yield the metrics of the mirror, which is the scheduler's copy of Nova's databases."""
    age = [((), math.inf if mirror.age is None else mirror.age)]
    yield _gauge("mirror_age_seconds", "The time since the mirror's last complete pass began.", [], age)
    cells = (([uuid, name], uuid not in mirror.dead_cells) for uuid, name in mirror.findings.cells.items())
    yield _gauge("cell_up", "Whether the sync can read a Nova cell's database.", ["cell", "name"], cells)


def _claim_and_quota_metrics(deployment: DeploymentStatus) -> Iterator[Metric]:
    unconfirmed = {each.shard: each for each in deployment.unconfirmed}
    for name, help_text, field in (
        ("leases", "Instances whose lease is not yet confirmed.", "leases"),
        ("moves", "Moves to the shard that are neither confirmed nor reverted.", "moves"),
        ("oldest_move_seconds", "The age of the oldest unconfirmed move to the shard.", "oldest_move_seconds"),
    ):
        values = (([each.shard], getattr(unconfirmed.get(each.shard), field, 0)) for each in deployment.shards)
        yield _gauge(name, help_text, ["shard"], values)
    labels, quotas = ["project", "resource"], deployment.quota_usage.rows()
    usage = (([project, resource], used) for project, resource, used, _ in quotas)
    yield _gauge("quota_used", "A project's usage of a resource class for which it has a quota.", labels, usage)
    limits = (([project, resource], limit) for project, resource, _, limit in quotas)
    yield _gauge("quota_limit", "A project's quota for a resource class.", labels, limits)


def _worker_metrics(answers: Mapping[LiveWorker, list[MetricFamily] | None]) -> Iterator[Metric]:
    is_up = (((worker.shard, worker.name), families is not None) for worker, families in answers.items())
    yield _gauge("worker_up", "Whether a registered worker answered this scrape.", ["shard", "worker"], is_up)
    merged: dict[str, Metric] = {}
    for worker, families in answers.items():
        worker_labels = {"shard": worker.shard, "worker": worker.name}
        for name, help_text, kind, samples in families or ():
            family = merged.setdefault(name, Metric(name, help_text, kind))
            for sample, labels, value in samples:
                family.add_sample(sample, worker_labels | labels, value)
    yield from merged.values()


def _gauge(name: str, help_text: str, labels: Sequence[str], values: Iterable[tuple[Sequence[str], float]]) -> Metric:
    """Build a gauge. `values` has a pair for each series: the values of its labels, and its number."""
    family = GaugeMetricFamily(f"shardsched_{name}", help_text, labels=labels)
    for label_values, value in values:
        family.add_metric(label_values, value)
    return family
