"""Lending connections. The last one is kept at hand, as a turn through the pool costs a tenth of a small claim."""

import time
from collections import deque
from typing import Any

import sqlalchemy as sa

# Then it goes through the pool again, which is what renews old connections.
_AT_HAND_SECONDS = 2.0


class Lender:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._at_hand: deque[tuple[sa.Connection, float]] = deque()

    def take(self) -> tuple[sa.Connection, float]:
        """A connection, and when it left the pool. Close it, or else give it back."""
        now = time.monotonic()
        while True:
            try:
                connection, since = self._at_hand.pop()
            except IndexError:
                return self._engine.connect(), now
            if now - since < _AT_HAND_SECONDS:
                return connection, since
            connection.close()

    def give_back(self, connection: sa.Connection, since: float) -> None:
        """Whatever it has not committed is undone."""
        pool: Any = self._engine.pool
        # While others are out, a thread may be waiting at the pool.
        if pool.checkedout() == 1 and pool.size() != 1:
            connection.rollback()
            self._at_hand.append((connection, since))
        else:
            connection.close()

    def close(self) -> None:
        while self._at_hand:
            self._at_hand.pop()[0].close()
        self._engine.dispose()
