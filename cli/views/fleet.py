"""Prints tables of hosts, shards, routers, allocations and quotas."""

from collections.abc import Sequence

from shardsched.cli.views.output import RightAligned, Screen, Styled, TableCell, format_time
from shardsched.cli.views.resources import UsageColumns, format_resources
from shardsched.cli.views.server_names import ServerNames
from shardsched.conf.summaries import digest
from shardsched.db.reporting.listings import ShardSummary
from shardsched.db.services.processes import ProcessInfo
from shardsched.model.quotas import QuotaUsage
from shardsched.model.reports.call_results import Allocation, HostCpus, HostRow


def draw_hosts(screen: Screen, hosts: Sequence[HostRow]) -> None:
    usage = UsageColumns(host.capacity for host in hosts)
    taint_headings = ["TAINTS"] if any(host.taints or host.conditions for host in hosts) else []
    rows: list[list[TableCell]] = []
    for host in hosts:
        state = Styled(", ".join(host.states), "yellow") if host.states else "enabled"
        taints = [", ".join((*host.conditions, *host.taints)) or "-"] if taint_headings else []
        rows.append([host.name, host.shard, state, host.instances, *usage.cells(host.used, host.capacity), *taints])
    screen.table(["HOST", "SHARD", "STATE", RightAligned("INSTANCES"), *usage.headings, *taint_headings], rows)


def draw_cpusets(screen: Screen, cpusets: HostCpus) -> None:
    rows = [["-", name, getattr(cpusets, name) or "-"] for name in ("reserved", "shared", "exclusive")]
    rows += [[instance, *pool] for instance, pools in cpusets.instances.items() for pool in pools.items()]
    screen.table(["INSTANCE", "POOL", "CPUS"], rows)


def draw_shards(screen: Screen, shards: Sequence[ShardSummary], *, needs_workers: bool) -> None:
    usage = UsageColumns(shard.capacity for shard in shards)
    rows: list[list[TableCell]] = []
    for shard in shards:
        workers = Styled("0", "red") if needs_workers and shard.hosts and not shard.workers else shard.workers
        counts = shard.hosts, shard.disabled, workers, shard.instances
        rows.append([shard.shard, *counts, *usage.cells(shard.used, shard.capacity)])
    count_headings = (RightAligned(title) for title in ("HOSTS", "OUT OF SERVICE", "WORKERS", "INSTANCES"))
    screen.table(["SHARD", *count_headings, *usage.headings], rows)
    if any(shard.disabled for shard in shards):
        screen.line(Styled("To see why a host is out of service, run `shardsched host list`.", "dim"))


def draw_routers(screen: Screen, routers: Sequence[ProcessInfo]) -> None:
    rows = ([router.name, router.version, digest(router.settings), router.readiness.state] for router in routers)
    screen.table(["ROUTER", "VERSION", "SETTINGS", "STATE"], rows)


def draw_allocations(screen: Screen, allocations: Sequence[Allocation], names: ServerNames) -> None:
    has_states = any(allocation.state != "placed" for allocation in allocations)
    rows = []
    for allocation in allocations:
        row = [*names.table_cells(allocation.instance), allocation.host, allocation.shard]
        row += [allocation.project or "-", allocation.group or "-", format_resources(allocation.resources)]
        if has_states:
            expiry = "" if allocation.expires_at is None else f" until {format_time(allocation.expires_at)}"
            row.append(allocation.state + expiry)
        rows.append(row)
    headings = [*names.headings, "HOST", "SHARD", "PROJECT", "GROUP", "RESOURCES"]
    screen.table([*headings, "STATE"] if has_states else headings, rows)


def draw_quotas(screen: Screen, quota_usage: QuotaUsage) -> None:
    usage = UsageColumns(quota_usage.limits.values())
    rows = ([name, *usage.cells(quota_usage.used[name], limits)] for name, limits in sorted(quota_usage.limits.items()))
    screen.table(["QUOTA", *usage.headings], rows)
