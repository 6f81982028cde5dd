"""Quotas: the most that a project may hold, in all shards together."""

from collections import Counter
from collections.abc import Iterable, Mapping

from shardsched.model.decision import FunnelStep, Refused
from shardsched.model.errors import ErrorCode, quoted
from shardsched.model.request import Request

# By project, then by resource class.
Quotas = Mapping[str, Mapping[str, int]]


def binding(quotas: Quotas, requests: Iterable[Request]) -> Quotas:
    """Those of the quotas that limit any of the requests."""
    if not quotas:
        return {}
    return {project: quotas[project] for request in requests if (project := _payer(request)) in quotas}


class QuotaUsage:
    """Some projects' limits, and what each holds."""

    def __init__(self, limits: Quotas, used: Mapping[str, Counter[str]]) -> None:
        self.limits, self.used = limits, used

    def rows(self) -> list[tuple[str, str, int, int]]:
        """For each limit: its project, its class, what is held, and the limit."""
        return [
            (project, name, self.used[project][name], limit)
            for project in sorted(self.limits)
            for name, limit in self.limits[project].items()
        ]

    def objection(self, requests: Iterable[Request]) -> str | None:
        """Why the requests may not all be placed, if they may not."""
        if not self.limits:
            return None
        for project, wanted in self._wanted(requests).items():
            for name, limit in self.limits[project].items():
                if wanted[name] and (used := self.used[project][name]) + wanted[name] > limit:
                    return (
                        f"the project {quoted(project)} holds {used} {name} of its quota of {limit}, "
                        f"and this needs {wanted[name]} more"
                    )
        return None

    def shares_a_limit(self, requests: Iterable[Request], others: Iterable[Request]) -> bool:
        """Whether the requests take some of a class that the others are short of."""
        taken = self._wanted(requests)
        return any(
            project in taken
            and taken[project][name]
            and wanted[name]
            and self.used[project][name] + wanted[name] > limit
            for project, wanted in self._wanted(others).items()
            for name, limit in self.limits[project].items()
        )

    def spend(self, requests: Iterable[Request]) -> None:
        if self.limits:
            for project, wanted in self._wanted(requests).items():
                self.used[project].update(wanted)

    def _wanted(self, requests: Iterable[Request]) -> dict[str, Counter[str]]:
        wanted: dict[str, Counter[str]] = {}
        for request in requests:
            if (project := _payer(request)) in self.limits:
                each = request.change.growth if request.change else request.resources
                amounts = {name: amount * len(request.instances) for name, amount in each.items()}
                wanted.setdefault(project, Counter()).update(amounts)
        return wanted


def over_quota(shard: str, hosts: int, objection: str) -> Refused:
    funnel = FunnelStep("shard", hosts), FunnelStep("quota", 0)
    return Refused(shard=shard, error=ErrorCode.OVER_QUOTA, message=objection, funnel=funnel)


def _payer(request: Request) -> str:
    """No project is named ''. A request with terms comes from a system that has quotas of its own."""
    return "" if request.terms else request.project or ""
