"""Spacing out the calls that a shard's failure ends together.

Each reads the ledger and sends a reply. All at once they would open a connection each to the database and the broker,
and keep the router from the other shards for seconds.
"""

import threading
import time

_GAP_SECONDS = 0.015
_LONGEST_SECONDS = 2.0
_AT_ONCE_SECONDS = 0.1


class Pacer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free_at = 0.0

    def wait_for_turn(self, since: float, deadline: float) -> None:
        """A call that failed at once is answered at once. So is one whose turn is far off, or past its deadline."""
        with self._lock:
            now = time.monotonic()
            turn = max(now, self._free_at)
            if now - since < _AT_ONCE_SECONDS or turn > min(deadline, now + _LONGEST_SECONDS):
                return
            self._free_at = turn + _GAP_SECONDS
        time.sleep(turn - now)
