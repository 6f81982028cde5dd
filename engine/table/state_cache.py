"""Groups nodes by state, so that a costly function is evaluated once for each distinct state."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from shardsched.engine.columns import Column, Mask, Vector
from shardsched.engine.lru_cache import Key, LruCache

_MAX_CACHED_FUNCTIONS = 256
_SPARE_STATES = 4096  # Unused states are dropped when the number of states exceeds twice the node count plus this.

State = TypeVar("State")


@dataclass
class _CachedResults:
    values: Vector  # One function's results by state code, with NaN for a state that has not been evaluated.
    version: object


class StateCache(Column, Generic[State]):
    """A column that holds each node's state code, which is a number that nodes in the same state share.

    `describe` returns a key and the state for a node's row. Nodes with equal keys count as being in the same state.
    """

    def __init__(self, describe: Callable[[int], tuple[Hashable, State]], rows: int) -> None:
        self._describe = describe
        self._code_of: dict[Hashable, int] = {}
        self._states: list[State] = []
        self._results: LruCache[_CachedResults] = LruCache(_MAX_CACHED_FUNCTIONS)
        super().__init__(self._code, np.fromiter(map(self._code, range(rows)), np.intp, rows))

    def evaluate(
        self,
        key: Key,
        compute: Callable[[Sequence[State]], Sequence[float] | Vector],
        version: object = None,
        among: Mask | None = None,
    ) -> Vector:
        """Return the result of `compute` for each node's state. If `among` is given, the nodes outside it get 0.

        `compute` is called with the states that have no cached result. `key` identifies `compute` in the cache, and a
        new `version` discards its earlier results.
        """
        if len(self._states) > 2 * len(self.values) + _SPARE_STATES:
            self._drop_unused_states()
        cached = self._results.get(key, lambda: _CachedResults(np.zeros(0), version))
        if cached.version is not version:
            cached.values, cached.version = np.zeros(0), version
        if (missing := len(self._states) - len(cached.values)) > 0:
            cached.values = np.concatenate([cached.values, np.full(missing + len(self._states) // 4, np.nan)])
        by_code = cached.values
        by_row = by_code.take(self.values) if among is None else np.where(among, by_code.take(self.values), 0.0)
        if len(rows := np.isnan(by_row).nonzero()[0]):
            codes = self.values[rows]
            distinct = list(set(codes.tolist()))
            by_code[distinct] = compute([self._states[code] for code in distinct])
            by_row[rows] = by_code[codes]
        return by_row

    def _code(self, row: int) -> int:
        equivalence_key, state = self._describe(row)
        code = self._code_of.setdefault(equivalence_key, len(self._states))
        if code == len(self._states):
            self._states.append(state)
        return code

    def _drop_unused_states(self) -> None:
        present, codes = np.unique(self.values, return_inverse=True)
        equivalence_keys = list(self._code_of)
        for cached in self._results.values():
            cached.values = cached.values[present[present < len(cached.values)]]
        self._code_of = {equivalence_keys[old]: new for new, old in enumerate(present.tolist())}
        self._states = [self._states[old] for old in present.tolist()]
        self.replace(codes)
