"""Lets the engine use slow Advisor plugins without waiting for them.

A host that an advisor has not been asked about does not pass. The first search therefore fails, and raises AdviceNeeded
with the hosts that passed everything else. The worker asks the advisor outside its lock, and then searches again with
the answers.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.framework.profile import call_plugin, plugin_name
from shardsched.engine.plugins.base import Filter, Weigher
from shardsched.engine.plugins.extension_points import Advice, Advisor
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import PluginFailed
from shardsched.model.fleet import Node
from shardsched.model.request import Request

_MAX_REASONS_SHOWN = 3


@dataclass
class AdvisorResult:
    """Everything that one advisor has answered about one request, by host."""

    passed: set[str] = field(default_factory=set)
    rejected: dict[str, str] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)


# The results by advisor name.
AdvisorResults = dict[str, AdvisorResult]


@dataclass(frozen=True)
class AdviceRequest:
    advisor: Advisor
    request: Request
    nodes: tuple[Node, ...]

    def ask(self, advice: AdvisorResults | None) -> AdvisorResults:
        """Call the advisor and add its answer to `advice`. Any thread may call this. Raises PluginFailed."""
        advice = advice or {}
        name = plugin_name(self.advisor)
        answer = call_plugin(self.advisor, self.advisor.advise, self.request, self.nodes, returns=Advice)
        if not all(map(_is_finite, answer.scores.values())):
            raise PluginFailed.from_error(name, ValueError("advise() must give finite scores"))
        result = advice.setdefault(name, AdvisorResult())
        result.passed.update(node.host for node in self.nodes if node.host not in answer.rejected)
        result.rejected.update(answer.rejected)
        result.scores.update(answer.scores)
        return advice


class AdviceNeeded(Exception):
    """Raised when a search cannot continue until an advisor has answered. The host table is unchanged."""

    def __init__(self, advice_request: AdviceRequest) -> None:
        self.advice_request = advice_request


class AdviceFilter(Filter, Weigher):
    """Applies one advisor's answers so far, as the last filter and as an extra weigher."""

    name = ""  # Each filter is named after its advisor.

    def __init__(self, advisor: Advisor, advice: AdvisorResults, hosts: HostTable) -> None:
        self.advisor, self.name = advisor, plugin_name(advisor)
        self._result = result = advice.get(self.name) or AdvisorResult()
        self._passed = hosts.named(result.passed)
        self.unasked_nodes = ~(self._passed | hosts.named(result.rejected))
        self._scores = np.array([result.scores.get(node.host, 0.0) for node in hosts.nodes]) if result.scores else None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return self._passed

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        counts = Counter(self._result.rejected.get(hosts.nodes[row].host, "") for row in left.nonzero()[0].tolist())
        return "; ".join(f"{reason} ({count})" for reason, count in counts.most_common(_MAX_REASONS_SHOWN))

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return np.zeros(len(hosts)) if self._scores is None else self._scores

    def normalise(self, raw: Vector, passed: Mask) -> Vector:
        return raw


def _is_finite(score: object) -> bool:
    return isinstance(score, Real) and math.isfinite(score)


def require_advice(advice_filters: Sequence[AdviceFilter], hosts: HostTable, request: Request, left: Mask) -> None:
    """Raise AdviceNeeded if an advisor has not been asked about a node in `left`, which passed the other filters."""
    for step in advice_filters:
        if rows := (left & step.unasked_nodes).nonzero()[0].tolist():
            nodes = {node.host: node for node in map(hosts.nodes.__getitem__, rows)}
            raise AdviceNeeded(AdviceRequest(step.advisor, request, tuple(nodes.values())))
        left = left & step.passes(hosts, request)
