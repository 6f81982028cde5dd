"""Nodes that are in the same state, so that a costly question is asked once for all of them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from shardsched.engine.table.columns import Column, Key, LruCache, Vector

_QUESTIONS_KEPT = 256
_SPARE_STATES = 4096

State = TypeVar("State")


@dataclass
class _Answers:
    """By code, with NaN for a state that has not been asked about."""

    values: Vector
    since: object


class StateCache(Column, Generic[State]):
    """A column of codes, one for each distinct state. `describe` gives a row's state, and what makes two the same."""

    def __init__(self, describe: Callable[[int], tuple[Hashable, State]], rows: int) -> None:
        self._describe = describe
        self._code_of: dict[Hashable, int] = {}
        self._states: list[State] = []
        self._answers: LruCache[_Answers] = LruCache(_QUESTIONS_KEPT)
        super().__init__(self._code, np.fromiter(map(self._code, range(rows)), np.intp, rows))

    def answers(
        self, question: Key, ask: Callable[[Sequence[State]], Sequence[float] | Vector], since: object = None
    ) -> Vector:
        """A number for each node. `ask` gets the states that the question is new to. Another `since` makes all new."""
        if len(self._states) > 2 * len(self.values) + _SPARE_STATES:
            self._forget_the_past()
        held = self._answers.get(question, lambda: _Answers(np.zeros(0), since))
        if held.since is not since:
            held.values, held.since = np.zeros(0), since
        if (short := len(self._states) - len(held.values)) > 0:
            held.values = np.concatenate([held.values, np.full(short + len(self._states) // 4, np.nan)])
        known = held.values
        found = known.take(self.values)
        if len(rows := np.isnan(found).nonzero()[0]):
            codes = self.values[rows]
            distinct = list(set(codes.tolist()))
            known[distinct] = ask([self._states[code] for code in distinct])
            found[rows] = known[codes]
        return found

    def _code(self, row: int) -> int:
        likeness, state = self._describe(row)
        code = self._code_of.setdefault(likeness, len(self._states))
        if code == len(self._states):
            self._states.append(state)
        return code

    def _forget_the_past(self) -> None:
        present, codes = np.unique(self.values, return_inverse=True)
        likenesses = list(self._code_of)
        for held in self._answers.values():
            held.values = held.values[present[present < len(held.values)]]
        self._code_of = {likenesses[old]: new for new, old in enumerate(present.tolist())}
        self._states = [self._states[old] for old in present.tolist()]
        self.replace(codes)
