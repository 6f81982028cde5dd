"""Calls advisor plugins on behalf of the request queue and `explain`.

An advisor is a slow plugin that filters or scores hosts, like a kube-scheduler extender. The engine never waits for an
advisor. Instead, the engine returns questions for the advisors, and the decision is attempted again with the answers.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from shardsched.engine.framework.advice_results import AdviceRequest, AdvisorResults
from shardsched.model.errors import PluginFailed

T = TypeVar("T")

_MAX_CONCURRENT_CALLS = 32


@dataclass
class CollectedAdvice:
    """The advisors' answers and errors so far, by request id."""

    results: dict[str, AdvisorResults] = field(default_factory=dict)
    failures: dict[str, PluginFailed] = field(default_factory=dict)

    def ask(self, question: AdviceRequest) -> None:
        request_id = question.request.id
        try:
            self.results[request_id] = question.ask()
        except PluginFailed as error:
            self.failures[request_id] = error


def decide_with_advice(
    attempt: Callable[[CollectedAdvice], tuple[T, Sequence[AdviceRequest]]],
) -> tuple[T, dict[str, PluginFailed]]:
    """Call `attempt` until it has no more questions. Return its last result, and the advisors' errors by request id.

    `attempt` returns a result and its questions. The advisors run between attempts, outside the worker's lock.
    """
    advice = CollectedAdvice()
    while True:
        result, questions = attempt(advice)
        if not questions:
            return result, advice.failures
        with ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "advisor") as pool:
            list(pool.map(advice.ask, questions))
