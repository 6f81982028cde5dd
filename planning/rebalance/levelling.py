"""Evens out the use of resources within each shard, by moving instances from the fullest hosts to the emptiest.

A host's level is the fraction of a resource that is in use. Each move lowers one resource's level on the source host.
For every resource that the instance uses, the destination's level must stay below the source's level before the move.
Repeated runs therefore reach a point where no move is left, and never return to an earlier placement of the instances.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

import numpy as np

from shardsched.constraints.registry import dependencies_of
from shardsched.engine.columns import Mask, Vector
from shardsched.planning.rebalance.destinations import DestinationFinder
from shardsched.planning.rebalance.mover import Move, Mover, TrialMove
from shardsched.planning.rebalance.planned_fleet import MoveCause
from shardsched.planning.rebalance.shard_use import ShardUse, SourceHost
from shardsched.planning.rebalance.use import FleetUse

# The cost of a migration is a fixed part plus a part for copying the instance's memory. The two parts are assumed to be
# equal for an instance with this much memory.
_MEMORY_MB_PER_FIXED_COST: Final = 16_384
# An instance is not worth moving if it uses less than this fraction of the mean use of its host's instances.
_MIN_SHARE_OF_MEAN: Final = 0.1
# The plan gives up on an instance or a destination after the scheduler has refused it this often.
_MAX_REFUSALS: Final = 3


class LevelOptions(NamedTuple):
    min_gap: float = 0.1  # A move needs a destination that is this far below the source, as a fraction of capacity.
    # The usage figures to even out. The default is each host's measured load, or its allocations if it has no
    # measurements.
    use: FleetUse | None = None
    by_allocations: bool = False  # If true and `use` is None, allocations are levelled on every host.
    excluded_hosts: Mapping[str, Collection[str]] = {}  # By instance, the hosts that it may not move to.


class _CandidateMove(NamedTuple):
    gain_per_cost: float
    instance: str
    row: int  # The destination's row in the shard's host table.


class Leveller:
    """Chooses levelling moves one at a time, and has the `Mover` try them in batches on a copy of the fleet."""

    def __init__(self, mover: Mover, use: FleetUse, options: LevelOptions, must_stay: Collection[str]) -> None:
        min_gap, self._excluded_hosts = options.min_gap, options.excluded_hosts
        self._mover, self._fleet, self._use, self._min_gap = mover, mover.fleet, use, min_gap
        self._finder = DestinationFinder(mover)
        self._shards = {shard: ShardUse(state.hosts, use, min_gap) for shard, state in self._fleet.shards.items()}
        self._must_stay = {*must_stay, *use.must_stay}
        self._refused: dict[str, list[str]] = {}  # The destinations that the scheduler refused, by instance.
        self._refusals_by_host: Counter[str] = Counter()
        self._refusing_hosts: list[str] = []
        # The lowest level among the hosts that accept a request, by shard, resource and shape. A shape is a request
        # without its id and instance names.
        self._lowest_levels: dict[tuple[str, str, bytes], float] = {}
        self._shapes: dict[int, bytes] = {}  # Caches the shapes for those keys, by `id(request)`.
        for move in mover.moves:
            self._update_levels(move, 1)

    def run(self, max_moves: int, report_progress: Callable[[int], None]) -> None:
        """Repeatedly move an instance off the fullest host of all shards, until no move is worthwhile."""
        heap = [(-self._level(source), source) for source in self._sources()]
        heapq.heapify(heap)
        while heap and len(self._mover.moves) < max_moves:
            count_before = len(self._mover.moves)
            batch = self._choose_batch(heap, max_moves - count_before, report_progress)
            self._try_moves(batch)
            if len(self._mover.moves) < count_before + len(batch):
                # A move failed. The heap's order and the cached lowest levels assumed that it would succeed.
                self._lowest_levels.clear()
                heap = [(-self._level(source), source) for _, source in heap]
                heapq.heapify(heap)

    def _choose_batch(
        self, heap: list[tuple[float, SourceHost]], max_size: int, report_progress: Callable[[int], None]
    ) -> list[Move]:
        """Choose the next moves, and update the hosts' levels as if the scheduler will accept them.

        Each move must stay valid if the scheduler refuses the others. So no two moves share a host. And if an instance
        has a disruption budget or an inter-instance rule such as affinity, its move is the last in the batch.
        """
        batch: list[Move] = []
        hosts = set[str]()
        while heap and len(batch) < max_size:
            negated_level, source = heap[0]
            if -negated_level != self._level(source):
                heapq.heapreplace(heap, (-self._level(source), source))
                continue
            move = self._best_move(source)
            if batch and not (move and hosts.isdisjoint([move.source, move.destination])):
                break
            report_progress(1)
            if move is None:
                heapq.heappop(heap)
                continue
            batch.append(move)
            hosts.update([move.source, move.destination])
            self._update_levels(move, 1)
            request = self._fleet.instances[move.instance].request
            if request.budget_key or dependencies_of(request).depends_on_other_instances:
                break
        return batch

    def _sources(self) -> Iterator[SourceHost]:
        for shard, shard_use in self._shards.items():
            nodes = self._fleet.shards[shard].hosts.nodes
            for resource, levels in shard_use.levels.items():
                is_high = np.isfinite(levels) & (levels >= shard_use.lowest_level(resource) + self._min_gap)
                yield from (SourceHost(nodes[row].host, row, resource) for row in is_high.nonzero()[0].tolist())

    def _level(self, source: SourceHost) -> float:
        return self._shards[self._fleet.shard_of[source.host]].level(source)

    def _best_candidate(self, source: SourceHost) -> _CandidateMove | None:
        """Return the move off the source that gains the most for its cost.

        A move's gain is how far it lowers the higher of the two hosts' levels.
        """
        shard_use, best = self._shards[self._fleet.shard_of[source.host]], None
        # A move's gain is at most its relief, which is how far the source's level falls. So the instances are tried by
        # descending relief per cost, until that figure is no higher than the best gain per cost so far.
        max_gain_per_cost = {
            name: shard_use.relief(source, self._use.instances[name]) / self._cost(name)
            for name in self._movable_instances(source)
        }
        for instance in sorted(max_gain_per_cost, key=lambda name: (-max_gain_per_cost[name], name)):
            if best and max_gain_per_cost[instance] <= best.gain_per_cost:
                break
            if (row := self._best_destination(source, instance)) is not None:
                gain = shard_use.gain(source, self._use.instances[instance], row) / self._cost(instance)
                if best is None or gain > best.gain_per_cost:
                    best = _CandidateMove(gain, instance, row)
        return best

    def _movable_instances(self, source: SourceHost) -> Iterator[str]:
        fleet, shard_use = self._fleet, self._shards[self._fleet.shard_of[source.host]]
        instances = fleet.instances_on[source.host]
        for name in instances:
            placed, relief = fleet.instances[name], shard_use.relief(source, self._use.instances.get(name, {}))
            if relief <= _MIN_SHARE_OF_MEAN * shard_use.level(source) / len(instances):
                continue
            may_move = placed.is_confirmed and name not in self._must_stay and not fleet.is_on_requested_host(placed)
            if may_move and not self._mover.disruptions_allowed.broken_by([placed.request]):
                yield name

    def _cost(self, instance: str) -> float:
        return 1 + self._fleet.instances[instance].request.resources.get("MEMORY_MB", 0) / _MEMORY_MB_PER_FIXED_COST

    def _best_destination(self, source: SourceHost, instance: str) -> int | None:
        shard, amounts = self._fleet.shard_of[source.host], self._use.instances[instance]
        shard_use, hosts = self._shards[shard], self._fleet.shards[shard].hosts
        if not shard_use.may_gain(source, amounts, self._lowest_destination_level(source, instance)):
            return None
        highest_levels = shard_use.highest_levels_after(amounts)
        nodes = shard_use.worthwhile_destinations(source, amounts, highest_levels)
        if nodes.any():
            nodes &= self._finder.allowed(instance)
        if nodes.any():
            nodes &= self._finder.at_least_as_preferred(instance)
            excluded = [*self._refused.get(instance, ()), *self._excluded_hosts.get(instance, ())]
            nodes &= ~hosts.named([*self._refusing_hosts, *excluded])
        if nodes.any():
            return _row_with_lowest_value(highest_levels, nodes)
        # Drop the cached lowest level, because the hosts that had it may have filled up since.
        del self._lowest_levels[self._lowest_level_key(source, instance)]
        return None

    def _lowest_destination_level(self, source: SourceHost, instance: str) -> float:
        """Return a lower bound on the level of the instance's possible destinations.

        Hosts that reject the request are ignored. Otherwise, a host that is empty because it accepts no instances would
        lower the bound.
        """
        if (key := self._lowest_level_key(source, instance)) not in self._lowest_levels:
            shard = self._fleet.shard_of[source.host]
            nodes = self._finder.passing(shard, self._finder.request_without_instance_rules(instance))
            self._lowest_levels[key] = self._shards[shard].lowest_level(source.resource, nodes)
        return self._lowest_levels[key]

    def _lowest_level_key(self, source: SourceHost, instance: str) -> tuple[str, str, bytes]:
        if (identity := id(self._fleet.instances[instance].request)) not in self._shapes:
            self._shapes[identity] = self._finder.request_without_instance_rules(instance).shape
        return self._fleet.shard_of[source.host], source.resource, self._shapes[identity]

    def _best_move(self, source: SourceHost) -> Move | None:
        if (best := self._best_candidate(source)) is None:
            return None
        shard, row = self._fleet.shard_of[source.host], best.row
        destination = self._fleet.shards[shard].hosts.nodes[row].host
        destination_level = self._shards[shard].levels[source.resource].item(row)
        detail = f"is on {source.host}, which uses {self._level(source):.0%} of its {source.resource}"
        detail += f" while {destination} uses {destination_level:.0%}"
        return Move(best.instance, source.host, destination, "level", detail)

    def _try_moves(self, batch: Sequence[Move]) -> None:
        """Try to schedule the moves, and restore the hosts' levels for those that fail."""
        if not batch:
            return
        last = batch[-1]
        dependents = self._fleet.dependents_of([last.instance])
        old_conflicts = self._fleet.find_conflicts(dependents)
        trials = [TrialMove(move.instance, MoveCause(move.reason, move.detail), move.destination) for move in batch]
        obstacles = self._mover.start_moves(trials)
        for move in batch:
            if move.instance in obstacles:
                self._record_refusal(move.instance, move.destination)
                self._update_levels(move, -1)
        # Undo the last move if it makes another instance break a rule such as affinity.
        if last.instance not in obstacles and self._fleet.find_conflicts(dependents).keys() - old_conflicts.keys():
            self._mover.undo_after(len(self._mover.moves) - 1)
            self._must_stay.add(last.instance)
            self._update_levels(last, -1)

    def _record_refusal(self, instance: str, destination: str) -> None:
        self._refused.setdefault(instance, []).append(destination)
        if len(self._refused[instance]) == _MAX_REFUSALS:
            self._must_stay.add(instance)
        self._refusals_by_host[destination] += 1
        if self._refusals_by_host[destination] == _MAX_REFUSALS:
            self._refusing_hosts.append(destination)

    def _update_levels(self, move: Move, sign: int) -> None:
        """Apply the move to both hosts' levels if `sign` is 1, or undo it if `sign` is -1."""
        for host, count in ((move.source, -sign), (move.destination, sign)):
            shard = self._fleet.shard_of[host]
            row = self._fleet.shards[shard].hosts.row_of(self._fleet.nodes_of[host][0])
            self._shards[shard].add(row, self._use.instances.get(move.instance, {}), count)


def _row_with_lowest_value(values: Vector, nodes: Mask) -> int:
    return int(np.where(nodes, values, math.inf).argmin())
