"""Defines the questions that the engine asks advisors, and the answers that they give.

An advisor is a slow plugin that filters and scores nodes outside the worker's lock. `framework/host_advisor.py` adapts
plugins that have the public `advise` method to this internal interface.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from shardsched.engine.columns import Vector
from shardsched.model.hosts.fleet import Node
from shardsched.model.requests.request import Request


class AdviceScope(NamedTuple):
    """Says how the engine must consult an advisor for one request."""

    filter_names: Sequence[str]  # The names of the advisor's filters as a refusal shows them, in order.
    # False if the advisor judges each node independently of the others. The engine then asks only about the best nodes.
    needs_all_nodes: bool = True
    is_per_instance: bool = False  # True if its answer depends on the hosts of the request's earlier instances.


@dataclass(frozen=True)
class AdvisorQuestion:
    """Asks an advisor which of these nodes can take one instance of the request, and how they score."""

    request: Request
    nodes: Sequence[Node]  # These have passed every other filter.
    wanted: int | None  # If set, `nodes` is sorted best first, and the advisor may stop once this many have passed.
    earlier: Sequence[Node]  # The nodes of the request's earlier instances.
    passed_before: Container[int]  # The ids of the nodes that the advisor passed for an earlier instance.
    # An advisor may cache data about the nodes. The next two fields change when that data may be stale.
    attributes_version: int  # Rises when an attribute of any node changes.
    report_digests: Vector  # For each of `nodes`, a hash of the usage that the node reports.


class Rejection(NamedTuple):
    node: Node
    filter_name: str
    reason: str = ""


class Weights(NamedTuple):
    """One weigher's numbers for each node that passed. `normalized * multiplier` is added to a node's score."""

    name: str
    raw: Sequence[float]
    normalized: Sequence[float]
    multipliers: Sequence[float]


@dataclass
class AdvisorAnswer:
    """The nodes that an advisor passed and rejected, and its weighers' values for the nodes that passed."""

    passed: list[Node] = field(default_factory=list)
    rejected: list[Rejection] = field(default_factory=list)
    weights: list[Weights] = field(default_factory=list)


@runtime_checkable
class QuestionAdvisor(Protocol):
    """The engine's internal interface to an advisor."""

    def advice_scope(self, request: Request) -> AdviceScope | None:
        """Return None if the advisor has nothing to say about the request. This must be fast."""

    def answer(self, question: AdvisorQuestion) -> AdvisorAnswer:
        """Filter and score the question's nodes. This runs on other threads and may be slow. Raises PluginFailed."""

    def check(self) -> None:
        """Raise PluginFailed if the advisor is currently unable to answer any question. This may be slow."""

    def close(self) -> None:
        """Close the advisor after new settings have replaced it. It must still answer the questions in progress."""
