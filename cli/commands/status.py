"""The `status` command, which shows the shards, quotas, queue and routers, and warns of problems.

In Nova mode it also shows the state of the mirror, which is shardsched's copy of Nova's data.
"""

from argparse import Namespace

import msgspec

from shardsched.cli.configuration import load_configuration
from shardsched.cli.views import messages
from shardsched.cli.views.fleet import draw_quotas, draw_routers, draw_shards
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.nova import draw_nova_status, nova_status
from shardsched.cli.views.output import Screen, plural, print_json
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_ledger
from shardsched.model.reports.readiness import PLACEMENT
from shardsched.router.status import warnings


def status(args: Namespace) -> int:
    settings = load_configuration(args).settings
    with Progress("Reading shards"), open_ledger(settings) as ledger:
        deployment = warnings.DeploymentStatus.of(ledger, settings)
    if args.format == "json":
        common_fields: dict[str, object] = {"routers": len(deployment.routers)}
        if deployment.mirror:
            common_fields["nova"] = nova_status(deployment.mirror, deployment.routers)
        print_json(msgspec.structs.asdict(shard) | common_fields for shard in deployment.shards)
    else:
        _draw_status(deployment, has_broker=settings.transport_url is not None)
    for warning in warnings.find(deployment, settings, use_running_routes=True):
        # `open_ledger` has already given these two kinds of warning.
        if warning.kind not in ("stale_mirror", "dead_cell"):
            messages.warn(warning.message)
    return Exit.DONE


def _draw_status(deployment: warnings.DeploymentStatus, *, has_broker: bool) -> None:
    screen = Screen()
    draw_shards(screen, deployment.shards, needs_workers=has_broker)
    for counts in deployment.unconfirmed:
        leases, moves = plural(counts.leases, "lease"), plural(counts.moves, "move")
        screen.line(f"Not yet confirmed in {counts.shard}: {leases}, {moves}.")
    if deployment.quota_usage.limits:
        screen.line()
        draw_quotas(screen, deployment.quota_usage)
    if deployment.queue.first_tickets:
        screen.line()
        # A `gathering` request is waiting for the rest of its gang.
        queue_length = deployment.queue.waiting + deployment.queue.gathering
        screen.line(f"{plural(queue_length, 'request')} in the queue; see `shardsched pending`.")
    if deployment.mirror:
        screen.line()
        draw_nova_status(screen, deployment.mirror, deployment.routers)
    if deployment.routers:
        screen.line()
        draw_routers(screen, deployment.routers)
    if not has_broker:
        messages.note("No broker is configured, so workers run inside each command.")
        return
    if not deployment.routers:
        messages.warn("no router is running; run `shardsched router` or `shardsched serve`")
    for router in deployment.routers:
        # Only these two kinds of problem can differ between routers. `warnings.find` reports the other kinds.
        for problem in router.readiness.problems:
            if problem.kind in (PLACEMENT, "no_route"):
                messages.warn(f"the router {router.name} is not ready: {problem.message}")
    if unserved_shards := ", ".join(shard.shard for shard in deployment.shards if shard.hosts and not shard.workers):
        messages.warn(f"no worker serves {unserved_shards}; run `shardsched worker --shard NAME` or `shardsched serve`")
