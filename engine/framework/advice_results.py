"""Keeps the advisors' answers about one request, so that they can be reused when the search for hosts is repeated.

An advisor is a slow plugin that filters and scores nodes outside the worker's lock.
"""

from dataclasses import dataclass, field

from shardsched.engine.plugins.questions import AdvisorAnswer, AdvisorQuestion, QuestionAdvisor
from shardsched.model.hosts.fleet import Node
from shardsched.model.hosts.plan import ScoreDetails
from shardsched.model.requests.request import Request


@dataclass
class AdvisorResults:
    """The advisors' answers for one instance, given the nodes that were chosen for the earlier instances.

    These objects form a tree. The root is for the request's first instance, and each of `choices` leads to the answers
    for the next instance. There can be several choices, because a request with affinity may be tried on several hosts
    or racks.
    """

    # The key is `id(advisor)`. The value keeps the advisor too, so that no other object can get that id.
    _answers: dict[int, tuple[QuestionAdvisor, list[AdvisorAnswer]]] = field(default_factory=dict)
    choices: list["ChosenNode"] = field(default_factory=list)

    def answers_of(self, advisor: QuestionAdvisor) -> list[AdvisorAnswer]:
        return self._answers.setdefault(id(advisor), (advisor, []))[1]


@dataclass(frozen=True)
class ChosenNode:
    """A node that a search chose for an instance, and the answers for the next instance."""

    node: Node
    scores: ScoreDetails | None
    next: AdvisorResults = field(default_factory=AdvisorResults)


@dataclass(frozen=True)
class AdviceRequest:
    """A question that must be put to an advisor, and the place in which to store its answer."""

    advisor: QuestionAdvisor
    question: AdvisorQuestion
    results: AdvisorResults  # The root of the request's tree of results.
    answers: list[AdvisorAnswer]  # The list within `results` that gets the answer.

    @property
    def request(self) -> Request:
        return self.question.request

    def ask(self) -> AdvisorResults:
        """Call the advisor, and return the results for the next search. Any thread may call this.

        Raises PluginFailed.
        """
        self.answers.append(self.advisor.answer(self.question))
        return self.results


class AdviceNeeded(Exception):
    """Raised when a search cannot continue until an advisor has answered. The host table is unchanged."""

    def __init__(self, advice_request: AdviceRequest) -> None:
        self.advice_request = advice_request
