"""Spaces out the replies to calls that all fail at once because their shard went down.

Each failed call reads the database and sends a reply. If the calls ran together, each would open a connection to the
database and to the broker, and the router would not serve the other shards for seconds.
"""

import threading
import time

_GAP_SECONDS = 0.015
_MAX_DELAY_SECONDS = 2.0
_FAST_FAILURE_SECONDS = 0.1  # A call that fails this fast is not one of those that piled up waiting for the shard.


class ReplyPacer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next_turn = 0.0

    def wait_for_turn(self, started: float, deadline: float) -> None:
        """Sleep until the call's turn to reply, unless the call failed fast or the turn would come too late."""
        with self._lock:
            now = time.monotonic()
            turn = max(now, self._next_turn)
            if now - started < _FAST_FAILURE_SECONDS or turn > min(deadline, now + _MAX_DELAY_SECONDS):
                return
            self._next_turn = turn + _GAP_SECONDS
        time.sleep(turn - now)
