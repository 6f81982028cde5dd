"""The `plan` command, which says which hosts to add for a set of requests, and which hosts could be emptied."""

from argparse import Namespace

import msgspec

from shardsched.cli.commands.planning.current_fleet import open_current_fleet, read_request_file, require_between
from shardsched.cli.configuration import load_configuration
from shardsched.cli.files.inventory.reader import read_checked_inventory
from shardsched.cli.files.inventory.writer import to_yaml
from shardsched.cli.server_names import read_server_names
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, print_bytes, print_json
from shardsched.cli.views.planning.plans import draw_fleet_plan, summarize_plan
from shardsched.cli.views.progress import Progress
from shardsched.model import limits
from shardsched.model.errors import InvalidInput
from shardsched.model.requests.request import Request
from shardsched.planning.capacity.fleet_plan import PlanInput, plan_fleet


def plan(args: Namespace) -> int:
    settings = load_configuration(args).settings
    require_between("--empty", args.max_emptied, 0, limits.HOSTS)
    require_between("--count", args.count, 1, limits.HOSTS)
    if args.count and not args.flavor:
        raise InvalidInput("--count requires --flavor")
    if args.flavor is None and (args.project or args.zone):
        raise InvalidInput("--project and --zone require --flavor")
    if args.flavor is not None and settings.nova is None:
        raise InvalidInput("--flavor needs Nova mode: pass nova.conf, which sets [api_database] connection")
    requests = read_request_file(args.file, settings)
    host_types = read_checked_inventory(args.host_types_file, settings) if args.host_types_file else None
    with Progress("Planning") as progress, open_current_fleet(settings) as fleet:
        if args.flavor is not None:
            requests = fleet.flavor_requests(args.flavor, args.project, args.zone, args.count or 1)
            _require_predictable(requests[0], has_host_types=host_types is not None)
        move_requests = fleet.move_requests(read_servers=args.max_emptied > 0)
        plan_input = PlanInput(requests, args.max_emptied, move_requests=move_requests)
        if host_types:
            plan_input = plan_input._replace(host_types=host_types.inventory, memberships=host_types.memberships)
        result, new_hosts = plan_fleet(fleet.snapshot, settings, plan_input, progress.advance)
    # `result.empty` lists the hosts that could be emptied, each with the moves that would empty it.
    names = read_server_names(settings, (move.instance for host in result.empty for move in host.moves))
    if args.format == "json":
        document = msgspec.to_builtins(result)
        for host in document["empty"]:
            host["moves"] = [names.add_to_json(move, move["instance"]) for move in host["moves"]]
        print_json([document])
    elif args.format == "yaml":
        print_bytes([to_yaml(new_hosts).encode()])
        messages.note(summarize_plan(result))
    else:
        draw_fleet_plan(Screen(), result, names)
    return Exit.REFUSED if result.unplaced else Exit.DONE


def _require_predictable(request: Request, *, has_host_types: bool) -> None:
    """Reject a Nova request if `plan` cannot predict whether it would fit on a host type from --kinds."""
    if has_host_types and request.overrides.guest:  # `guest` has the NUMA and PCI needs of a server.
        cause = "this request needs NUMA cells or PCI devices, which --kinds cannot describe to Nova"
        raise InvalidInput(f"{cause}; omit --kinds to add copies of the hosts that are in the cloud")
    if has_host_types and any(rule.field == "aggregate" and not rule.negate for rule in request.overrides.node_rules):
        raise InvalidInput("this request needs a Nova zone or aggregate, but the hosts from --kinds are not in any")
