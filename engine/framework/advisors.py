"""Lets the engine use advisors, which are slow plugins that filter and score nodes, without waiting for them.

A node cannot pass until the advisor has been asked about it. The first search therefore raises AdviceNeeded with the
nodes that passed everything else. The worker asks the advisor outside its lock, and then searches again with the
answers.

An advisor's answer may depend on the hosts chosen for the request's earlier instances. Such an advisor is asked once
for each instance, and is told those hosts. Every later search then chooses the same hosts for the earlier instances.
"""

import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.framework.advice_results import AdviceNeeded, AdviceRequest, AdvisorResults, ChosenNode
from shardsched.engine.plugins.base import Filter, Weigher
from shardsched.engine.plugins.questions import (
    AdviceScope,
    AdvisorAnswer,
    AdvisorQuestion,
    QuestionAdvisor,
    Rejection,
    Weights,
)
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.hosts.plan import ScoreDetails
from shardsched.model.requests.request import Request

_MAX_REASONS_SHOWN = 3
# If at most this many nodes are left, an advisor is asked about all of them, so that their scores are normalized
# exactly as in Nova.
_FEW_NODES = 100
# An advisor is asked to find this many passing nodes beyond those that the request needs, because other requests may
# fill the best nodes in the meantime.
_SPARE_NODES = 16
_cell_of = attrgetter("cell")

# A function that returns every node's total score. Its arguments are the nodes over which to normalize the weights,
# and any extra weighers.
ScoreNodes = Callable[[Mask, Sequence[Weigher]], Vector]


class Advisors(NamedTuple):
    """The advisors that apply to a request, and their answers so far."""

    scopes: Sequence[tuple[QuestionAdvisor, AdviceScope]]
    results: AdvisorResults
    # True for `explain`, and for a driver plugin, which replaces the weighers and may choose any node.
    asks_about_all_nodes: bool = False


class AppliedAdvice(NamedTuple):
    """The advisors' effect on one instance."""

    passed: Mask
    normalized_over: Mask  # The nodes over which the weighers' values are normalized.
    weighers: Sequence[Weigher] = ()


