"""Tables of hosts, shards and allocations."""

from collections.abc import Sequence
from datetime import UTC, datetime

from shardsched.cli.views.output import Cell, Heading, Screen, Styled
from shardsched.cli.views.resources import UsageColumns, format_resources
from shardsched.conf.summaries import digest
from shardsched.db.reporting.listings import ShardSummary
from shardsched.db.services.processes import ProcessInfo
from shardsched.model.listings import Allocation, HostCpus, HostRow
from shardsched.model.quotas import QuotaUsage

_DISABLED = Styled("disabled", "yellow")


def draw_hosts(screen: Screen, hosts: Sequence[HostRow]) -> None:
    usage = UsageColumns(host.capacity for host in hosts)
    tainted = ["TAINTS"] if any(host.taints or host.conditions for host in hosts) else []
    rows = (
        [
            host.name,
            host.shard,
            "enabled" if host.enabled else _DISABLED,
            host.instances,
            *usage.cells(host.used, host.capacity),
            *([", ".join((*host.conditions, *host.taints)) or "-"] if tainted else []),
        ]
        for host in hosts
    )
    screen.table(["HOST", "SHARD", "STATE", Heading("INSTANCES", "right"), *usage.headings, *tainted], rows)


def draw_cpusets(screen: Screen, sets: HostCpus) -> None:
    rows = [["-", name, getattr(sets, name) or "-"] for name in ("reserved", "shared", "exclusive")]
    rows += [[instance, *pool] for instance, pools in sets.instances.items() for pool in pools.items()]
    screen.table(["INSTANCE", "POOL", "CPUS"], rows)


def draw_shards(screen: Screen, shards: Sequence[ShardSummary], *, needs_workers: bool) -> None:
    usage = UsageColumns(shard.capacity for shard in shards)
    rows: list[list[Cell]] = []
    for shard in shards:
        workers = Styled("0", "red") if needs_workers and shard.hosts and not shard.workers else shard.workers
        counts = shard.hosts, shard.disabled, workers, shard.instances
        rows.append([shard.shard, *counts, *usage.cells(shard.used, shard.capacity)])
    counted = (Heading(title, "right") for title in ("HOSTS", "DISABLED", "WORKERS", "INSTANCES"))
    screen.table(["SHARD", *counted, *usage.headings], rows)


def draw_routers(screen: Screen, routers: Sequence[ProcessInfo]) -> None:
    screen.table(
        ["ROUTER", "VERSION", "SETTINGS"], ([each.name, each.version, digest(each.settings)] for each in routers)
    )


def draw_allocations(screen: Screen, allocations: Sequence[Allocation]) -> None:
    has_states = any(each.state != "placed" for each in allocations)
    rows = (
        [each.instance, each.host, each.shard, each.project or "-", each.group or "-", format_resources(each.resources)]
        + ([_state(each)] if has_states else [])
        for each in allocations
    )
    screen.table(["INSTANCE", "HOST", "SHARD", "PROJECT", "GROUP", "RESOURCES"] + ["STATE"] * has_states, rows)


def draw_quotas(screen: Screen, budget: QuotaUsage) -> None:
    usage = UsageColumns(budget.limits.values())
    rows = ([name, *usage.cells(budget.used[name], limits)] for name, limits in sorted(budget.limits.items()))
    screen.table(["QUOTA", *usage.headings], rows)


def _state(allocation: Allocation) -> str:
    if allocation.expires_at is None:
        return allocation.state
    return f"{allocation.state} until {datetime.fromtimestamp(allocation.expires_at, UTC):%Y-%m-%d %H:%M:%S} UTC"
