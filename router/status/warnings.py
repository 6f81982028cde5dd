"""Reads a deployment's status, and finds mistakes in it that cause no error, such as a shard that no route reaches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

import msgspec

from shardsched.api.validation.inventory import check_shard_name
from shardsched.conf.rules import resolve
from shardsched.conf.settings import Route, Settings
from shardsched.db.claims.confirm import UnconfirmedCounts
from shardsched.db.ledger import Ledger
from shardsched.db.mirror.state import MirrorStatus
from shardsched.db.queue.reporting import QueueSummary
from shardsched.db.reporting.buffer_pool import BufferPool
from shardsched.db.reporting.listings import ShardSummary
from shardsched.db.reporting.zones import ZoneSummary
from shardsched.db.services.processes import ProcessInfo
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.hosts.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate
from shardsched.model.quotas import QuotaUsage

KINDS: Final = (
    "unreached_shard",
    "empty_shard",
    "bad_shard_name",
    "host_in_several_shards",
    "bad_conf_metadata",
    "bad_in_nova",
    "stale_mirror",
    "dead_cell",
    "versions_differ",
    "settings_differ",
    "small_buffer_pool",
)
_MAX_HOSTS_NAMED: Final = 10
_ShardsByRoute = Mapping[str, Sequence[str]]


class DeploymentWarning(msgspec.Struct, frozen=True):
    kind: str  # One of KINDS.
    subject: str  # The name of a shard, host or aggregate, or else `routers`, `processes`, `nova`, `database` or empty.
    message: str


class DeploymentStatus(NamedTuple):
    """Everything that `shardsched status`, the status page and `/metrics` show about the deployment as a whole."""

    shards: list[ShardSummary]
    aggregates: tuple[Aggregate, ...]  # Only the aggregates that name a shard.
    multi_shard_hosts: Mapping[str, str]  # A warning for each host that is in several shards.
    processes: list[ProcessInfo]
    mirror: MirrorStatus | None  # The state of the scheduler's copy of Nova's databases, or None outside Nova mode.
    quota_usage: QuotaUsage
    unconfirmed: Sequence[UnconfirmedCounts]  # The leases and moves that wait for confirmation, by shard.
    queue: QueueSummary
    zones: list[ZoneSummary]  # Outside Nova mode, the hosts that are in no zone are under the name ''.
    buffer_pool: BufferPool | None

    @classmethod
    def of(cls, ledger: Ledger, settings: Settings) -> "DeploymentStatus":
        processes = ledger.processes.running()
        route_tables = [route_shards(settings.router.routes), *(process.routes for process in processes)]
        routed_shards = {shard for table in route_tables for shards in table.values() for shard in shards}
        mirror = ledger.mirror.status()
        return cls(
            ledger.shard_summaries(sorted({*settings.rules.shards, *routed_shards})),
            ledger.shard_aggregates(),
            ledger.multi_shard_warnings(),
            processes,
            mirror if ledger.nova_mode or mirror.last_started_pass else None,
            ledger.quota_usage(settings.router.quotas),
            ledger.count_unconfirmed(),
            ledger.queue.summary(),
            ledger.zone_summaries(settings.nova.requests.default_availability_zone if settings.nova else ""),
            ledger.buffer_pool(),
        )

    @property
    def routers(self) -> list[ProcessInfo]:
        return [process for process in self.processes if process.role == "router"]

    def workers(self, shard: str) -> list[ProcessInfo]:
        return [process for process in self.processes if process.shard == shard]


def route_shards(routes: Iterable[Route]) -> dict[str, tuple[str, ...]]:
    """Return the shards of each reachable route, by its name. The key '' is for the requests that match no route."""
    shards_by_route = {}
    for route in routes:
        shards_by_route[route.name] = (*route.shards, *route.fallback)
        if not route.match:  # This route matches every request, so no later route is reachable.
            return shards_by_route
    return shards_by_route | {"": (DEFAULT_SHARD,)}


def find(
    deployment: DeploymentStatus, settings: Settings, *, use_running_routes: bool = False
) -> list[DeploymentWarning]:
    """Return the warnings, in the order of KINDS.

    With `use_running_routes`, the routes of any running routers are checked in place of those in `settings`.
    `shardsched status` needs this, because the config files on the machine where it runs may have no routes.
    """
    running_tables = [router.routes for router in deployment.routers] if use_running_routes else []
    all_warnings = [
        *_route_warnings(deployment, running_tables or [route_shards(settings.router.routes)]),
        *_aggregate_warnings(deployment, settings),
        *(
            DeploymentWarning("host_in_several_shards", host, text)
            for host, text in deployment.multi_shard_hosts.items()
        ),
        *(_mirror_warnings(deployment, deployment.mirror) if deployment.mirror else ()),
        *_process_warnings(deployment),
        *_buffer_pool_warnings(deployment.buffer_pool),
    ]
    listed = []
    for kind in KINDS:
        same_kind = [warning for warning in all_warnings if warning.kind == kind]
        # One wrong aggregate can put thousands of hosts in two shards.
        limit = _MAX_HOSTS_NAMED if kind == "host_in_several_shards" else len(same_kind)
        listed += same_kind[:limit]
        if same_kind[limit:]:
            listed.append(DeploymentWarning(kind, "", f"{len(same_kind) - limit:,} more hosts are in several shards"))
    return listed


def _route_warnings(deployment: DeploymentStatus, tables: Sequence[_ShardsByRoute]) -> Iterator[DeploymentWarning]:
    shards_with_hosts = [summary.shard for summary in deployment.shards if summary.hosts]
    for summary in deployment.shards:
        shard = summary.shard
        routes = sorted({name for table in tables for name, shards in table.items() if shard in shards})
        if summary.hosts and not routes and not _shard_name_error(shard):
            message = f"no route reaches the shard {shard}, so its hosts take only requests that name them"
            yield DeploymentWarning("unreached_shard", shard, f"{message}; add a route with `shard = {shard}`")
        elif not summary.hosts and (names := [name for name in routes if name]):
            opening = f"the route {names[0]} leads" if len(names) == 1 else f"the routes {', '.join(names)} lead"
            advice = suggestion(shard, shards_with_hosts) or f"; put some in an aggregate with `{SHARD_KEY}: {shard}`"
            yield DeploymentWarning("empty_shard", shard, f"{opening} to the shard {shard}, which has no hosts{advice}")


def _aggregate_warnings(deployment: DeploymentStatus, settings: Settings) -> Iterator[DeploymentWarning]:
    for aggregate in deployment.aggregates:
        if error := _shard_name_error(aggregate.metadata[SHARD_KEY]):
            message = f"on the aggregate {quoted(aggregate.name)}, {error}"
            yield DeploymentWarning("bad_shard_name", aggregate.name, message)
    for shard in sorted({aggregate.metadata[SHARD_KEY] for aggregate in deployment.aggregates}):
        for warning in resolve(settings.rules, shard, deployment.aggregates).warnings:
            yield DeploymentWarning("bad_conf_metadata", shard, f"in the shard {shard}, {warning}")


def _mirror_warnings(deployment: DeploymentStatus, mirror: MirrorStatus) -> Iterator[DeploymentWarning]:
    duplicates = set(deployment.multi_shard_hosts.values())  # These are already listed as `host_in_several_shards`.
    yield from (DeploymentWarning("bad_in_nova", "nova", text) for text in mirror.warnings if text not in duplicates)
    for cell, cell_and_cause in mirror.dead_cells.items():
        yield DeploymentWarning("dead_cell", cell, f"ignoring the hosts of {cell_and_cause}")
    # A stale mirror matters only while routers or workers are running. Otherwise nothing refreshes it or uses it.
    if deployment.processes and mirror.is_stale:
        yield DeploymentWarning("stale_mirror", "nova", mirror.stale_message)


def _buffer_pool_warnings(pool: BufferPool | None) -> Iterator[DeploymentWarning]:
    if pool and pool.size_bytes < pool.needed_bytes:
        # The advised size is a power of two, so that the message, which is also a metric's label, seldom changes.
        advised_megabytes = 1 << (2 * pool.needed_bytes >> 20).bit_length()
        message = (
            f"the database's buffer pool of {pool.size_bytes >> 20:,} MB cannot hold the hosts and claims, which slows "
            f"placements; set `innodb_buffer_pool_size = {advised_megabytes}M` or more"
        )
        yield DeploymentWarning("small_buffer_pool", "database", message)


def _shard_name_error(shard: str) -> str | None:
    try:
        check_shard_name(shard)
    except InvalidInput as error:
        return error.cause
    return None


def _process_warnings(deployment: DeploymentStatus) -> Iterator[DeploymentWarning]:
    if differing := _describe_differences(deployment.processes, [process.version for process in deployment.processes]):
        yield DeploymentWarning("versions_differ", "processes", f"processes run different versions: {differing}")
    # Workers of different shards are not compared, because each shard may have its own config file.
    peers = [("routers", "the routers", deployment.routers)]
    shards = [summary.shard for summary in deployment.shards]
    peers += [(shard, f"the workers of {shard}", deployment.workers(shard)) for shard in shards]
    for subject, description, processes in peers:
        # Compare only the options that all processes have. The rest come from a differing version or set of plugins.
        options = sorted(set.intersection(*(set(process.settings) for process in processes))) if processes else []
        by_option = {
            name: _describe_differences(processes, [each.settings[name] for each in processes]) for name in options
        }
        if differences := [f"{name} is {differing}" for name, differing in by_option.items() if differing]:
            message = f"{description} have different settings: {'; '.join(differences)}. Fix the files, and send SIGHUP"
            yield DeploymentWarning("settings_differ", subject, message)
    topics = [process.settings.get("topic", "") for process in deployment.processes]
    # If the routers disagree with one another on the topic, the loop above has already reported it.
    routers_agree = len({router.settings.get("topic") for router in deployment.routers}) == 1
    if routers_agree and (differing := _describe_differences(deployment.processes, topics)):
        yield DeploymentWarning(
            "settings_differ", "processes", f"routers and workers use different topics: {differing}"
        )


def _describe_differences(processes: Sequence[ProcessInfo], values: Sequence[str]) -> str:
    """Describe which processes have which value, or return an empty string if they all agree."""
    names_by_value: dict[str, list[str]] = {}
    for process, value in zip(processes, values, strict=True):
        names_by_value.setdefault(value, []).append(process.name)
    parts = [
        f"{value or 'empty'} on {names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}"
        for value, names in sorted(names_by_value.items())
    ]
    return ", but ".join(parts) if len(parts) > 1 else ""
