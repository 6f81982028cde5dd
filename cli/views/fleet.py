"""Tables of hosts, shards and allocations."""

from collections.abc import Sequence

from shardsched.api.listings import Allocation, HostRow
from shardsched.cli.output import Cell, Heading, Screen, Styled
from shardsched.cli.views.amounts import UsageColumns, amounts
from shardsched.conf.summaries import digest
from shardsched.db.listings import ShardSummary
from shardsched.db.processes import Profile

_DISABLED = Styled("disabled", "yellow")


def draw_hosts(screen: Screen, hosts: Sequence[HostRow]) -> None:
    usage = UsageColumns(host.capacity for host in hosts)
    rows = (
        [
            host.name,
            host.shard,
            "enabled" if host.enabled else _DISABLED,
            host.instances,
            *usage.cells(host.used, host.capacity),
        ]
        for host in hosts
    )
    screen.table(["HOST", "SHARD", "STATE", Heading("INSTANCES", "right"), *usage.headings], rows)


def draw_shards(screen: Screen, shards: Sequence[ShardSummary], *, needs_workers: bool) -> None:
    usage = UsageColumns(shard.capacity for shard in shards)
    rows: list[list[Cell]] = []
    for shard in shards:
        workers = Styled("0", "red") if needs_workers and shard.hosts and not shard.workers else shard.workers
        counts = shard.hosts, shard.disabled, workers, shard.instances
        rows.append([shard.shard, *counts, *usage.cells(shard.used, shard.capacity)])
    counted = (Heading(title, "right") for title in ("HOSTS", "DISABLED", "WORKERS", "INSTANCES"))
    screen.table(["SHARD", *counted, *usage.headings], rows)


def draw_routers(screen: Screen, routers: Sequence[Profile]) -> None:
    screen.table(
        ["ROUTER", "VERSION", "SETTINGS"], ([each.name, each.version, digest(each.settings)] for each in routers)
    )


def draw_allocations(screen: Screen, allocations: Sequence[Allocation]) -> None:
    rows = (
        [each.instance, each.host, each.shard, each.project or "-", each.group or "-", amounts(each.resources)]
        for each in allocations
    )
    screen.table(["INSTANCE", "HOST", "SHARD", "PROJECT", "GROUP", "RESOURCES"], rows)
