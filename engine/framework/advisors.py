"""Deciding with slow advisors, without waiting for them.

A host that they have not been asked about passes nothing. So a first search fails, and names the hosts that only
lacked their word; the worker asks, away from its deciding thread, and searches again with the answers.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from shardsched.engine.framework.extension_points import Advice, Advisor
from shardsched.engine.framework.plugins import Filter, Weigher
from shardsched.engine.framework.profile import name_of, run
from shardsched.engine.table.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import PluginFailed
from shardsched.model.fleet import Node
from shardsched.model.request import Request

_REASONS_SHOWN = 3


@dataclass
class AdvisorResult:
    """All that one advisor has said about one request, by host."""

    passed: set[str] = field(default_factory=set)
    rejected: dict[str, str] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)


# By the advisor's name.
AdvisorResults = dict[str, AdvisorResult]


@dataclass(frozen=True)
class AdviceRequest:
    advisor: Advisor
    request: Request
    nodes: tuple[Node, ...]

    def ask(self, counsel: AdvisorResults | None) -> AdvisorResults:
        """Adds the answer to the counsel. It touches no table, so any thread may. Raises PluginFailed."""
        counsel = counsel or {}
        name = name_of(self.advisor)
        advice = run(self.advisor, self.advisor.advise, self.request, self.nodes, gives=Advice)
        if not all(_is_finite(score) for score in advice.scores.values()):
            raise PluginFailed.blaming(name, ValueError("advise() must give finite scores"))
        heard = counsel.setdefault(name, AdvisorResult())
        heard.passed.update(node.host for node in self.nodes if node.host not in advice.rejected)
        heard.rejected.update(advice.rejected)
        heard.scores.update(advice.scores)
        return counsel


class AdviceNeeded(Exception):
    """The search cannot go on until the question is answered. The table is as it was."""

    def __init__(self, question: AdviceRequest) -> None:
        self.question = question


class AdviceFilter(Filter, Weigher):
    """One advisor's word so far, as the last filter and one more weigher."""

    def __init__(self, advisor: Advisor, counsel: AdvisorResults, hosts: HostTable) -> None:
        self._advisor = advisor
        self._heard = heard = counsel.get(self.name) or AdvisorResult()
        self._passed = hosts.named(heard.passed)
        self._unasked = ~(self._passed | hosts.named(heard.rejected))
        self.scores = np.array([heard.scores.get(node.host, 0.0) for node in hosts.nodes]) if heard.scores else None

    @property
    def name(self) -> str:
        return name_of(self._advisor)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return self._passed

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        counts = Counter(self._heard.rejected.get(hosts.nodes[row].host, "") for row in left.nonzero()[0].tolist())
        return "; ".join(f"{reason} ({count})" for reason, count in counts.most_common(_REASONS_SHOWN))

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return np.zeros(len(hosts)) if self.scores is None else self.scores

    def normalise(self, raw: Vector, passed: Mask) -> Vector:
        return raw

    def require_asked(self, hosts: HostTable, request: Request, left: Mask) -> None:
        if nodes := {(node := hosts.nodes[row]).host: node for row in (left & self._unasked).nonzero()[0].tolist()}:
            raise AdviceNeeded(AdviceRequest(self._advisor, request, tuple(nodes.values())))


def _is_finite(score: object) -> bool:
    return isinstance(score, Real) and math.isfinite(score)


def require_asked(advised: Sequence[AdviceFilter], hosts: HostTable, request: Request, left: Mask) -> None:
    """Raises Unasked if one of the nodes that the other filters have `left` might yet pass."""
    for step in advised:
        step.require_asked(hosts, request, left)
        left = left & step.passes(hosts, request)
