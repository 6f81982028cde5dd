"""The `failover` command, which shows whether the loss of a failure domain would strand instances.

`--over` gives the kind of domain: `host`, `zone`, `shard`, or a label's key such as `rack`. An instance is stranded if
no other host can take it.
"""

from argparse import Namespace
from collections.abc import Sequence

from shardsched.cli.commands.planning.current_fleet import CurrentFleet, open_sandbox
from shardsched.cli.configuration import load_configuration
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit
from shardsched.cli.views.output import Screen, abbreviate, plural, print_json
from shardsched.cli.views.planning.capacity import draw_failovers
from shardsched.cli.views.progress import Progress
from shardsched.model.errors import InvalidInput, quoted, suggestion
from shardsched.model.hosts.inventory import ZONE_KEY
from shardsched.model.requests.request import HOST
from shardsched.planning.dry_run import DryRunScheduler
from shardsched.planning.failover.check import FailoverCheck
from shardsched.planning.failover.instances import RunningInstance, running_instances
from shardsched.planning.sandbox import Sandbox
from shardsched.planning.zones import AvailabilityZones


def failover(args: Namespace) -> int:
    settings = load_configuration(args).settings
    with open_sandbox(settings) as (fleet, sandbox):
        scheduler = DryRunScheduler(sandbox)
        domains = _choose_domains(_hosts_by_domain(scheduler, fleet.zones, args.over), args.over, args.domains)
        instances, cell_errors = _read_instances(fleet, sandbox)
        check = FailoverCheck(scheduler, instances)
        with Progress("Simulating failures", check.count_instances(domains.values())) as progress:
            results = [check.simulate_loss(domain, hosts, progress.advance) for domain, hosts in domains.items()]
    if args.format == "json":
        print_json(results)
    elif results:
        draw_failovers(Screen(), results, args.over)
    else:
        messages.note("No hosts. Add some with `shardsched inventory load FILE`.")
    for cause in cell_errors:
        messages.error(f"the servers of a Nova cell were not checked, so its hosts appear empty: {cause}")
    if cell_errors:
        return Exit.UNREACHABLE
    return Exit.REFUSED if any(result.stranded for result in results) else Exit.DONE


def _hosts_by_domain(
    scheduler: DryRunScheduler, zones: AvailabilityZones, domain_kind: str
) -> dict[str | None, list[str]]:
    """Return each domain's hosts. The hosts that are in no domain are under None."""
    hosts: dict[str | None, list[str]] = {}
    for host, (node, *_) in sorted(scheduler.nodes_of.items()):
        built_in_domains = {HOST: [host], "shard": [scheduler.shard_of[host]], "zone": zones.of_node(node)}
        # In a fleet without availability zones, `zone` is taken as the key of a label.
        is_label = domain_kind not in built_in_domains or (domain_kind == "zone" and not zones.names)
        for domain in [node.labels.get(domain_kind)] if is_label else built_in_domains[domain_kind]:
            hosts.setdefault(domain, []).append(host)
    if hosts.keys() == {None}:
        labels = {label for nodes in scheduler.nodes_of.values() for label in nodes[0].labels}
        choices = [HOST, "shard", *(["zone"] if zones.names else []), *sorted(labels)]
        requirement = f"an aggregate with {ZONE_KEY}" if domain_kind == "zone" else f"the label {quoted(domain_kind)}"
        hint = suggestion(domain_kind, choices) or f"; choose from {abbreviate(choices, 20)}"
        raise InvalidInput(f"--over: no host has {requirement}{hint}")
    return hosts


def _choose_domains(
    hosts_by_domain: dict[str | None, list[str]], domain_kind: str, named_domains: Sequence[str]
) -> dict[str, list[str]]:
    """Return the hosts of each domain that the user named, or of every domain if the user named none."""
    all_domains = {domain for domain in hosts_by_domain if domain is not None}
    for domain in named_domains:
        if domain not in all_domains:
            raise InvalidInput(f"no {domain_kind} is named {quoted(domain)}{suggestion(domain, all_domains)}")
    if not named_domains and (unchecked_hosts := hosts_by_domain.get(None)):
        count = plural(len(unchecked_hosts), "host")
        messages.warn(f"skipping {count} without a {domain_kind}: {abbreviate(unchecked_hosts)}")
    return {domain: hosts_by_domain[domain] for domain in sorted(set(named_domains) or all_domains)}


def _read_instances(fleet: CurrentFleet, sandbox: Sandbox) -> tuple[list[RunningInstance], list[str]]:
    """Return the instances that are on hosts, and an error for each Nova cell that could not be read."""
    if fleet.nova is None:
        with Progress("Reading the instances"):
            return running_instances(sandbox.database.list_instances()), []
    from shardsched.adapters.nova.check.evacuations import shared_evacuation_requests

    all_servers, cell_errors = fleet.nova.stored_specs.servers()
    servers = [server for server in all_servers if server.host]
    instances = []
    with Progress("Reading request specs", len(servers)) as progress:
        for server, request in shared_evacuation_requests(fleet.nova, servers):
            instances.append(RunningInstance(server.uuid, server.host or "", request, server.name))
            progress.advance(1)
    return instances, cell_errors
