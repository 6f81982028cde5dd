"""Mistakes in sharding that stop nothing, and so would go unseen."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

import msgspec

from shardsched.api.validation.requests import check_shard_name
from shardsched.conf.rules import resolve
from shardsched.conf.settings import Route, Settings
from shardsched.db.claims.confirm import Unconfirmed
from shardsched.db.ledger import Ledger
from shardsched.db.mirror.state import MirrorStatus
from shardsched.db.queue.reporting import QueueSummary
from shardsched.db.reporting.listings import ShardSummary
from shardsched.db.services.processes import ProcessInfo
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate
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
)
_NAMED_AT_MOST: Final = 10
_STALE_SECONDS: Final = 60


class ShardingWarning(msgspec.Struct, frozen=True):
    """`subject` is the shard, host or aggregate at fault, or else `routers`, `processes`, `nova` or empty."""

    kind: str
    subject: str
    message: str


class Survey(NamedTuple):
    """The deployment as its ledger shows it. `doubled` has a warning for each host that is in several shards.

    `mirror` is None outside Nova mode.
    """

    shards: list[ShardSummary]
    aggregates: tuple[Aggregate, ...]
    doubled: Mapping[str, str]
    processes: list[ProcessInfo]
    mirror: MirrorStatus | None
    budget: QuotaUsage
    unconfirmed: Sequence[Unconfirmed]
    queue: QueueSummary

    @classmethod
    def of(cls, ledger: Ledger, settings: Settings) -> "Survey":
        processes = ledger.processes.running()
        routed = (
            *destinations(settings.router.routes).values(),
            *(each for p in processes for each in p.routes.values()),
        )
        named = {*settings.rules.shards, *(shard for shards in routed for shard in shards)}
        shards, aggregates = ledger.summaries(sorted(named)), ledger.shard_aggregates()
        doubled = ledger.hosts_in_several_shards()
        status = ledger.mirror.status()
        mirror = status if ledger.mirrored or status.last_started else None
        budget = ledger.budget(settings.router.quotas)
        return cls(shards, aggregates, doubled, processes, mirror, budget, ledger.unconfirmed(), ledger.queue.summary())

    @property
    def routers(self) -> list[ProcessInfo]:
        return [process for process in self.processes if process.role == "router"]

    def workers(self, shard: str) -> list[ProcessInfo]:
        return [process for process in self.processes if process.shard == shard]


def destinations(routes: Iterable[Route]) -> dict[str, tuple[str, ...]]:
    """The shards of each route that a request can come to. The name '' is for requests that match none."""
    found = {}
    for route in routes:
        found[route.name] = (*route.shards, *route.fallback)
        if not route.match:
            return found
    return found | {"": (DEFAULT_SHARD,)}


def find(survey: Survey, settings: Settings, *, as_running: bool = False) -> list[ShardingWarning]:
    """`as_running` takes the routes of the routers that run, if any do, since this machine's files may have none."""
    tables = [router.routes for router in survey.routers if as_running] or [destinations(settings.router.routes)]
    found = [
        *_in_routes(survey, tables),
        *_in_aggregates(survey, settings),
        *(ShardingWarning("host_in_several_shards", host, warning) for host, warning in survey.doubled.items()),
        *(_in_mirror(survey, survey.mirror) if survey.mirror else ()),
        *_among_processes(survey),
    ]
    listed = []
    for kind in KINDS:
        alike = [mistake for mistake in found if mistake.kind == kind]
        # One wrong aggregate can put thousands of hosts in two shards.
        most = _NAMED_AT_MOST if kind == "host_in_several_shards" else len(alike)
        listed += alike[:most]
        if alike[most:]:
            listed.append(ShardingWarning(kind, "", f"{len(alike) - most:,} more hosts are in several shards"))
    return listed


