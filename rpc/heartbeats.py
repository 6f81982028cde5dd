"""Telling callers that their slow calls are still in hand.

oslo.messaging starts a thread for every call that asks for this, however quick, and threads that beat together each
open a connection. Here one thread beats for all the slow calls, and others join it only if it falls behind.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_LOOK_SECONDS = 0.2
_OVERDUE_PER_THREAD = 16


@dataclass(eq=False, slots=True)
class _Call:
    message: Any
    seconds: float
    due: float
    is_queued: bool = False


class Heartbeats:
    def __init__(self) -> None:
        self._in_hand: set[_Call] = set()
        self._queue: deque[_Call] = deque()
        self._closing = threading.Event()
        threading.Thread(target=self._look, daemon=True).start()

    @contextlib.contextmanager
    def during(self, message: Any) -> Iterator[None]:
        silence, message.client_timeout = message.client_timeout, None
        if not isinstance(silence, int | float) or silence < 2:
            yield
            return
        # The first beat is early, as the call may have spent some of its time in the broker.
        call = _Call(message, silence / 2 - _LOOK_SECONDS, time.monotonic() + silence / 8)
        self._in_hand.add(call)
        try:
            yield
        finally:
            self._in_hand.remove(call)

    def close(self) -> None:
        self._closing.set()

    def _look(self) -> None:
        while not self._closing.wait(_LOOK_SECONDS):
            now, overdue = time.monotonic(), len(self._queue)
            for call in self._in_hand.copy():
                if call.due <= now and not call.is_queued:
                    call.is_queued = True
                    self._queue.append(call)
            for _ in range(1 + overdue // _OVERDUE_PER_THREAD if self._queue else 0):
                threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                call = self._queue.popleft()
                # It fails when the caller has gone, and the library then logs that it cannot reply.
                with contextlib.suppress(Exception):
                    if call in self._in_hand:
                        call.message.heartbeat()
                        call.due, call.is_queued = time.monotonic() + call.seconds, False