class AdviceRun:
    """Applies the advisors' answers to a request's instances, one instance after another.

    `needed` is the number of nodes that must pass so that one host and its alternates can be chosen.
    """

    def __init__(
        self, advisors: Advisors, hosts: HostTable, request: Request, needed: int, score: ScoreNodes, rng: random.Random
    ) -> None:
        self._advisors, self._hosts, self._request, self._score, self._rng = advisors, hosts, request, score, rng
        self._needed, self._fits = needed, np.zeros(len(hosts), bool)
        self._states = [_AdvisorState(*pair, hosts, advisors.results) for pair in advisors.scopes]
        self._results, self._earlier_nodes = advisors.results, list[Node]()
        self.is_per_instance = len(request.instances) > 1 and any(state.scope.is_per_instance for state in self._states)

    def apply(self, fits: Mask, *, reuses_earlier_choice: bool) -> AppliedAdvice:
        """Narrow `fits`, the nodes that passed the other filters, to those that the advisors passed.

        A previous search may have chosen a node for this instance. If `reuses_earlier_choice` is set and that node
        still fits, only that node passes. Raises AdviceNeeded if no node passes and an advisor has yet to be asked
        about some of the nodes in `fits`.
        """
        self._fits = fits
        for row in self._current_rows(choice.node for choice in self._results.choices) if reuses_earlier_choice else ():
            if fits[row]:
                return AppliedAdvice(np.arange(len(fits)) == row, fits)
        passed = normalized_over = fits
        for state in self._states:
            before, passed = passed, passed & state.passed
            if not state.is_asked_about_only_best(before):
                normalized_over = normalized_over & state.passed
        if not passed.any():
            self._ask_about(fits)
        return AppliedAdvice(
            passed, normalized_over, [weigher for state in self._states for weigher in state.weighers()]
        )

    def choose(self, node: Node, scores: ScoreDetails | None) -> ScoreDetails | None:
        """Record the node that was chosen for this instance, and go on to the next instance.

        Return `scores`. If a previous search chose the same node, return that search's scores instead.
        """
        if not self.is_per_instance:
            return scores
        # The results form a tree: each node chosen for this instance leads to the answers for the next instance.
        choices = self._results.choices
        same_node = (each for each in choices if (each.node.id, each.node.version) == (node.id, node.version))
        if (choice := next(same_node, None)) is None:
            choices.append(choice := ChosenNode(node, scores))
        self._results = choice.next
        self._earlier_nodes.append(node)
        for state in self._states:
            if state.scope.is_per_instance:
                state.move_to(choice.next)
        return choice.scores

    def ask_for_alternates(self, cells: Collection[str]) -> None:
        """Raise AdviceNeeded if an advisor has yet to be asked about a node in the cells that still need alternates."""
        if cells and not all(state.scope.needs_all_nodes for state in self._states):
            self._ask_about(self._fits & self._hosts.where_key_in(_cell_of, cells))

    def filters(self) -> list[Filter]:
        """Return the advisors' rejections as filters, so that a refusal can count the rejected nodes.

        If an advisor has not been asked about a node, the node passes that advisor's filters.
        """
        return [
            _RejectionFilter(
                name,
                [(row, rejection.reason) for row, rejection in state.rejected.items() if rejection.filter_name == name],
            )
            for state in self._states
            for name in state.scope.filter_names
        ]

    def _current_rows(self, nodes: Iterable[Node]) -> Iterator[int]:
        return (row for node in nodes if (row := _current_row(self._hosts, node)) is not None)

    def _ask_about(self, remaining: Mask) -> None:
        """Raise AdviceNeeded for the first advisor that has not been asked about some of these nodes."""
        weighers: list[Weigher] = []
        for state in self._states:
            if (unasked := remaining & state.unasked()).any():
                question = self._question(state, unasked, weighers)
                raise AdviceNeeded(AdviceRequest(state.advisor, question, self._advisors.results, state.answers))
            remaining = remaining & state.passed
            weighers += state.weighers()

    def _question(self, state: "_AdvisorState", unasked: Mask, weighers: Sequence[Weigher]) -> AdvisorQuestion:
        hosts, rows, wanted = self._hosts, unasked.nonzero()[0], None
        if not (state.scope.needs_all_nodes or self._advisors.asks_about_all_nodes or len(rows) <= _FEW_NODES):
            # Many nodes may have the same score. Shuffle first, so that concurrent requests ask about different ones.
            rows = np.random.default_rng(self._rng.getrandbits(64)).permutation(rows)
            rows = rows[np.argsort(-self._score(self._fits, weighers)[rows], kind="stable")]
            later_instances = 0 if state.scope.is_per_instance else len(self._request.instances) - 1
            # The advisor may stop once `wanted` nodes pass. `wanted` grows by the number of nodes that have already
            # passed, so that each further question can double the number of passing nodes.
            wanted = _SPARE_NODES + self._needed + later_instances + int(np.count_nonzero(state.passed))
        nodes = tuple(map(hosts.nodes.__getitem__, rows.tolist()))
        earlier = tuple(self._earlier_nodes) if state.scope.is_per_instance else ()
        digests = hosts.by_state(_digest_of_reported_usage, _digest_of_reported_usage)[rows]
        passed_earlier = state.passed_for_earlier_instances()
        return AdvisorQuestion(self._request, nodes, wanted, earlier, passed_earlier, hosts.attributes_version, digests)


