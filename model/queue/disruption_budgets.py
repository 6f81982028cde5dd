"""What disruption budgets still allow. Preemption and rebalancing both ask."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardsched.model.request import DisruptionBudget, Request


class DisruptionStatus(NamedTuple):
    """A budget's instances in every shard.

    `leaving` of the `members` are announced as victims, or are moving. `missing` counts those that were lately
    preempted and have not been replaced. `stated` has each rule that some member states, and the strictest holds.
    """

    stated: frozenset[DisruptionBudget]
    members: int
    leaving: int = 0
    missing: int = 0

    @property
    def allowed(self) -> int:
        """How many more members may be disrupted now."""
        available = self.members - self.leaving
        bounds = [available - rule.min_available for rule in self.stated]
        bounds += [
            rule.max_unavailable - self.leaving - self.missing
            for rule in self.stated
            if rule.max_unavailable is not None
        ]
        return max(0, min(bounds, default=available))


class DisruptionsAllowed:
    """A tally over a plan of disruptions. Each method takes the request of each instance, once for each instance."""

    def __init__(self, standings: Mapping[str, DisruptionStatus]) -> None:
        """`standings` go by `Request.budget_key`."""
        self._left = {key: standing.allowed for key, standing in standings.items()}

    def broken_by(self, disrupted: Iterable[Request]) -> DisruptionBudget | None:
        """A budget that does not allow all of these together, if there is one."""
        wanted: Counter[str] = Counter()
        for request in disrupted:
            if key := request.budget_key:
                wanted[key] += 1
                if wanted[key] > self._left.get(key, 0):
                    return request.disruption_budget
        return None

    def spend(self, disrupted: Iterable[Request], count: int = 1) -> None:
        """A negative count gives them back."""
        for request in disrupted:
            if key := request.budget_key:
                self._left[key] = self._left.get(key, 0) - count
