"""Plans moves in three phases: drain hosts, repair rule violations, and either pack instances or even out host load.

The first phase lowers the number of instances on an unsuitable host. The second lowers the number of instances that
violate a rule. The third lowers either the number of hosts in use or the load of the fullest hosts. No phase raises
what an earlier phase lowers, so repeated runs eventually propose no more moves.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec

from shardsched.constraints.instances.spread import eligible_domains
from shardsched.model.labels.topology_counts import domain_of
from shardsched.planning.rebalance.consolidation import vacate_hosts
from shardsched.planning.rebalance.levelling import Leveller, LevelOptions
from shardsched.planning.rebalance.measured_use import measured_use
from shardsched.planning.rebalance.mover import Move, Mover
from shardsched.planning.rebalance.planned_fleet import MoveCause, PlannedFleet
from shardsched.planning.rebalance.spreading import spreading_shards
from shardsched.planning.rebalance.use import allocated_use


class RebalanceOptions(NamedTuple):
    max_moves: int
    drain: Collection[str] = ()  # The hosts to drain. Disabled hosts are always drained too.
    consolidate: bool = True
    level: LevelOptions | None = None  # If this is set, the last phase evens out host load instead of packing.
    must_stay: Mapping[str, str] = {}  # The instances that may not move, each with the reason.
    drain_only: bool = False  # If true, the plan has only the moves off the hosts in `drain`.


class StuckInstance(msgspec.Struct, frozen=True):
    """An instance that cannot move. `reason` and `detail` say why it should move, and `obstacle` says what stops it."""

    instance: str
    host: str
    reason: str
    detail: str
    obstacle: str


class RebalancePlan(NamedTuple):
    moves: list[Move]
    stuck: list[StuckInstance]
    emptied: list[str]  # The hosts that packing frees.
    reached_limit: bool  # True if the plan has `max_moves` moves.
    # The drained hosts that must be disabled before the moves start. Otherwise, topology spread rules would still count
    # these hosts' domains, and could refuse a move.
    hosts_to_disable: Sequence[str] = ()
    may_pack: bool = False  # True if the last phase looked for hosts to empty.
    # If the plan may pack, this lists the shards whose weighers spread instances, and so work against packing.
    spreading_shards: Sequence[str] = ()


def rebalance(mover: Mover, options: RebalanceOptions, report_progress: Callable[[int], None]) -> RebalancePlan:
    fleet = mover.fleet
    enabled = {host for host, nodes in fleet.nodes_of.items() if any(node.enabled for node in nodes)}
    # The plan treats a host that is being drained as disabled. The host then takes no instances, and topology spread
    # rules do not count it as a domain.
    if newly_disabled := enabled.intersection(options.drain):
        fleet.disable(newly_disabled)
    draining = sorted({*options.drain, *(() if options.drain_only else fleet.nodes_of.keys() - enabled)})
    level = options.level
    use_to_level = level and (level.use or (allocated_use if level.by_allocations else measured_use)(fleet))
    stuck = _unconfirmed_moves(fleet, options.drain) + _move_misplaced(mover, draining, options, report_progress)
    emptied: list[str] = []
    may_pack = options.consolidate and not (options.drain_only or options.level)
    if not options.drain_only:
        stuck += _repair_violations(mover, {entry.instance for entry in stuck}, options, report_progress)
        if options.level and use_to_level:
            Leveller(mover, use_to_level, options.level, options.must_stay).run(options.max_moves, report_progress)
        elif may_pack:
            emptied += vacate_hosts(mover, set(draining), options.max_moves, report_progress, options.must_stay)
    return RebalancePlan(
        mover.moves,
        stuck,
        emptied,
        reached_limit=len(mover.moves) >= options.max_moves,
        hosts_to_disable=_hosts_ignored_by_spread_rules(mover, newly_disabled),
        may_pack=may_pack,
        spreading_shards=list(spreading_shards(fleet)) if may_pack else (),
    )


def _move_misplaced(
    mover: Mover, draining: Sequence[str], options: RebalanceOptions, report_progress: Callable[[int], None]
) -> list[StuckInstance]:
    """Move the instances off the `draining` hosts. Then move any instance whose host or shard no longer suits it."""
    fleet = mover.fleet
    leaving = [(host, instance) for host in draining for instance in sorted(fleet.instances_on[host])]
    # The largest instances go first, as in `failover`, so that small ones do not take the only host that fits a large
    # one.
    leaving.sort(key=lambda pair: -sum(fleet.instances[pair[1]].request.resources.values()))
    causes = {
        instance: MoveCause(
            "drain", f"is on {host}, which is {'to be drained' if host in options.drain else 'disabled'}"
        )
        for host, instance in leaving
    }
    misplaced = fleet.find_misplaced(causes if options.drain_only else fleet.instances)
    for instance, cause in misplaced.items():
        causes.setdefault(instance, cause)
    stuck = []
    for instance, cause in causes.items():
        if len(mover.moves) >= options.max_moves:
            break
        is_in_wrong_shard = instance in misplaced and misplaced[instance].rule == "shard"
        move = _move_to_routed_shard if is_in_wrong_shard else _move_anywhere
        if obstacle := options.must_stay.get(instance) or move(mover, instance, cause):
            stuck.append(StuckInstance(instance, fleet.host_of(instance), *cause, obstacle))
        report_progress(1)
    return stuck


def _move_anywhere(mover: Mover, instance: str, cause: MoveCause) -> str | None:
    """Move an instance to any host. Return None on success, or else the reason why it cannot move."""
    return mover.start_move(instance, cause, ())


def _move_to_routed_shard(mover: Mover, instance: str, cause: MoveCause) -> str | None:
    """Move an instance out of the wrong shard. If that fails and its host is being drained, move it to any host."""
    fleet = mover.fleet
    # Exclude the hosts of the instance's current shard, because the scheduler would otherwise try that shard first.
    avoid = [node.host for node in fleet.shards[fleet.shard_of[fleet.host_of(instance)]].hosts.nodes]
    obstacle = mover.start_move(instance, cause, avoid)
    return _move_anywhere(mover, instance, cause) if obstacle and cause.rule == "drain" else obstacle


def _repair_violations(
    mover: Mover, skipped: Collection[str], options: RebalanceOptions, report_progress: Callable[[int], None]
) -> list[StuckInstance]:
    """Move the instances that violate a rule between instances, such as affinity. A move may end several violations."""
    violating = mover.fleet.find_conflicts(mover.fleet.relations.related())
    stuck = []
    for instance in list(violating):
        if instance in violating and instance not in skipped and len(mover.moves) < options.max_moves:
            cause = violating[instance]
            if obstacle := options.must_stay.get(instance) or _repair(mover, instance, violating):
                stuck.append(StuckInstance(instance, mover.fleet.host_of(instance), *cause, obstacle))
            report_progress(1)
    return [entry for entry in stuck if entry.instance in violating]


def _unconfirmed_moves(fleet: PlannedFleet, hosts: Collection[str]) -> list[StuckInstance]:
    """Return the instances that are moving off the hosts. A host is not empty until those moves are confirmed."""
    sources = ((name, fleet.nodes.get(placed.source_node_id or 0)) for name, placed in fleet.instances.items())
    return [
        StuckInstance(
            name, node.host, "drain", f"is on {node.host}, which is to be drained", "its move is not yet confirmed"
        )
        for name, node in sources
        if node and node.host in hosts and node.host != fleet.host_of(name)
    ]


def _repair(mover: Mover, instance: str, violating: dict[str, MoveCause]) -> str | None:
    """Try a move that ends the instance's violation and causes no new violation.

    On success, update `violating` and return None. On failure, return the reason.
    """
    moves_before = len(mover.moves)
    if obstacle := mover.start_move(instance, violating[instance], ()):
        return obstacle
    affected = {instance, *mover.fleet.relations.instances_with_rules_about([instance])}
    violations = mover.fleet.find_conflicts(affected)
    if violator := next((name for name in violations if name == instance or name not in violating), None):
        mover.undo_after(moves_before)
        return f"after the best move, {violator} {violations[violator].detail}"
    for name in affected:
        violating.pop(name, None)
    violating.update(violations)
    return None


def _hosts_ignored_by_spread_rules(mover: Mover, disabled: Collection[str]) -> list[str]:
    """Return each `disabled` host whose topology domain a hard spread rule no longer counts.

    Only the rules of the instances that the plan moves are checked.
    """
    fleet, hosts = mover.fleet, set[str]()
    moved = (fleet.instances[move.instance] for move in mover.moves)
    for placed in {(id(each.request), each.shard): each for each in moved}.values():
        nodes = [node for host in disabled if fleet.shard_of[host] == placed.shard for node in fleet.nodes_of[host]]
        for rule in (rule for rule in placed.request.spread if not rule.soft):
            counted = {None, *eligible_domains(fleet.shards[placed.shard].hosts, placed.request, rule).names}
            hosts.update(node.host for node in nodes if domain_of(node.host, node.labels, rule.over) not in counted)
    return sorted(hosts)
