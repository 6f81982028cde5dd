"""Which hosts to add, so that scheduling some requests in order places them all.

Hosts are chosen greedily, for what is refused. Then the whole is tried from the start, since with the new hosts there
the earlier requests may go elsewhere, and what it turns out not to need is taken away again.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Final, NamedTuple

from shardsched.model.decision import Decision, Placed, Refused
from shardsched.model.errors import ErrorCode
from shardsched.model.inventory import Host, Inventory, Membership
from shardsched.model.request import Request
from shardsched.planning.capacity.host_types import Kind
from shardsched.planning.sandbox import Sandbox
from shardsched.planning.simulation.results import demand_of, supply_of

# A request, or a gang's members.
Unit = Sequence[Request]
# How many hosts of each kind, by its index.
Counts = Counter[int]

_MOST_ROUNDS: Final = 16


class Trial(NamedTuple):
    """A sandbox that has the `added` hosts, by kind, and has then been given the units."""

    sandbox: Sandbox
    added: Mapping[int, Sequence[Host]]
    outcomes: Sequence[Sequence[Decision]]

    @property
    def unplaced(self) -> set[int]:
        return {index for index, decisions in enumerate(self.outcomes) if not isinstance(decisions[0], Placed)}


class _Taste(NamedTuple):
    """What some more hosts did for the refused units: which were `placed`, on which hosts, and how full they got."""

    fullness: float
    placed: Collection[int]
    used: Counts


class Growth:
    """`fresh` gives a sandbox of the fleet as it is, whose hosts' names are `taken`. `tried` is told of each step."""

    def __init__(
        self,
        fresh: Callable[[], AbstractContextManager[Sandbox]],
        kinds: Sequence[Kind],
        taken: Collection[str],
        units: Sequence[Unit],
        tried: Callable[[int], None],
    ) -> None:
        self._fresh, self._kinds, self._taken, self._units, self._tried = fresh, kinds, taken, units, tried

    def needed(self) -> Counts:
        counts: Counts = Counter()
        for attempt in range(_MOST_ROUNDS + 1):
            with self.trial(counts) as trial:
                unplaced = trial.unplaced
                more = self._for_the_refused(trial) if attempt < _MOST_ROUNDS else Counter()
            if not more:
                break
            # Where weighers spread, earlier requests may take each host that is meant for a later one.
            counts.update({kind: count * 2 ** max(0, attempt - 1) for kind, count in more.items()})
        for kind in sorted(counts, key=counts.__getitem__):
            counts[kind] = self._fewest(counts, kind, unplaced)
        return +counts

    @contextmanager
    def trial(self, counts: Counts) -> Iterator[Trial]:
        with self._fresh() as sandbox:
            added = self._add(sandbox, counts, self._taken)
            yield Trial(sandbox, added, sandbox.schedule_all(self._units))
        self._tried(1)

    def _fewest(self, counts: Counts, kind: int, unplaced: set[int]) -> int:
        def will_do(count: int) -> bool:
            with self.trial(Counter({**counts, kind: count})) as trial:
                return trial.unplaced <= unplaced

        most = counts[kind]
        # Most often none is to spare, which one trial shows.
        return bisect.bisect_left(range(most - 1), True, key=will_do) if will_do(most - 1) else most

    def _for_the_refused(self, trial: Trial) -> Counts:
        sandbox, chosen = trial.sandbox, Counter[int]()
        taken = {*self._taken, *(host.name for hosts in trial.added.values() for host in hosts)}
        left = [self._units[index] for index in sorted(trial.unplaced) if _lacks_a_host(trial.outcomes[index][0])]
        useful = list(range(len(self._kinds)))
        while left:
            tastes = {kind: taste for kind in useful if (taste := self._taste(sandbox, [kind], left, taken))}
            useful = list(tastes)
            best = max(tastes.values(), key=lambda taste: (taste.fullness, len(taste.placed)), default=None)
            # A gang or a spread may need several kinds at once.
            if not (best := best or self._taste(sandbox, range(len(self._kinds)), left, taken)):
                break
            # Half of what the rest would take at this rate, so that the last few hosts can be of another kind.
            served = {_shapes(left[index]) for index in best.placed}
            times = max(1, sum(_shapes(unit) in served for unit in left) // len(best.placed) // 2)
            counts = Counter({kind: count * times for kind, count in best.used.items()})
            taken.update(host.name for hosts in self._add(sandbox, counts, taken).values() for host in hosts)
            if not (placed := _placed(sandbox.schedule_what_fits(left))):
                break
            chosen += counts
            left = [unit for index, unit in enumerate(left) if index not in placed]
        return chosen

    def _taste(self, sandbox: Sandbox, kinds: Collection[int], units: Sequence[Unit], taken: set[str]) -> _Taste | None:
        """With the fewest hosts of each of the kinds, by powers of two, that place something. It leaves no trace."""
        count, largest = 1, max(map(_hosts_at_most, units))
        while kinds and count < 2 * largest:
            added = self._add(sandbox, Counter(dict.fromkeys(kinds, count)), taken)
            placed = _placed(sandbox.schedule_what_fits(units))
            sandbox.release(itertools.chain(*placed.values()))
            sandbox.ledger.remove([host.name for hosts in added.values() for host in hosts])
            self._tried(1)
            if placed:
                return _tasted(added, units, placed)
            count *= 2
        return None

    def _add(self, sandbox: Sandbox, counts: Counts, taken: Collection[str]) -> dict[int, list[Host]]:
        added = {
            kind: list(itertools.islice(self._kinds[kind].copies(taken), counts[kind])) for kind in sorted(+counts)
        }
        joining = {
            host.name: Membership(aggregates=self._kinds[kind].aggregates) for kind in added for host in added[kind]
        }
        if added:
            sandbox.ledger.report(Inventory(tuple(itertools.chain(*added.values()))), joining)
            sandbox.place_daemons()
        return added


def _tasted(added: Mapping[int, Sequence[Host]], units: Sequence[Unit], placed: Mapping[int, list[Placed]]) -> _Taste:
    on = {each.host for decisions in placed.values() for decision in decisions for each in decision.placements}
    # A new host can help without being used, as one more domain of a spread.
    used = {kind: [host for host in hosts if host.name in on] for kind, hosts in added.items()}
    used = used if any(used.values()) else {kind: list(hosts) for kind, hosts in added.items()}
    demand, supply = Counter[str](), Counter[str]()
    for request in (request for index in placed for request in units[index]):
        demand.update({name: amount * len(request.instances) for name, amount in demand_of(request).items()})
    for host in itertools.chain(*used.values()):
        supply.update(supply_of(host))
    shares = [min(1, demand[name] / amount) for name, amount in (+supply).items()]
    counts = Counter({kind: len(hosts) for kind, hosts in used.items() if hosts})
    return _Taste(round(sum(shares) / (len(shares) or 1), 6), placed.keys(), counts)


def _placed(outcomes: Mapping[int, Sequence[Decision]]) -> dict[int, list[Placed]]:
    placed = {index: [each for each in decisions if isinstance(each, Placed)] for index, decisions in outcomes.items()}
    return {index: decisions for index, decisions in placed.items() if decisions}


def _lacks_a_host(decision: Decision) -> bool:
    return isinstance(decision, Refused) and decision.error is ErrorCode.NO_VALID_HOST


def _hosts_at_most(unit: Unit) -> int:
    return sum(len(request.instances) for request in unit)


def _shapes(unit: Unit) -> tuple[bytes, ...]:
    return tuple(request.shape for request in unit)
