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
from shardsched.model.hosts.inventory import Host, HostMembership, Inventory
from shardsched.model.requests.request import Request
from shardsched.planning.capacity.host_bounds import AddedHostsLowerBound
from shardsched.planning.capacity.host_types import HostType
from shardsched.planning.capacity.new_hardware import NewHardware
from shardsched.planning.sandbox import Sandbox
from shardsched.planning.simulation.results import demand_of, supply_of

# A unit is one request, or all the requests of a gang. It is placed completely or not at all.
Unit = Sequence[Request]
# The number of hosts of each type, keyed by the type's index.
Counts = Counter[int]

_MAX_ROUNDS: Final = 16


class ScaleUpTrial(NamedTuple):
    """The result of scheduling all requests in a sandbox (a private copy of the fleet) with extra hosts."""

    sandbox: Sandbox
    added_hosts: Mapping[int, Sequence[Host]]  # The extra hosts, by the index of their type.
    outcomes: Sequence[Sequence[Decision]]  # The decisions for each unit.

    @property
    def unplaced(self) -> set[int]:
        """The indexes of the units that were not placed."""
        return {index for index, decisions in enumerate(self.outcomes) if not isinstance(decisions[0], Placed)}


class _Probe(NamedTuple):
    """The effect of temporarily adding a few hosts."""

    utilization: float  # The mean utilization of the `used_hosts`.
    placed_indexes: Collection[int]  # The units that could be placed.
    used_hosts: Counts  # The added hosts that the placed units needed.


