"""The `capacity` command, which counts how many more instances of each flavor or request fit."""

from argparse import Namespace
from collections.abc import Sequence

from msgspec.structs import replace

from shardsched.cli.commands.planning.current_fleet import (
    CurrentFleet,
    open_sandbox,
    read_request_file,
    warn_of_project_name,
)
from shardsched.cli.configuration import load_configuration
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, print_json
from shardsched.cli.views.planning.capacity import draw_capacities
from shardsched.cli.views.progress import Progress
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.requests.request import Request
from shardsched.planning.capacity.flavors import PlacedFlavors
from shardsched.planning.capacity.remaining import count_capacities
from shardsched.planning.sandbox import Sandbox


def capacity(args: Namespace) -> int:
    settings = load_configuration(args).settings
    if args.file and args.project:
        raise InvalidInput("--project applies to flavors; give the file's requests a `project` instead")
    requests = read_request_file(args.file, settings)
    by_zone = bool(args.by or args.zones)
    # The sandbox is a router and workers on a temporary copy of the database.
    with open_sandbox(settings) as (fleet, sandbox):
        zones = _choose_zones(args, fleet, sandbox) if by_zone else [None]
        if args.file is None:
            requests = _flavor_requests(args, fleet, sandbox, zones)
        elif by_zone:
            requests = [
                zone_request
                for request in requests
                for zone_request in _request_per_zone(request, zones, from_zone_option=bool(args.zones))
            ]
        if by_zone:
            # Without this, a request for the default zone or for no zone could be counted on the hosts of other zones.
            requests = list(map(fleet.zones.confine, requests))
        with Progress("Counting", len(requests)) as progress:
            capacities = list(count_capacities(sandbox, requests, progress.advance))
    if args.format == "json":
        print_json(capacities)
    else:
        draw_capacities(Screen(), capacities, rows_are_flavors=args.file is None, by_zone=by_zone)
    return Exit.DONE


def _choose_zones(args: Namespace, fleet: CurrentFleet, sandbox: Sandbox) -> list[str | None]:
    """Return the zones given with --zone, or else all zones that have hosts. None stands for the hosts in no zone."""
    if args.zones:
        return list(dict.fromkeys(map(fleet.zones.require_known, args.zones)))
    nodes = (node for state in sandbox.shards().values() for node in state.hosts.nodes)
    zones = {zone for node in nodes for zone in fleet.zones.of_node(node)}
    return sorted(zones, key=lambda zone: (zone is None, zone)) or [None]


def _request_per_zone(request: Request, zones: Sequence[str | None], *, from_zone_option: bool) -> list[Request]:
    """Return a copy of the request for each zone. A request that has its own zone is counted only in that zone.

    `from_zone_option` says that `zones` came from --zone. The request's own zone must then be among them.
    """
    if request.zone is None:
        return [replace(request, zone=zone) for zone in zones]
    if from_zone_option and request.zone not in zones:
        raise InvalidInput(f"{quoted(request.instances[0])} needs the zone {quoted(request.zone)}, which --zone omits")
    return [request]


def _flavor_requests(
    args: Namespace, fleet: CurrentFleet, sandbox: Sandbox, zones: Sequence[str | None]
) -> list[Request]:
    """Return a request for each flavor in each zone.

    A flavor that cannot be counted is an error if --flavor names it. Otherwise it is skipped with a warning.
    """
    catalog = fleet.nova or PlacedFlavors(sandbox.database.list_instances())
    if fleet.nova:
        warn_of_project_name(args.project)
    requests = []
    for flavor in dict.fromkeys(args.flavors) or catalog.flavor_names():
        try:
            requests += [catalog.boot_request(flavor, args.project, zone) for zone in zones]
        except InvalidInput as error:
            if args.flavors:
                raise
            messages.warn(f"the flavor {quoted(flavor)} is left out: {error}")
    if not requests:
        cause = "Nova has no flavor that can be counted" if fleet.nova else "no placed instance has a named flavor"
        raise InvalidInput(f"{cause}; give a FILE of requests")
    return requests
