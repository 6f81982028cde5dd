"""Chooses the hosts to add so that a list of requests, scheduled in order, can all be placed.

The planner adds hosts greedily for the refused requests. It then schedules the whole list again, because the new hosts
can change where earlier requests go. Finally it removes the hosts that turn out to be unnecessary.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Final, NamedTuple

from shardsched.model.decision import Decision, Placed, Refused
from shardsched.model.errors import ErrorCode
from shardsched.model.inventory import Host, Inventory, Membership
from shardsched.model.request import Request
from shardsched.planning.capacity.host_types import HostType
from shardsched.planning.sandbox import Sandbox
from shardsched.planning.simulation.results import demand_of, supply_of

# One request, or all members of a gang.
Unit = Sequence[Request]
# The number of hosts of each type, keyed by the type's index.
Counts = Counter[int]

_MAX_ROUNDS: Final = 16


class Trial(NamedTuple):
    """The result of scheduling all requests in a sandbox with extra hosts. `added` lists those hosts by type index."""

    sandbox: Sandbox
    added: Mapping[int, Sequence[Host]]
    outcomes: Sequence[Sequence[Decision]]

    @property
    def unplaced(self) -> set[int]:
        return {index for index, decisions in enumerate(self.outcomes) if not isinstance(decisions[0], Placed)}


class _Probe(NamedTuple):
    """The effect of adding a few hosts: the indexes of the `placed` units, the hosts `used`, and their utilization."""

    fullness: float
    placed: Collection[int]
    used: Counts


@dataclass
class ScaleUpPlanner:
    """Searches for the fewest hosts to add. `open_sandbox` opens a copy of the fleet. `taken` has its host names."""

    open_sandbox: Callable[[], AbstractContextManager[Sandbox]]
    host_types: Sequence[HostType]
    taken: Collection[str]
    units: Sequence[Unit]
    report_progress: Callable[[int], None]

    def needed(self) -> Counts:
        counts: Counts = Counter()
        for attempt in range(_MAX_ROUNDS + 1):
            with self.trial(counts) as trial:
                unplaced = trial.unplaced
                more = self._hosts_for_refused(trial) if attempt < _MAX_ROUNDS else Counter()
            if not more:
                break
            # Grow exponentially, because a spreading weigher can put earlier requests on hosts added for later ones.
            counts.update({type_index: count * 2 ** max(0, attempt - 1) for type_index, count in more.items()})
        for type_index in sorted(counts, key=counts.__getitem__):
            counts[type_index] = self._minimum_count(counts, type_index, unplaced)
        return +counts

    @contextmanager
    def trial(self, counts: Counts) -> Iterator[Trial]:
        with self.open_sandbox() as sandbox:
            added = self._add(sandbox, counts, self.taken)
            yield Trial(sandbox, added, sandbox.schedule_all(self.units))
        self.report_progress(1)

    def _minimum_count(self, counts: Counts, type_index: int, unplaced: set[int]) -> int:
        def is_enough(count: int) -> bool:
            with self.trial(Counter({**counts, type_index: count})) as trial:
                return trial.unplaced <= unplaced

        most = counts[type_index]
        # Usually no host can be removed, and one trial shows that.
        return bisect.bisect_left(range(most - 1), True, key=is_enough) if is_enough(most - 1) else most

    def _hosts_for_refused(self, trial: Trial) -> Counts:
        sandbox, chosen = trial.sandbox, Counter[int]()
        taken = {*self.taken, *(host.name for hosts in trial.added.values() for host in hosts)}
        left = [self.units[index] for index in sorted(trial.unplaced) if _is_no_valid_host(trial.outcomes[index][0])]
        useful = all_types = list(range(len(self.host_types)))
        while left:
            probes = {index: probe for index in useful if (probe := self._probe(sandbox, [index], left, taken))}
            useful = list(probes)
            best = max(probes.values(), key=lambda probe: (probe.fullness, len(probe.placed)), default=None)
            # A gang or a spread constraint may need several host types at once.
            if not (best := best or self._probe(sandbox, all_types, left, taken)):
                break
            # Add only half of the hosts that the probe suggests, so that the remaining hosts can be of another type.
            served = {_shapes(left[index]) for index in best.placed}
            times = max(1, sum(_shapes(unit) in served for unit in left) // len(best.placed) // 2)
            counts = Counter({type_index: count * times for type_index, count in best.used.items()})
            taken.update(host.name for hosts in self._add(sandbox, counts, taken).values() for host in hosts)
            if not (placed := _placed(sandbox.schedule_what_fits(left))):
                break
            chosen += counts
            left = [unit for index, unit in enumerate(left) if index not in placed]
        return chosen

    def _probe(self, sandbox: Sandbox, types: Collection[int], units: Sequence[Unit], taken: set[str]) -> _Probe | None:
        """Try 1, 2, 4… hosts of each given type until some unit is placed. The sandbox is restored afterwards."""
        count, largest = 1, max(sum(len(request.instances) for request in unit) for unit in units)
        while types and count < 2 * largest:
            added = self._add(sandbox, Counter(dict.fromkeys(types, count)), taken)
            placed = _placed(sandbox.schedule_what_fits(units))
            sandbox.release(itertools.chain(*placed.values()))
            sandbox.ledger.remove([host.name for hosts in added.values() for host in hosts])
            self.report_progress(1)
            if placed:
                return _to_probe(added, units, placed)
            count *= 2
        return None

    def _add(self, sandbox: Sandbox, counts: Counts, taken: Collection[str]) -> dict[int, list[Host]]:
        added: dict[int, list[Host]] = {}
        joining: dict[str, Membership] = {}
        for type_index in sorted(+counts):
            host_type = self.host_types[type_index]
            added[type_index] = list(itertools.islice(host_type.copies(taken), counts[type_index]))
            joining |= {host.name: Membership(aggregates=host_type.aggregates) for host in added[type_index]}
        if added:
            sandbox.ledger.report(Inventory(tuple(itertools.chain(*added.values()))), joining)
            sandbox.place_daemons()
        return added


def _to_probe(added: Mapping[int, Sequence[Host]], units: Sequence[Unit], placed: Mapping[int, list[Placed]]) -> _Probe:
    used_hosts = {each.host for decisions in placed.values() for decision in decisions for each in decision.placements}
    # A new host can help without being used, by adding a domain to a spread constraint.
    used = {type_index: [host for host in hosts if host.name in used_hosts] for type_index, hosts in added.items()}
    used = used if any(used.values()) else {type_index: list(hosts) for type_index, hosts in added.items()}
    demand, supply = Counter[str](), Counter[str]()
    for request in (request for index in placed for request in units[index]):
        demand.update({name: amount * len(request.instances) for name, amount in demand_of(request).items()})
    for host in itertools.chain(*used.values()):
        supply.update(supply_of(host))
    shares = [min(1, demand[name] / amount) for name, amount in (+supply).items()]
    counts = Counter({type_index: len(hosts) for type_index, hosts in used.items() if hosts})
    return _Probe(round(sum(shares) / (len(shares) or 1), 6), placed.keys(), counts)


def _placed(outcomes: Mapping[int, Sequence[Decision]]) -> dict[int, list[Placed]]:
    placed = {index: [each for each in decisions if isinstance(each, Placed)] for index, decisions in outcomes.items()}
    return {index: decisions for index, decisions in placed.items() if decisions}


def _is_no_valid_host(decision: Decision) -> bool:
    return isinstance(decision, Refused) and decision.error is ErrorCode.NO_VALID_HOST


def _shapes(unit: Unit) -> tuple[bytes, ...]:
    return tuple(request.shape for request in unit)
