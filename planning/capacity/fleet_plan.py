"""What an autoscaler needs: the hosts to add for some requests, and the hosts that can be done without."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import msgspec

from shardsched.conf.settings import Settings
from shardsched.model.decision import Placed
from shardsched.model.inventory import Inventory, Membership
from shardsched.model.request import Request
from shardsched.planning.capacity.host_types import Kind, kinds_in, kinds_listed
from shardsched.planning.capacity.scale_up import Growth, Trial, Unit
from shardsched.planning.rebalance.consolidation import empty_hosts, unused_hosts
from shardsched.planning.rebalance.mover import Move, Mover
from shardsched.planning.sandbox import MADE_UP_NAME, Sandbox, Snapshot
from shardsched.planning.simulation.results import supply_of


class Question(NamedTuple):
    """`requests` come after those that wait. `kinds` has a host for each kind, or else the fleet's own will do.

    The search ends once `most_emptied` hosts that are in use can be emptied. For `asked`, see Layout.
    """

    requests: Sequence[Request]
    most_emptied: int
    kinds: Inventory | None = None
    memberships: Mapping[str, Membership] | None = None
    asked: Mapping[str, Request] | None = None


class Addition(msgspec.Struct, frozen=True):
    """`count` hosts that are `like` the one of that name."""

    like: str
    count: int
    shard: str
    resources: dict[str, int]
    aggregates: tuple[str, ...]


class Unplaced(msgspec.Struct, frozen=True):
    instances: tuple[str, ...]
    message: str


class Spare(msgspec.Struct, frozen=True):
    """A host that holds nothing but daemons after the `moves`."""

    host: str
    shard: str
    moves: list[Move]


class FleetPlan(msgspec.Struct, frozen=True):
    """Of the `requests`, `waiting` are from the queue. All but the `unplaced` fit once the hosts are added."""

    requests: int
    waiting: int
    add: list[Addition]
    unplaced: list[Unplaced]
    empty: list[Spare]


def plan_fleet(
    snapshot: Snapshot, settings: Settings, question: Question, tried: Callable[[int], None]
) -> tuple[FleetPlan, Inventory]:
    """The inventory is the new hosts, with the aggregates that they join."""
    with snapshot.sandbox(settings) as sandbox:
        waiters = sorted(sandbox.ledger.waiting(), key=lambda waiter: (-waiter.priority, waiter.number))
        waiting = [request for waiter in waiters for request in waiter.requests]
        units, unplaced = _units([*waiting, *question.requests])
        fleet = sandbox.ledger.dump()
        kinds, aggregates = _kinds(sandbox, fleet, question, [*waiting, *question.requests])

    @contextmanager
    def fresh() -> Iterator[Sandbox]:
        with snapshot.sandbox(settings) as sandbox:
            # The room is held for requests that are about to be scheduled.
            sandbox.database.free_nominations()
            if aggregates.aggregates:
                sandbox.ledger.report(aggregates)
            yield sandbox

    growth = Growth(fresh, kinds, {host.name for host in fleet.hosts}, units, tried)
    with growth.trial(growth.needed()) as trial:
        for unit, (decision, *_) in zip(units, trial.outcomes, strict=True):
            if not isinstance(decision, Placed):
                unplaced += (Unplaced(it.instances, MADE_UP_NAME.sub("it", decision.message)) for it in unit)
        shard_of = trial.sandbox.ledger.shards_of_hosts([hosts[0].name for hosts in trial.added.values()])
        add = [
            Addition(kinds[kind].model.name, len(hosts), shard_of[new.name], supply_of(new), kinds[kind].aggregates)
            for kind, hosts in trial.added.items()
            for new in hosts[:1]
        ]
        plan = FleetPlan(len(waiting) + len(question.requests), len(waiting), add, unplaced, [])
        plan.empty.extend(_spare(trial, question, tried))
        return plan, _as_inventory(trial)


def _units(requests: Sequence[Request]) -> tuple[list[Unit], list[Unplaced]]:
    """Each gang goes where its first member is. One that lacks members waits for them, and not for hosts."""
    together: dict[object, list[Request]] = {}
    for request in {request.fingerprint: request for request in requests}.values():
        together.setdefault(request.gang_key or request.fingerprint, []).append(request)
    units: list[Unit] = []
    unplaced: list[Unplaced] = []
    for members in together.values():
        if (gang := members[0].gang) and len(members) < gang.size:
            message = f"the gang {gang.name} has only {len(members)} of its {gang.size} members"
            unplaced += (Unplaced(member.instances, message) for member in members)
        else:
            units.append(members)
    return units, unplaced


def _kinds(
    sandbox: Sandbox, fleet: Inventory, question: Question, requests: Sequence[Request]
) -> tuple[list[Kind], Inventory]:
    """With the aggregates that they need and the fleet lacks. One that the fleet has stays as it is."""
    if question.kinds is None:
        nodes = Counter(node.host for state in sandbox.shards().values() for node in state.hosts.nodes)
        return kinds_in(fleet, requests, {host for host, count in nodes.items() if count > 1}), Inventory()
    known = {each.name: each for each in fleet.aggregates}
    listed = [
        msgspec.structs.replace(known.get(each.name, each), hosts=each.hosts) for each in question.kinds.aggregates
    ]
    sandbox.ledger.report(Inventory(question.kinds.hosts, tuple(listed)), question.memberships)
    after = sandbox.ledger.dump()
    new = (msgspec.structs.replace(each, hosts=()) for each in after.aggregates if each.name not in known)
    return kinds_listed(question.kinds.hosts, after), Inventory(aggregates=tuple(new))


def _spare(trial: Trial, question: Question, tried: Callable[[int], None]) -> Iterator[Spare]:
    mover = Mover(trial.sandbox, question.asked)
    layout = mover.layout
    for decision in itertools.chain(*trial.outcomes):
        for placement in decision.placements if isinstance(decision, Placed) else ():
            layout.put(layout.instances[placement.instance]._replace(is_final=False))
    new = {host.name for hosts in trial.added.values() for host in hosts}
    yield from (Spare(host, layout.shard_of[host], []) for host in unused_hosts(layout) if host not in new)
    before = 0
    for host in itertools.islice(empty_hosts(mover, (), math.inf, tried), question.most_emptied):
        yield Spare(host, layout.shard_of[host], mover.moves[before:])
        before = len(mover)


def _as_inventory(trial: Trial) -> Inventory:
    hosts = tuple(itertools.chain(*trial.added.values()))
    names = {host.name for host in hosts}
    aggregates = trial.sandbox.ledger.dump().aggregates if hosts else ()
    return Inventory(hosts, tuple(each for each in aggregates if not names.isdisjoint(each.hosts)))