@dataclass
class ScaleUpPlanner:
    """Finds how many hosts of each type the `units` need, by scheduling the units on copies of the fleet."""

    open_sandbox: Callable[[], AbstractContextManager[Sandbox]]  # Opens a fresh copy of the fleet.
    host_types: Sequence[HostType]
    existing_names: Collection[str]  # The fleet's host names, which new hosts must not reuse.
    units: Sequence[Unit]
    report_progress: Callable[[int], None]

    def hosts_to_add(self) -> Counts:
        counts: Counts = Counter()
        for round_index in range(_MAX_ROUNDS + 1):
            with self.trial(counts) as trial:
                unplaced = trial.unplaced
                missing = self._hosts_for_refused(trial) if round_index < _MAX_ROUNDS else Counter()
            if not missing:
                break
            # From the third round on, add 2, 4, 8… times the missing hosts, because a spreading weigher can give the
            # new hosts to earlier requests and leave the refused ones without room again.
            factor = 2 ** max(0, round_index - 1)
            counts.update({type_index: count * factor for type_index, count in missing.items()})
        for type_index in sorted(counts, key=counts.__getitem__):
            counts[type_index] = self._minimum_count(counts, type_index, unplaced)
        return +counts  # The unary plus drops the types whose count is 0.

    @contextmanager
    def trial(self, counts: Counts) -> Iterator[ScaleUpTrial]:
        """Add these hosts to a fresh copy of the fleet, and schedule all units there."""
        with self.open_sandbox() as sandbox:
            added = self._add_hosts(sandbox, counts, self.existing_names)
            yield ScaleUpTrial(sandbox, added, sandbox.schedule_all(self.units))
        self.report_progress(1)

    def _minimum_count(self, counts: Counts, type_index: int, unplaced: set[int]) -> int:
        """Return the fewest hosts of one type that are needed to place all units except those in `unplaced`."""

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
        """Return a lower bound for `_minimum_count`, calculated without scheduling."""
        requests = (request for index, unit in enumerate(self.units) if index not in unplaced for request in unit)
        with self.open_sandbox() as sandbox:
            added = [host.name for host in self._add_hosts(sandbox, counts, self.existing_names)[type_index]]
            return int(min(AddedHostsLowerBound(sandbox, added, len(added)).fewest_copies(requests), len(added)))

    def _hosts_for_refused(self, trial: ScaleUpTrial) -> Counts:
        """Greedily add hosts to the trial's sandbox until the refused units fit or no type helps.

        Return how many hosts of each type to add.
        """
        sandbox = trial.sandbox
        hosts_to_add: Counts = Counter()
        taken_names = {*self.existing_names, *(host.name for hosts in trial.added_hosts.values() for host in hosts)}
        refused = [self.units[index] for index in sorted(trial.unplaced) if _is_no_valid_host(trial.outcomes[index][0])]
        useful_types = all_types = list(range(len(self.host_types)))
        while refused:
            probes = {
                index: probe for index in useful_types if (probe := self._probe(sandbox, [index], refused, taken_names))
            }
            useful_types = list(probes)
            best = max(probes.values(), key=lambda probe: (probe.utilization, len(probe.placed_indexes)), default=None)
            # A gang or a spread constraint may need several host types at once.
            if not (best := best or self._probe(sandbox, all_types, refused, taken_names)):
                break
            # Other refused units may be identical to the units that the probe placed. Estimate how many hosts all the
            # identical units need. Add only half that many, so that the next iteration can choose another type.
            placed_keys = {_unit_key(refused[index]) for index in best.placed_indexes}
            identical_units = sum(_unit_key(unit) in placed_keys for unit in refused)
            scale = max(1, identical_units // len(best.placed_indexes) // 2)
            counts = Counter({type_index: count * scale for type_index, count in best.used_hosts.items()})
            taken_names.update(
                host.name for hosts in self._add_hosts(sandbox, counts, taken_names).values() for host in hosts
            )
            if not (placed := _placed_decisions(sandbox.schedule_what_fits(refused))):
                break
            hosts_to_add += counts
            refused = [unit for index, unit in enumerate(refused) if index not in placed]
        return hosts_to_add

    def _probe(
        self, sandbox: Sandbox, types: Collection[int], units: Sequence[Unit], taken_names: set[str]
    ) -> _Probe | None:
        """Try 1, 2, 4… hosts of each given type until some unit is placed. The sandbox is restored afterwards."""
        largest_unit = max(sum(len(request.instances) for request in unit) for unit in units)
        hosts_per_type, lower_bound = 1, 0.0
        while types and hosts_per_type < 2 * largest_unit:
            added = self._add_hosts(sandbox, Counter(dict.fromkeys(types, hosts_per_type)), taken_names)
            names = [host.name for hosts in added.values() for host in hosts]
            placed = _placed_decisions(sandbox.schedule_what_fits(units))
            if not placed and hosts_per_type == 1 and largest_unit > 1:
                # Find a lower bound on the hosts per type that are needed to place even one unit. Units with equal
                # instance counts and shapes are checked once. A shape is a request without its id and instance names.
                distinct_units = {
                    tuple((member.shape, len(member.instances)) for member in unit): unit for unit in units
                }
                lower_bound = min(
                    map(AddedHostsLowerBound(sandbox, names, hosts_per_type).fewest_copies, distinct_units.values())
                )
            sandbox.release(itertools.chain(*placed.values()))
            sandbox.ledger.remove(names)
            self.report_progress(1)
            if placed:
                return _summarize_probe(added, units, placed)
            # Skip the counts that are too small for any unit.
            hosts_per_type = max(2 * hosts_per_type, int(min(lower_bound, 2 * largest_unit)))
        return None

    def _add_hosts(self, sandbox: Sandbox, counts: Counts, taken_names: Collection[str]) -> dict[int, list[Host]]:
        """Add new hosts to the sandbox, and return them by the index of their type."""
        added: dict[int, list[Host]] = {}
        memberships: dict[str, HostMembership] = {}
        for type_index in sorted(+counts):
            host_type = self.host_types[type_index]
            added[type_index] = list(itertools.islice(host_type.copies(taken_names), counts[type_index]))
            memberships |= {host.name: HostMembership(aggregates=host_type.aggregates) for host in added[type_index]}
        if added:
            sandbox.ledger.apply_inventory_report(Inventory(tuple(itertools.chain(*added.values()))), memberships)
            for type_index, hosts in added.items():
                if (hardware := self.host_types[type_index].hardware) != NewHardware():
                    sandbox.database.add_hardware(
                        [host.name for host in hosts], hardware.children, hardware.report_with
                    )
            sandbox.place_daemons()
        return added


def _summarize_probe(
    added: Mapping[int, Sequence[Host]], units: Sequence[Unit], placed: Mapping[int, list[Placed]]
) -> _Probe:
    decisions = itertools.chain(*placed.values())
    used_names = {placement.host for decision in decisions for placement in decision.placements}
    used_by_type = {
        type_index: [host for host in hosts if host.name in used_names] for type_index, hosts in added.items()
    }
    if not any(used_by_type.values()):
        # A new host can help even if nothing is placed on it, because it can add a topology domain for a spread
        # constraint. So count every added host as needed.
        used_by_type = {type_index: list(hosts) for type_index, hosts in added.items()}
    demand, supply = Counter[str](), Counter[str]()
    for request in (request for index in placed for request in units[index]):
        demand.update({name: amount * len(request.instances) for name, amount in demand_of(request).items()})
    for host in itertools.chain(*used_by_type.values()):
        supply.update(supply_of(host))
    utilizations = [min(1, demand[name] / amount) for name, amount in (+supply).items()]
    counts = Counter({type_index: len(hosts) for type_index, hosts in used_by_type.items() if hosts})
    return _Probe(round(sum(utilizations) / (len(utilizations) or 1), 6), placed.keys(), counts)


def _placed_decisions(outcomes: Mapping[int, Sequence[Decision]]) -> dict[int, list[Placed]]:
    placed: dict[int, list[Placed]] = {}
    for index, decisions in outcomes.items():
        if successes := [decision for decision in decisions if isinstance(decision, Placed)]:
            placed[index] = successes
    return placed


def _is_no_valid_host(decision: Decision) -> bool:
    return isinstance(decision, Refused) and decision.error is ErrorCode.NO_VALID_HOST


def _unit_key(unit: Unit) -> tuple[bytes, ...]:
    """Return a key that is equal for units whose requests differ only in their ids and instance names."""
    return tuple(request.shape for request in unit)
