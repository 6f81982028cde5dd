"""Tests whether a gang would fit once a set of victims has left, and reduces the set to the victims that must leave.

A gang is a set of requests that are placed together or not at all. A victim is an `Occupant` to preempt: an instance,
or all instances of a placed gang. To "spare" a victim is to let it keep running.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from shardsched.engine.queue.backtracking import Backtracking, has_capacity
from shardsched.engine.queue.gang_planner import GangFailure, GangPlanner
from shardsched.engine.queue.occupancy import Occupant
from shardsched.engine.queue.preemption_dry_run import PreemptionDryRun
from shardsched.engine.queue.victims import VictimChoice
from shardsched.model.hosts.plan import Plan
from shardsched.model.requests.request import Request

# One unit of work is the time of one search, which finds a host for one instance.
# This many changes to the host table count as one unit.
_CHANGES_PER_SEARCH = 25
# Looking through this many victims counts as one unit.
_VICTIMS_SCANNED_PER_SEARCH = 1000
# Finding one gang's victims may take `_MAX_WORK` units, plus the work of planning the gang `_MAX_WHOLE_PLANS` times.
_MAX_WORK = 3000
_MAX_WHOLE_PLANS = 20


class WorkLimitReached(Exception):
    """Raised when finding a gang's victims has used all the allowed units of work."""


