"""Computes how many more instances may be preempted or moved under each budget (like a PodDisruptionBudget)."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardsched.model.requests.request import DisruptionBudget, Request


class DisruptionStatus(NamedTuple):
    """The state of one budget's members (the instances that name the budget), counted across all shards."""

    # Members may state different limits under one budget name. The strictest limit applies.
    limits: frozenset[DisruptionBudget]
    members: int
    leaving: int = 0  # The members that are being preempted or moved.
    missing: int = 0  # The recently preempted members that have not been replaced.

    @property
    def disruptions_allowed(self) -> int:
        """The number of further members that may be disrupted now."""
        available, unavailable = self.members - self.leaving, self.leaving + self.missing
        bounds = [available - limit.min_available for limit in self.limits]
        bounds += [limit.max_unavailable - unavailable for limit in self.limits if limit.max_unavailable is not None]
        return max(0, min(bounds, default=available))


class DisruptionsAllowed:
    """Tracks what is left of each budget while disruptions are planned.

    In each method, `disrupted` has one entry for each disrupted instance: that instance's request.
    """

    def __init__(self, statuses: Mapping[str, DisruptionStatus]) -> None:
        """`statuses` is keyed by `Request.budget_key`."""
        self._remaining = {key: status.disruptions_allowed for key, status in statuses.items()}

    def broken_by(self, disrupted: Iterable[Request]) -> DisruptionBudget | None:
        """Return a budget that does not allow all of these disruptions together, if there is one."""
        disruptions: Counter[str] = Counter()
        for request in disrupted:
            if key := request.budget_key:
                disruptions[key] += 1
                if disruptions[key] > self._remaining.get(key, 0):
                    return request.disruption_budget
        return None

    def spend(self, disrupted: Iterable[Request], count: int = 1) -> None:
        """Subtract these disruptions from their budgets. With a negative `count`, add to the budgets instead."""
        for request in disrupted:
            if key := request.budget_key:
                self._remaining[key] = self._remaining.get(key, 0) - count
