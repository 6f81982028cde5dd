"""The `host load` command, which lists the measured CPU and memory use of hosts."""

from argparse import Namespace

import msgspec

from shardsched.cli.configuration import load_configuration
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import RightAligned, Screen, Styled, TableCell, format_time, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_ledger
from shardsched.db.inventory.loads import MeasuredHost
from shardsched.engine.table.expected_load import fractions, usual_peak_cpus
from shardsched.model.hosts.load import Load


class _Row(msgspec.Struct, frozen=True):
    """One host's row of the output. The figures are fractions of the host's CPUs and memory."""

    name: str
    shard: str
    state: str  # Whether the host's measurement is `fresh`, `stale` or `missing`.
    cpu: float | None = None
    peak_cpu: float | None = None  # The usual peak, estimated from the mean and the variance of the host's CPU use.
    memory: float | None = None
    measured_at: float | None = None


def list_load(args: Namespace) -> int:
    with Progress("Reading hosts"), open_ledger(load_configuration(args).settings) as ledger:
        rows = list(map(_row, ledger.loads.hosts()))
    if args.format == "json":
        print_json(rows)
    else:
        number_headings = map(RightAligned, ("CPU", "USUAL PEAK", "MEMORY"))
        Screen().table(["HOST", "SHARD", "LOAD", *number_headings, "MEASURED"], map(_cells, rows))
    return Exit.DONE


def _row(host: MeasuredHost) -> _Row:
    if host.load is None:
        return _Row(host.name, host.shard, host.state)
    latest, mean, variance = host.load.total
    cpu, memory = fractions(latest, host.size)
    peak = fractions(Load(usual_peak_cpus(mean.cpus, variance)), host.size).cpu
    return _Row(host.name, host.shard, host.state, round(cpu, 4), round(peak, 4), round(memory, 4), host.measured_at)


def _cells(row: _Row) -> list[TableCell]:
    state = row.state if row.state == "fresh" else Styled(row.state, "yellow")
    figures = ("-" if value is None else f"{value:.0%}" for value in (row.cpu, row.peak_cpu, row.memory))
    return [row.name, row.shard, state, *figures, format_time(row.measured_at) if row.measured_at else "-"]
