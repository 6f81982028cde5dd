"""Plans a fleet for an autoscaler: the hosts to add for a list of requests, and the hosts that can be removed."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from shardsched.conf.settings import Settings
from shardsched.model.decision import Placed
from shardsched.model.hosts.inventory import HostMembership, Inventory
from shardsched.model.providers import total_capacity
from shardsched.model.requests.request import Request
from shardsched.planning.capacity.host_types import HostType, distinct_host_types, type_of_each_host
from shardsched.planning.capacity.new_hardware import predict_hardware, requested_device_tags
from shardsched.planning.capacity.scale_up import ScaleUpPlanner, ScaleUpTrial, Unit
from shardsched.planning.rebalance.consolidation import unused_hosts, vacate_hosts
from shardsched.planning.rebalance.mover import Move, Mover, MoveRequests
from shardsched.planning.sandbox import GENERATED_NAME, LedgerSnapshot, Sandbox
from shardsched.planning.simulation.results import supply_of


class PlanInput(NamedTuple):
    """The requests to plan for, and the limits of the plan."""

    requests: Sequence[Request]  # Scheduled after the queued requests.
    max_emptied: int  # The most hosts that the plan may empty by moving their instances.
    host_types: Inventory | None = None  # One example host for each type. Defaults to the fleet's hosts.
    memberships: Mapping[str, HostMembership] | None = None  # The aggregates that the example hosts join, by host.
    move_requests: MoveRequests | None = None  # Builds the request for each move that empties a host.


class HostAddition(msgspec.Struct, frozen=True):
    """A recommendation to add `count` copies of the host named in `like`. `resources` is the capacity of each copy."""

    like: str
    count: int
    shard: str
    resources: dict[str, int]
    aggregates: tuple[str, ...]


class Unplaced(msgspec.Struct, frozen=True):
    """A request that does not fit even with the new hosts, and the reason."""

    instances: tuple[str, ...]
    message: str


class RemovableHost(msgspec.Struct, frozen=True):
    """A host that can be removed after the `moves`, because it then runs only the instances of daemon sets."""

    host: str
    shard: str
    moves: list[Move]


class FleetPlan(msgspec.Struct, frozen=True):
    """The hosts to add and remove. With the new hosts, every request fits unless it is listed in `unplaced`."""

    requests: int  # How many requests the plan covers.
    waiting: int  # How many of the requests came from the queue.
    add: list[HostAddition]
    unplaced: list[Unplaced]
    empty: list[RemovableHost]  # The hosts that are empty or can be emptied.


def plan_fleet(
    snapshot: LedgerSnapshot, settings: Settings, plan_input: PlanInput, report_progress: Callable[[int], None]
) -> tuple[FleetPlan, Inventory]:
    """Return the plan, and an inventory of the new hosts with the aggregates that they join."""
    with snapshot.sandbox(settings) as sandbox:
        queued = sorted(sandbox.ledger.queue_waiters(), key=lambda entry: (-entry.priority, entry.number))
        waiting = [request for entry in queued for request in entry.requests]
        requests = [*waiting, *plan_input.requests]
        units, unplaced = _group_into_units(requests)
        fleet = sandbox.ledger.dump()
        host_types, new_aggregates = _host_types(sandbox, fleet, plan_input, requests)

    @contextmanager
    def open_sandbox() -> Iterator[Sandbox]:
        with snapshot.sandbox(settings) as sandbox:
            # Free the capacity that is reserved for queued requests, because the plan schedules those requests itself.
            sandbox.database.free_nominations()
            if new_aggregates.aggregates:
                sandbox.ledger.apply_inventory_report(new_aggregates)
            yield sandbox

    planner = ScaleUpPlanner(open_sandbox, host_types, {host.name for host in fleet.hosts}, units, report_progress)
    with planner.trial(planner.hosts_to_add()) as trial:
        for unit, (decision, *_) in zip(units, trial.outcomes, strict=True):
            if not isinstance(decision, Placed):
                # The sandbox's generated instance names would mean nothing to the user.
                message = GENERATED_NAME.sub("it", decision.message)
                unplaced += (Unplaced(request.instances, message) for request in unit)
        shard_of = trial.sandbox.ledger.shards_of_hosts([hosts[0].name for hosts in trial.added_hosts.values()])
        additions = []
        for type_index, hosts in trial.added_hosts.items():
            example, aggregate_names, hardware = host_types[type_index]
            supply = dict(Counter(supply_of(hosts[0])) + Counter(total_capacity(hardware.children)))
            additions.append(HostAddition(example.name, len(hosts), shard_of[hosts[0].name], supply, aggregate_names))
        removable = list(_removable_hosts(trial, plan_input, report_progress))
        return FleetPlan(len(requests), len(waiting), additions, unplaced, removable), _inventory_of_added_hosts(trial)


def _group_into_units(requests: Sequence[Request]) -> tuple[list[Unit], list[Unplaced]]:
    """Group the requests into units. A unit is one request or a whole gang.

    The units are in the order of their first requests. An incomplete gang is returned as unplaced, because more hosts
    would not help it.
    """
    by_unit: dict[object, list[Request]] = {}
    # Repeats of a request have the same fingerprint, so they count once.
    for request in {request.fingerprint: request for request in requests}.values():
        by_unit.setdefault(request.gang_key or request.fingerprint, []).append(request)
    units: list[Unit] = []
    unplaced: list[Unplaced] = []
    for members in by_unit.values():
        if (gang := members[0].gang) and len(members) < gang.size:
            message = f"the gang {gang.name} has only {len(members)} of its {gang.size} members"
            unplaced += (Unplaced(member.instances, message) for member in members)
        else:
            units.append(members)
    return units, unplaced


def _host_types(
    sandbox: Sandbox, fleet: Inventory, plan_input: PlanInput, requests: Sequence[Request]
) -> tuple[list[HostType], Inventory]:
    """Return the host types and the new aggregates that they need. Existing aggregates keep their metadata."""
    if plan_input.host_types is None:
        tables, tags_by_class = [state.hosts for state in sandbox.shards().values()], requested_device_tags(requests)
        hardware = {
            node.host: predict_hardware(node, table.usage(row), tags_by_class)
            for table in tables
            for row, node in enumerate(table.nodes)
        }
        node_counts = Counter(node.host for table in tables for node in table.nodes)
        multi_node_hosts = {host for host, count in node_counts.items() if count > 1}
        return distinct_host_types(fleet, hardware, requests, multi_node_hosts), Inventory()
    examples = plan_input.host_types
    existing = {aggregate.name: aggregate for aggregate in fleet.aggregates}
    aggregates = [replace(existing.get(listed.name, listed), hosts=listed.hosts) for listed in examples.aggregates]
    sandbox.ledger.apply_inventory_report(Inventory(examples.hosts, tuple(aggregates)), plan_input.memberships)
    new_fleet = sandbox.ledger.dump()
    new_aggregates = (
        replace(aggregate, hosts=()) for aggregate in new_fleet.aggregates if aggregate.name not in existing
    )
    return type_of_each_host(examples.hosts, new_fleet), Inventory(aggregates=tuple(new_aggregates))


def _removable_hosts(
    trial: ScaleUpTrial, plan_input: PlanInput, report_progress: Callable[[int], None]
) -> Iterator[RemovableHost]:
    mover = Mover(trial.sandbox, plan_input.move_requests)
    fleet = mover.fleet
    for decision in itertools.chain(*trial.outcomes):
        if isinstance(decision, Placed):
            for placement in decision.placements:
                # The instances that this plan has placed must stay on their hosts. `is_confirmed=False` normally means
                # that a claim can still be undone, and the mover never moves an instance with such a claim.
                fleet.put(fleet.instances[placement.instance]._replace(is_confirmed=False))
    added_names = {host.name for hosts in trial.added_hosts.values() for host in hosts}
    yield from (
        RemovableHost(host, fleet.shard_of[host], []) for host in unused_hosts(fleet) if host not in added_names
    )
    moves_before = 0
    for host in itertools.islice(vacate_hosts(mover, (), math.inf, report_progress), plan_input.max_emptied):
        yield RemovableHost(host, fleet.shard_of[host], mover.moves[moves_before:])
        moves_before = len(mover.moves)


def _inventory_of_added_hosts(trial: ScaleUpTrial) -> Inventory:
    hosts = tuple(itertools.chain(*trial.added_hosts.values()))
    names = {host.name for host in hosts}
    aggregates = trial.sandbox.ledger.dump().aggregates if hosts else ()
    return Inventory(hosts, tuple(aggregate for aggregate in aggregates if not names.isdisjoint(aggregate.hosts)))
