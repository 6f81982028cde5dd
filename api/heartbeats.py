"""Telling callers that their slow calls are still in hand.

oslo.messaging starts and joins a thread for every call that asks for this, however quick. Here only slow ones get one.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

_LOOK_SECONDS = 0.4


class Heartbeats:
    def __init__(self) -> None:
        # Each call's message, how often to beat, and what is set when it has been answered.
        self._new: dict[Any, tuple[float, threading.Event]] = {}
        self._closing = threading.Event()
        threading.Thread(target=self._look, daemon=True).start()

    @contextlib.contextmanager
    def during(self, message: Any) -> Iterator[None]:
        silence, message.client_timeout = message.client_timeout, None
        answered = threading.Event()
        if isinstance(silence, int | float) and silence >= 2:
            self._new[message] = (silence / 2, answered)
        try:
            yield
        finally:
            answered.set()
            self._new.pop(message, None)

    def close(self) -> None:
        self._closing.set()

    def _look(self) -> None:
        seen: list[Any] = []
        while not self._closing.wait(_LOOK_SECONDS):
            for message in seen:
                if slow := self._new.pop(message, None):
                    threading.Thread(target=_beat, args=(message, *slow), daemon=True).start()
            seen = list(self._new)


def _beat(message: Any, seconds: float, answered: threading.Event) -> None:
    # It fails when the caller has gone, and the library then logs that it cannot reply.
    with contextlib.suppress(Exception):
        while not answered.is_set():
            message.heartbeat()
            answered.wait(seconds)