class _AdvisorState:
    """One advisor's answers for the current instance, by row. If a node has changed, the answer about it is ignored."""

    def __init__(self, advisor: QuestionAdvisor, scope: AdviceScope, hosts: HostTable, first: AdvisorResults) -> None:
        self.advisor, self.scope, self._hosts = advisor, scope, hosts
        # As in Nova, a node that is rejected for one instance stays rejected for the later instances.
        self.rejected: dict[int, Rejection] = {}
        self.answers: list[AdvisorAnswer] = []
        self._earlier_answers: list[AdvisorAnswer] = []
        self.move_to(first)

    def move_to(self, results: AdvisorResults) -> None:
        """Switch to the answers in `results`, which are for the next instance."""
        self._earlier_answers += self.answers
        self.answers = results.answers_of(self.advisor)
        self._passed: Mask | None = None
        self._weighers: list[Weigher] | None = None
        for rejection in (rejection for answer in self.answers for rejection in answer.rejected):
            if (row := _current_row(self._hosts, rejection.node)) is not None:
                self.rejected[row] = rejection

    @property
    def passed(self) -> Mask:
        if self._passed is None:
            self._passed = np.zeros(len(self._hosts), bool)
            for answer in self.answers:
                self._passed[self._rows_of(answer)[0]] = True
        return self._passed

    def unasked(self) -> Mask:
        unasked = ~self.passed
        unasked[list(self.rejected)] = False
        return unasked

    def passed_for_earlier_instances(self) -> set[int]:
        """Return the ids of the nodes that the advisor passed for the earlier instances."""
        nodes = (node for answer in self._earlier_answers for node in answer.passed)
        return {node.id for node in nodes if _current_row(self._hosts, node) is not None}

    def is_asked_about_only_best(self, nodes: Mask) -> bool:
        """Return whether a real request would ask the advisor about only the best of `nodes`, and skip the rest.

        This is judged from the numbers of nodes, and not from which nodes were asked about, because `explain` asks
        about every node but must show the ranking that a real request would get.
        """
        has_enough_passing_nodes = int(np.count_nonzero(self.passed)) > _SPARE_NODES
        return not self.scope.needs_all_nodes and has_enough_passing_nodes and int(np.count_nonzero(nodes)) > _FEW_NODES

    def weighers(self) -> list[Weigher]:
        if self._weighers is None:
            by_position: dict[int, _AdviceWeigher] = {}
            for answer in self.answers:
                rows, indexes = self._rows_of(answer) if answer.weights else ([], [])
                for position, weights in enumerate(answer.weights):
                    weigher = by_position.setdefault(position, _AdviceWeigher(weights.name, len(self._hosts)))
                    weigher.add(weights, rows, indexes)
            self._weighers = list(by_position.values())
        return self._weighers

    def _rows_of(self, answer: AdvisorAnswer) -> tuple[list[int], list[int]]:
        """Return the rows of the nodes that passed, and their indexes in the answer."""
        rows = [_current_row(self._hosts, node) for node in answer.passed]
        return [row for row in rows if row is not None], [index for index, row in enumerate(rows) if row is not None]


class _RejectionFilter(Filter):
    name = ""  # Each filter is named by its advisor.

    def __init__(self, name: str, reasons: Iterable[tuple[int, str]]) -> None:
        self.name, self._reasons = name, dict(reasons)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        passed = np.ones(len(hosts), bool)
        passed[list(self._reasons)] = False
        return passed

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        counts = Counter(filter(None, map(self._reasons.get, left.nonzero()[0].tolist())))
        shown = "; ".join(f"{reason} ({count})" for reason, count in counts.most_common(_MAX_REASONS_SHOWN))
        return shown or super().reason(hosts, request, left)

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        return self._reasons[row] or super().reason_for_host(hosts, request, row)


class _AdviceWeigher(Weigher):
    name = ""  # Each weigher is named by its advisor.

    def __init__(self, name: str, node_count: int) -> None:
        self.name = name
        self._raw, self._normalized, self._multipliers = np.zeros((3, node_count))

    def add(self, weights: Weights, rows: list[int], indexes: list[int]) -> None:
        columns = np.array([weights.raw, weights.normalized, weights.multipliers], np.float64)[:, indexes]
        self._raw[rows], self._normalized[rows], self._multipliers[rows] = columns

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return self._raw

    def normalise(self, raw: Vector, passed: Mask) -> Vector:
        return self._normalized

    def multiplier(self, hosts: HostTable) -> Vector:
        return self._multipliers


def _current_row(hosts: HostTable, node: Node) -> int | None:
    """Return the node's row, or None if the node has been removed or its attributes have changed."""
    current = hosts.node_by_id(node.id)
    return hosts.row_of(current) if current is not None and current.version == node.version else None


def _digest_of_reported_usage(_node: Node, usage: NodeUsage) -> float:
    return float(hash((frozenset(usage.gauges.items()), usage.numa_report)))
