"""Retries a decision for the queue or for `explain` until advisor plugins have given all the answers needed."""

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

    def ask(self, needed: AdviceRequest) -> None:
        request_id = needed.request.id
        try:
            self.results[request_id] = needed.ask()
        except PluginFailed as error:
            self.failures[request_id] = error


def decide_with_advice(
    attempt: Callable[[CollectedAdvice], tuple[T, Sequence[AdviceRequest]]],
) -> tuple[T, dict[str, PluginFailed]]:
    """Call `attempt` until it needs no more advice. The advisors run between attempts, outside the worker's lock."""
    advice = CollectedAdvice()
    while True:
        result, needed = attempt(advice)
        if not needed:
            return result, advice.failures
        with ThreadPoolExecutor(_MAX_CONCURRENT_CALLS, "advisor") as pool:
            list(pool.map(advice.ask, needed))
