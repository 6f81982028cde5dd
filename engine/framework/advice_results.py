"""What the advisors have answered about one request. It is kept from one search to the next."""

from dataclasses import dataclass, field

from shardsched.engine.plugins.questions import AdvisorAnswer, AdvisorQuestion, QuestionAdvisor
from shardsched.model.fleet import Node, ScoreDetails
from shardsched.model.request import Request


@dataclass
class AdvisorResults:
    """The answers for one instance, given the nodes of the earlier instances. The root is for the first instance.

    The later instances' answers are kept for every node that was tried, because affinity may try several domains.
    """

    # The advisor is kept so that its id, which is the key, cannot be reused.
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
    advisor: QuestionAdvisor
    question: AdvisorQuestion
    results: AdvisorResults  # The root.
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