class VictimTrials:
    """Tries to place the gang as if a set of victims had left. `dry_run` must not have removed anything yet.

    `quota_shortfall` has the amounts by which the gang exceeds its quota. A victim reduces the shortfall only if it
    belongs to the gang's project.
    """

    def __init__(
        self,
        planner: GangPlanner,
        dry_run: PreemptionDryRun,
        requests: Sequence[Request],
        quota_shortfall: Mapping[str, int],
    ) -> None:
        self.planner, self.requests, self.quota_shortfall = planner, requests, quota_shortfall
        self.instance_count = sum(len(request.instances) for request in requests)
        self.work = 0.0
        self.is_cut_off = False  # True once a trial has failed without trying every placement.
        self._dry_run, self._removed = dry_run, set[Occupant]()
        self._max_work: float = _MAX_WORK + _MAX_WHOLE_PLANS * self.instance_count

    def spend(self, work: float) -> None:
        self.work += work
        if self.work > self._max_work:
            raise WorkLimitReached

    def try_without(self, victims: Collection[Occupant]) -> VictimChoice | None:
        """Return the gang's plans and the victims, if the gang fits once the victims leave. Raises WorkLimitReached."""
        self.spend(1 + len(victims) / _VICTIMS_SCANNED_PER_SEARCH)
        if not self.frees_enough_quota(victims):
            return None
        self.remove_only(victims)
        if (plans := self._place()) is None:
            return None
        self.planner.withdraw(plans)
        return VictimChoice(plans, list(victims))

    def frees_enough_quota(self, victims: Iterable[Occupant]) -> bool:
        _, still_missing = self.take_for_quota(victims)
        return all(amount <= 0 for amount in still_missing.values())

    def take_for_quota(self, occupants: Iterable[Occupant]) -> tuple[list[Occupant], dict[str, int]]:
        """Take occupants in order until they cover `quota_shortfall`. Return them, and the amounts still missing."""
        taken, missing = [], dict(self.quota_shortfall)
        for occupant in occupants:
            if not (short_classes := [name for name, amount in missing.items() if amount > 0]):
                break
            requests = [placed.request for placed in occupant.instances]
            if requests[0].project == self.requests[0].project:
                freed = {name: sum(request.resources.get(name, 0) for request in requests) for name in short_classes}
                missing |= {name: missing[name] - amount for name, amount in freed.items()}
                taken += [occupant] if any(freed.values()) else []
        return taken, missing

    def remove_only(self, victims: Iterable[Occupant]) -> None:
        """Remove exactly these occupants from the host table, and restore every other occupant."""
        to_remove = set(victims)
        restored, removed = self._removed - to_remove, to_remove - self._removed
        self._dry_run.restore(placed for occupant in restored for placed in occupant.instances)
        self._dry_run.remove(placed for occupant in removed for placed in occupant.instances)
        self._removed = to_remove
        work = (len(restored) + len(removed)) / _CHANGES_PER_SEARCH
        self.work += work
        # A trial in a large shard removes more occupants. The limit grows too, so that such a shard still gets enough
        # trials.
        self._max_work += work / 2

    def spare_in_bulk(self, choice: VictimChoice) -> VictimChoice:
        """Drop most of the unnecessary victims from a large set, using few trials. Raises WorkLimitReached."""
        # Try to spare a whole batch at once. If the gang then does not fit, try each half of the batch.
        batches = [self._not_needed_for_capacity(choice)]
        while batches:
            spared = set(batch := batches.pop())
            if smaller_choice := self.try_without([victim for victim in choice.victims if victim not in spared]):
                choice = smaller_choice
            elif middle := len(batch) // 2:
                batches += [batch[middle:], batch[:middle]]
        return choice

    def spare_each(self, choice: VictimChoice) -> VictimChoice:
        """Spare victims one at a time, until every remaining victim must leave or the work limit is reached."""
        if self.instance_count * len(choice.victims) > _MAX_WORK:
            return choice
        self._max_work = self.work + _MAX_WORK
        untried = _in_sparing_order(choice)
        try:
            while untried:
                spared = untried.pop(0)
                if smaller_choice := self.try_without([victim for victim in choice.victims if victim is not spared]):
                    # Start again. With affinity or spread rules, sparing one victim may let others be spared too.
                    choice, untried = smaller_choice, _in_sparing_order(smaller_choice)
        except WorkLimitReached:
            pass
        return choice

    def _place(self) -> list[Plan] | None:
        if not has_capacity(self.planner, self.requests, self.planner.hosts.free):
            return None
        if self.instance_count > 1:
            self.work += self.instance_count
            if not isinstance(outcome := self.planner.place(self.requests), GangFailure):
                return outcome
        search = Backtracking(self.planner, self.requests)
        plans = search.place()
        self.work += search.steps
        self.is_cut_off |= search.is_cut_off
        return plans

    def _not_needed_for_capacity(self, choice: VictimChoice) -> list[Occupant]:
        """Return the victims whose capacity the plans do not need. The best victim to spare comes first."""
        self.remove_only(choice.victims)
        hosts = self.planner.hosts
        slack: dict[tuple[int, str], float] = {}  # What stays free after the plans, by node id and resource class.
        for plan in choice.plans:
            for selection in plan.selections:
                for name, amount in plan.request.resources.items():
                    key = selection.node.id, name
                    slack[key] = slack.get(key, hosts.free(name)[hosts.row_of(selection.node)]) - amount
        not_needed = []
        for victim in _in_sparing_order(choice):
            victim_usage: Counter[tuple[int, str]] = Counter()
            for placed in victim.instances:
                for name, amount in placed.request.resources.items():
                    if (placed.node_id, name) in slack:
                        victim_usage[placed.node_id, name] += amount
            if all(amount <= slack[key] for key, amount in victim_usage.items()):
                slack |= {key: slack[key] - amount for key, amount in victim_usage.items()}
                not_needed.append(victim)
        return not_needed


def _in_sparing_order(choice: VictimChoice) -> list[Occupant]:
    """Sort the victims so that the best victim to spare comes first.

    The highest priority comes first. Ties go to a victim outside the planned nodes, then to the victim with the most
    instances, and then to the victim with the smallest instances.
    """
    planned = {selection.node.id for plan in choice.plans for selection in plan.selections}

    def rank(victim: Occupant) -> tuple[float, bool, int, int]:
        is_on_planned_node = any(placed.node_id in planned for placed in victim.instances)
        size = sum(victim.instances[0].request.resources.values())
        return -victim.level, is_on_planned_node, -len(victim.instances), size

    return sorted(choice.victims, key=rank)
