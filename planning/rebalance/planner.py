"""Plans moves in three phases: drain hosts, repair rule violations, and pack instances onto fewer hosts.

The phases lower, in turn, the number of instances on an unsuitable host, of instances that violate a rule, and of hosts
in use. No phase raises the number that an earlier phase lowers, so repeated runs eventually propose no more moves.
"""

from collections.abc import Callable, Collection
from typing import NamedTuple

import msgspec

from shardsched.planning.rebalance.consolidation import vacate_hosts
from shardsched.planning.rebalance.layout import Cause, PlannedFleet
from shardsched.planning.rebalance.mover import Move, Mover


class RebalanceOptions(NamedTuple):
    max_moves: int
    drain: Collection[str] = ()  # The hosts to drain. Disabled hosts are always drained too.
    consolidate: bool = True


class Stuck(msgspec.Struct, frozen=True):
    """An instance that should move but cannot, because of the `obstacle`."""

    instance: str
    host: str
    reason: str
    detail: str
    obstacle: str


class RebalancePlan(NamedTuple):
    moves: list[Move]
    stuck: list[Stuck]
    emptied: list[str]  # The hosts that packing frees.
    reached_limit: bool  # True if the plan has `max_moves` moves.


def rebalance(mover: Mover, options: RebalanceOptions, report_progress: Callable[[int], None]) -> RebalancePlan:
    fleet = mover.fleet
    disabled = (host for host, nodes in fleet.nodes_of.items() if not any(node.enabled for node in nodes))
    draining = sorted({*options.drain, *disabled})
    causes = {
        instance: Cause("drain", f"is on {host}, which is {'to be drained' if host in options.drain else 'disabled'}")
        for host in draining
        for instance in sorted(fleet.instances_on[host])
    }
    leaving = _unconfirmed_moves(fleet, options.drain)
    misplaced = fleet.find_misplaced()
    stuck: dict[str, Stuck] = {}

    def record_attempt(instance: str, cause: Cause, obstacle: str | None) -> None:
        report_progress(1)
        if obstacle:
            stuck[instance] = Stuck(instance, fleet.host_of(instance), *cause, obstacle)

    for instance, cause in misplaced.items():
        causes.setdefault(instance, cause)
    for instance, cause in causes.items():
        if len(mover.moves) < options.max_moves:
            avoid = set(options.drain)
            if instance in misplaced and misplaced[instance].rule == "shard":
                # Without this, the move would try the instance's current shard first.
                avoid.update(node.host for node in fleet.shards[fleet.shard_of[fleet.host_of(instance)]].hosts.nodes)
            record_attempt(instance, cause, mover.start_move(instance, cause, avoid))
    violating = fleet.find_conflicts()
    for instance in list(violating):
        if instance in violating and instance not in stuck and len(mover.moves) < options.max_moves:
            record_attempt(instance, violating[instance], _repair(mover, instance, violating, options.drain))
    may_pack = options.consolidate and len(mover.moves) < options.max_moves
    emptied = list(vacate_hosts(mover, set(draining), options.max_moves, report_progress)) if may_pack else []
    unresolved = [entry for name, entry in stuck.items() if name in causes or name in violating]
    return RebalancePlan(mover.moves, leaving + unresolved, emptied, len(mover.moves) >= options.max_moves)


def _unconfirmed_moves(fleet: PlannedFleet, hosts: Collection[str]) -> list[Stuck]:
    """Return the instances that are moving off the hosts. A host is not empty until those moves are confirmed."""
    sources = ((name, fleet.nodes.get(placed.source_node_id or 0)) for name, placed in fleet.instances.items())
    return [
        Stuck(name, node.host, "drain", f"is on {node.host}, which is to be drained", "its move is not yet confirmed")
        for name, node in sources
        if node and node.host in hosts and node.host != fleet.host_of(name)
    ]


def _repair(mover: Mover, instance: str, violating: dict[str, Cause], avoid: Collection[str]) -> str | None:
    """Try a move that ends the instance's violation and causes no new violation.

    On success, update `violating` and return None. On failure, return the reason.
    """
    instances, moves_before = mover.fleet.instances, len(mover.moves)
    if obstacle := mover.start_move(instance, violating[instance], avoid):
        return obstacle
    project = instances[instance].request.project
    violations = mover.fleet.find_conflicts([project])
    if violator := next((name for name in violations if name == instance or name not in violating), None):
        mover.undo_after(moves_before)
        return f"after the best move, {violator} {violations[violator].detail}"
    for name in [name for name in violating if instances[name].request.project == project]:
        del violating[name]
    violating.update(violations)
    return None
