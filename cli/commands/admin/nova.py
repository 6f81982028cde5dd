"""The commands for an OpenStack Nova cloud: `nova check` and `nova sync`.

`nova check` replays each server's stored RequestSpec as a dry run, and lists the problems. It also checks the isolated
shards, whose hosts are reserved for the requests that are routed to them. Such a shard is reported as "open" if Nova's
own ("stock") scheduler would place other requests there too.
`nova sync` keeps shardsched's copy of Nova's data up to date.
"""

import textwrap
from argparse import Namespace
from collections.abc import Sequence

from shardsched.adapters.nova.check.replay import Replay, ReplayFinding
from shardsched.adapters.nova.check.stock_commands import ShardFinding, StockIsolationCheck
from shardsched.cli.configuration import config_loader, load_configuration
from shardsched.cli.services import launchers
from shardsched.cli.services import nova as nova_wiring
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.nova_check import draw_findings
from shardsched.cli.views.output import Screen, Styled, print_json
from shardsched.cli.views.progress import Progress
from shardsched.conf.settings import Route, StockSettings


def sync(args: Namespace) -> int:
    load_config = config_loader(args)
    nova_wiring.require_nova_mode(load_config().settings, "`nova sync`")
    return launchers.run_service(load_config, nova_wiring.SyncProcess)


def check(args: Namespace) -> int:
    settings = load_configuration(args).settings
    findings: list[ReplayFinding] = []
    nova = nova_wiring.require_nova_mode(settings, "`nova check`")
    with nova_wiring.open_replay(settings, nova) as replay:
        replay.translator.check_placement()
        release = replay.translator.cloud.overview().release
        open_shards = _find_open_shards(replay, settings.router.routes, nova.stock)
        servers, cell_errors = replay.stored_specs.servers()
        with Progress("Replaying", len(servers)) as progress:
            for server_findings in replay.findings(servers):
                findings += server_findings
                progress.advance(1)
    if args.format == "json":
        print_json([*findings, *open_shards])
    else:
        Screen().line(f"Checked against the behavior of {release}.")
        draw_findings(Screen(), findings, len(servers))
        _draw_open_shards(open_shards)
    for cell_error in cell_errors:
        messages.error(f"the servers of a Nova cell were not checked: {cell_error}")
    if cell_errors:
        return Exit.UNREACHABLE
    return Exit.REFUSED if findings or open_shards else Exit.DONE


def _find_open_shards(replay: Replay, routes: Sequence[Route], stock: StockSettings) -> list[ShardFinding]:
    def providers_of(host: str) -> list[str]:
        return [node.uuid for node in replay.translator.cloud.nodes_named(host, None)]

    flavors, release = replay.stored_specs.flavor_specs(), replay.translator.cloud.overview().release
    return list(
        StockIsolationCheck(replay.ledger.all_aggregates(), routes, stock, flavors, providers_of, release).findings()
    )


def _draw_open_shards(findings: list[ShardFinding]) -> None:
    """Print a shell script, with comments, whose commands would keep the shards isolated under nova-scheduler."""
    screen = Screen()

    def comment(text: str, style: str = "") -> None:
        for line in textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False):
            screen.line(Styled(f"# {line}", style) if style else f"# {line}")

    for finding in findings:
        screen.line()
        problem = f"The isolated shard {finding.shard} would not stay isolated under nova-scheduler"
        comment(f"{problem}: {finding.detail}.", "yellow")
        for command in finding.commands:
            screen.line(command)
        for note in finding.notes:
            comment(note)
    # Each finding's options include those of the findings before it, so the last finding has them all.
    if findings and findings[-1].nova_conf:
        screen.line()
        comment("Then set these options in nova.conf, and restart nova-scheduler and shardsched:")
        for section, options in findings[-1].nova_conf.items():
            for line in (f"[{section}]", *(f"{name} = {value}" for name, value in options.items())):
                screen.line(f"#   {line}")