def _in_routes(survey: Survey, tables: Sequence[Mapping[str, Sequence[str]]]) -> Iterator[ShardingWarning]:
    stocked = [summary.shard for summary in survey.shards if summary.hosts]
    for summary in survey.shards:
        shard = summary.shard
        routes = sorted({name for table in tables for name, shards in table.items() if shard in shards})
        if summary.hosts and not routes and not _fault_in(shard):
            message = f"no route reaches the shard {shard}, so its hosts take only requests that name them"
            yield ShardingWarning("unreached_shard", shard, f"{message}; add a route with `shard = {shard}`")
        elif not summary.hosts and (named := [name for name in routes if name]):
            lead = f"the route {named[0]} leads" if len(named) == 1 else f"the routes {', '.join(named)} lead"
            mend = suggestion(shard, stocked) or f"; put some in an aggregate with `{SHARD_KEY}: {shard}`"
            yield ShardingWarning("empty_shard", shard, f"{lead} to the shard {shard}, which has no hosts{mend}")


def _in_aggregates(survey: Survey, settings: Settings) -> Iterator[ShardingWarning]:
    for aggregate in survey.aggregates:
        if fault := _fault_in(aggregate.metadata[SHARD_KEY]):
            yield ShardingWarning(
                "bad_shard_name", aggregate.name, f"on the aggregate {quoted(aggregate.name)}, {fault}"
            )
    for shard in sorted({aggregate.metadata[SHARD_KEY] for aggregate in survey.aggregates}):
        for warning in resolve(settings.rules, shard, survey.aggregates).warnings:
            yield ShardingWarning("bad_conf_metadata", shard, f"in the shard {shard}, {warning}")


def _in_mirror(survey: Survey, mirror: MirrorStatus) -> Iterator[ShardingWarning]:
    told = set(survey.doubled.values())
    yield from (ShardingWarning("bad_in_nova", "nova", warning) for warning in mirror.warnings if warning not in told)
    yield from (
        ShardingWarning("dead_cell", cell, f"leaving out the hosts of {why}") for cell, why in mirror.dead_cells.items()
    )
    # Before the switch nothing keeps it fresh, and nothing depends on it.
    if survey.processes and (mirror.error or not mirror.active or (mirror.age or 0) > _STALE_SECONDS):
        yield ShardingWarning("stale_mirror", "nova", mirror.stale_message)


def _fault_in(shard: str) -> str | None:
    try:
        check_shard_name(shard)
    except InvalidInput as fault:
        return fault.cause
    return None


def _among_processes(survey: Survey) -> Iterator[ShardingWarning]:
    if split := _split(survey.processes, [process.version for process in survey.processes]):
        yield ShardingWarning("versions_differ", "processes", f"processes run different versions: {split}")
    # Workers of different shards are not peers: each shard may have a file of its own.
    peers = [("routers", "the routers", survey.routers)]
    peers += [(each.shard, f"the workers of {each.shard}", survey.workers(each.shard)) for each in survey.shards]
    for subject, who, group in peers:
        # An option that only some have is a matter of version or plugins, and shows in a list that they all have.
        shared = sorted(set.intersection(*(set(process.settings) for process in group))) if group else []
        splits = {name: _split(group, [process.settings[name] for process in group]) for name in shared}
        if differences := [f"{name} is {split}" for name, split in splits.items() if split]:
            message = f"{who} have different settings: {'; '.join(differences)}. Mend the files, and send SIGHUP"
            yield ShardingWarning("settings_differ", subject, message)
    topics = [process.settings.get("topic", "") for process in survey.processes]
    if len({router.settings.get("topic") for router in survey.routers}) == 1 and (
        split := _split(survey.processes, topics)
    ):
        yield ShardingWarning("settings_differ", "processes", f"routers and workers use different topics: {split}")


def _split(processes: Sequence[ProcessInfo], values: Sequence[str]) -> str:
    """Who has which value, or nothing if all agree."""
    holders: dict[str, list[str]] = {}
    for process, value in zip(processes, values, strict=True):
        holders.setdefault(value, []).append(process.name)
    parts = [
        f"{value or 'empty'} on {names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}"
        for value, names in sorted(holders.items())
    ]
    return ", but ".join(parts) if len(parts) > 1 else ""
