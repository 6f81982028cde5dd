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
from shardsched.model.hosts.inventory import Host, Inventory, Membership
from shardsched.model.requests.request import Request
from shardsched.planning.capacity.host_bounds import HostBounds
from shardsched.planning.capacity.host_types import HostType
from shardsched.planning.capacity.new_hardware import NewHardware
from shardsched.planning.sandbox import Sandbox
from shardsched.planning.simulation.results import demand_of, supply_of

# One request, or all members of a gang.
Unit = Sequence[Request]
# The number of hosts of each type, keyed by the type's index.
Counts = Counter[int]

_MAX_ROUNDS: Final = 16


class Trial(NamedTuple):
    """The result of scheduling all requests in a sandbox with extra hosts."""

    sandbox: Sandbox
    added_hosts: Mapping[int, Sequence[Host]]  # The extra hosts, by the index of their type.
    outcomes: Sequence[Sequence[Decision]]

    @property
    def unplaced(self) -> set[int]:
        return {index for index, decisions in enumerate(self.outcomes) if not isinstance(decisions[0], Placed)}


class _Probe(NamedTuple):
    """The effect of temporarily adding a few hosts."""

    utilization: float  # The mean utilization of the `used_hosts`.
    placed_indexes: Collection[int]  # The units that could be placed.
    used_hosts: Counts


@dataclass
class ScaleUpPlanner:
    open_sandbox: Callable[[], AbstractContextManager[Sandbox]]  # Opens a fresh copy of the fleet.
    host_types: Sequence[HostType]
    existing_names: Collection[str]  # The fleet's host names, which new hosts must not reuse.
    units: Sequence[Unit]
    report_progress: Callable[[int], None]

    def hosts_to_add(self) -> Counts:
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
            added = self._add(sandbox, counts, self.existing_names)
            yield Trial(sandbox, added, sandbox.schedule_all(self.units))
        self.report_progress(1)

    def _minimum_count(self, counts: Counts, type_index: int, unplaced: set[int]) -> int:
        def is_enough(count: int) -> bool:
            with self.trial(Counter({**counts, type_index: count})) as trial:
                return trial.unplaced <= unplaced

        most, fewest = counts[type_index], self._lower_bound(counts, type_index, unplaced)
        # Usually either no host can be removed, or the lower bound is enough. Each of these cases takes one trial to
        # check, so they come before the binary search.
        if fewest >= most or not is_enough(most - 1):
            return most
        if fewest == most - 1 or is_enough(fewest):
            return fewest
        return bisect.bisect_left(range(most - 1), True, lo=fewest + 1, key=is_enough)

    def _lower_bound(self, counts: Counts, type_index: int, unplaced: set[int]) -> int:
        requests = (request for index, unit in enumerate(self.units) if index not in unplaced for request in unit)
        with self.open_sandbox() as sandbox:
            added = [host.name for host in self._add(sandbox, counts, self.existing_names)[type_index]]
            return int(min(HostBounds(sandbox, added, len(added)).fewest_copies(requests), len(added)))

    def _hosts_for_refused(self, trial: Trial) -> Counts:
        sandbox = trial.sandbox
        hosts_to_add: Counts = Counter()
        taken = {*self.existing_names, *(host.name for hosts in trial.added_hosts.values() for host in hosts)}
        refused = [self.units[index] for index in sorted(trial.unplaced) if _is_no_valid_host(trial.outcomes[index][0])]
        useful_types = all_types = list(range(len(self.host_types)))
        while refused:
            probes = {
                index: probe for index in useful_types if (probe := self._probe(sandbox, [index], refused, taken))
            }
            useful_types = list(probes)
            best = max(probes.values(), key=lambda probe: (probe.utilization, len(probe.placed_indexes)), default=None)
            # A gang or a spread constraint may need several host types at once.
            if not (best := best or self._probe(sandbox, all_types, refused, taken)):
                break
            # Scale the probe up to all refused units that are identical to the units it placed. Add only half of that
            # many hosts, so that the remaining hosts can be of another type.
            placed_shapes = {_shapes(refused[index]) for index in best.placed_indexes}
            times = max(1, sum(_shapes(unit) in placed_shapes for unit in refused) // len(best.placed_indexes) // 2)
            counts = Counter({type_index: count * times for type_index, count in best.used_hosts.items()})
            taken.update(host.name for hosts in self._add(sandbox, counts, taken).values() for host in hosts)
            if not (placed := _placed(sandbox.schedule_what_fits(refused))):
                break
            hosts_to_add += counts
            refused = [unit for index, unit in enumerate(refused) if index not in placed]
        return hosts_to_add

    def _probe(self, sandbox: Sandbox, types: Collection[int], units: Sequence[Unit], taken: set[str]) -> _Probe | None:
        """Try 1, 2, 4… hosts of each given type until some unit is placed. The sandbox is restored afterwards."""
        largest_unit = max(sum(len(request.instances) for request in unit) for unit in units)
        count, fewest = 1, 0.0
        while types and count < 2 * largest_unit:
            added = self._add(sandbox, Counter(dict.fromkeys(types, count)), taken)
            names = [host.name for hosts in added.values() for host in hosts]
            placed = _placed(sandbox.schedule_what_fits(units))
            if not placed and count == 1 < largest_unit:
                distinct = {tuple((it.shape, len(it.instances)) for it in unit): unit for unit in units}
                fewest = min(map(HostBounds(sandbox, names, count).fewest_copies, distinct.values()))
            sandbox.release(itertools.chain(*placed.values()))
            sandbox.ledger.remove(names)
            self.report_progress(1)
            if placed:
                return _to_probe(added, units, placed)
            # Skip the counts that are too small for any unit.
            count = max(2 * count, int(min(fewest, 2 * largest_unit)))
        return None

    def _add(self, sandbox: Sandbox, counts: Counts, taken_names: Collection[str]) -> dict[int, list[Host]]:
        added: dict[int, list[Host]] = {}
        memberships: dict[str, Membership] = {}
        for type_index in sorted(+counts):
            host_type = self.host_types[type_index]
            added[type_index] = list(itertools.islice(host_type.copies(taken_names), counts[type_index]))
            memberships |= {host.name: Membership(aggregates=host_type.aggregates) for host in added[type_index]}
        if added:
            sandbox.ledger.report(Inventory(tuple(itertools.chain(*added.values()))), memberships)
            for type_index, hosts in added.items():
                if (hardware := self.host_types[type_index].hardware) != NewHardware():
                    sandbox.database.add_hardware(
                        [host.name for host in hosts], hardware.children, hardware.report_with
                    )
            sandbox.place_daemons()
        return added


def _to_probe(added: Mapping[int, Sequence[Host]], units: Sequence[Unit], placed: Mapping[int, list[Placed]]) -> _Probe:
    decisions = itertools.chain(*placed.values())
    used_hosts = {placement.host for decision in decisions for placement in decision.placements}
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
    placed: dict[int, list[Placed]] = {}
    for index, decisions in outcomes.items():
        if successes := [decision for decision in decisions if isinstance(decision, Placed)]:
            placed[index] = successes
    return placed


def _is_no_valid_host(decision: Decision) -> bool:
    return isinstance(decision, Refused) and decision.error is ErrorCode.NO_VALID_HOST


def _shapes(unit: Unit) -> tuple[bytes, ...]:
    return tuple(request.shape for request in unit)
