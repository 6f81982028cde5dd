"""Quotas, which limit what a project may use across all shards."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from shardsched.model.decision import FunnelStep, Refused
from shardsched.model.errors import ErrorCode, quoted
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request

# The limits by project, and then by resource class.
Quotas = Mapping[str, Mapping[str, int]]


def applicable_quotas(quotas: Quotas, requests: Iterable[Request]) -> Quotas:
    if not quotas:
        return {}
    return {project: quotas[project] for request in requests if (project := _charged_project(request)) in quotas}


class QuotaShortfall(NamedTuple):
    """The amounts by which some requests of one project would exceed its quota, and the message that says so."""

    amounts: Mapping[str, int]
    message: str

    def adjusted(self, added: Iterable[Request] = (), removed: Iterable[Request] = ()) -> "QuotaShortfall | None":
        """Return the shortfall after the project gains and loses some instances, or None if no shortfall remains.

        Each request in `added` or `removed` counts as one instance.
        """
        amounts = dict(self.amounts)
        for sign, requests in ((1, added), (-1, removed)):
            for request in requests:
                amounts = {name: missing + sign * request.resources.get(name, 0) for name, missing in amounts.items()}
        remaining = {name: missing for name, missing in amounts.items() if missing > 0}
        return self._replace(amounts=remaining) if remaining else None


class QuotaUsage:
    """The limits and current usage of some projects."""

    def __init__(self, limits: Quotas, used: Mapping[str, Counter[str]]) -> None:
        self.limits, self.used = limits, used
        self._projects_with_preemptors: set[str] = set()

    def copy(self) -> "QuotaUsage":
        return QuotaUsage(self.limits, {project: Counter(amounts) for project, amounts in self.used.items()})

    def rows(self) -> list[tuple[str, str, int, int]]:
        """Return the project, resource class, usage and limit of each quota."""
        return [
            (project, name, self.used[project][name], limit)
            for project in sorted(self.limits)
            for name, limit in self.limits[project].items()
        ]

    def find_excess(self, requests: Iterable[Request]) -> str | None:
        """Return a message if placing all of the requests would exceed a quota."""
        if not self.limits:
            return None
        for project, demand in self._requested_amounts(requests).items():
            for name, limit in self.limits[project].items():
                if demand[name] and (used := self.used[project][name]) + demand[name] > limit:
                    usage = f"the project {quoted(project)} holds {used} {name} of its quota of {limit}"
                    has_preemptors = project in self._projects_with_preemptors
                    reserved = " (including the quota reserved for its preemptors)" if has_preemptors else ""
                    return f"{usage}{reserved}, and this needs {demand[name]} more"
        return None

    def find_shortfall(self, requests: Sequence[Request]) -> QuotaShortfall | None:
        """Return by how much the requests would exceed a quota. They must belong to one project."""
        if not (message := self.find_excess(requests)):
            return None
        [(project, demand)] = self._requested_amounts(requests).items()
        totals, limits = self.used[project] + demand, self.limits[project]
        amounts = {
            name: totals[name] - limit for name, limit in limits.items() if demand[name] and totals[name] > limit
        }
        return QuotaShortfall(amounts, message)

    def exceeds_limit_alone(self, requests: Sequence[Request]) -> bool:
        """Return whether the requests would exceed a quota even if their project had no instances."""
        demands = self._requested_amounts(requests).items()
        return any(demand[name] > limit for project, demand in demands for name, limit in self.limits[project].items())

    def would_take_quota_from(self, requests: Iterable[Request], others: Iterable[Request]) -> bool:
        """Return whether `others` would exceed a project's limit on a resource class that `requests` also need."""
        demands = self._requested_amounts(requests)
        return any(
            demands[project][name] and other_demand[name] and self.used[project][name] + other_demand[name] > limit
            for project, other_demand in self._requested_amounts(others).items()
            if project in demands
            for name, limit in self.limits[project].items()
        )

    def spend(self, requests: Iterable[Request]) -> None:
        """Add all instances of these requests to their projects' usage."""
        if self.limits:
            for project, demand in self._requested_amounts(requests).items():
                self.used[project].update(demand)

    def reserve(self, preemptors: Sequence[Request]) -> None:
        """Add preemptors to the usage while they wait to be placed, so that no other request takes their quota."""
        self.spend(preemptors)
        self._projects_with_preemptors.update(map(_charged_project, preemptors))

    def free(self, requests: Iterable[Request]) -> None:
        """Stop counting one instance of each of these requests."""
        for request in requests:
            if (project := _charged_project(request)) in self.limits:
                self.used[project].subtract(request.resources)

    def _requested_amounts(self, requests: Iterable[Request]) -> dict[str, Counter[str]]:
        demands: dict[str, Counter[str]] = {}
        for request in requests:
            if (project := _charged_project(request)) in self.limits:
                # A resize needs quota only for the amounts by which the instance grows.
                per_instance = request.change.growth if request.change else request.resources
                amounts = {name: amount * len(request.instances) for name, amount in per_instance.items()}
                demands.setdefault(project, Counter()).update(amounts)
        return demands


def quota_refusal(shard: str, host_count: int, message: str) -> Refused:
    funnel = FunnelStep("shard", host_count), FunnelStep("quota", 0)  # The host count after each filter.
    return Refused(shard=shard, error=ErrorCode.OVER_QUOTA, message=message, funnel=funnel)


def _charged_project(request: Request) -> str:
    """Return the project whose quota applies, or '' if none does."""
    return "" if Waiver.QUOTA in request.waivers else request.project or ""
