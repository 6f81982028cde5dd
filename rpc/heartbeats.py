"""Sends heartbeats to the callers of long-running RPC calls, so that the calls do not time out.

oslo.messaging starts a thread for every call that sets `call_monitor_timeout`, however short the call is. If several
of those threads send at the same moment, each opens a connection. Here one thread sends the heartbeats of all calls,
and more threads start only if that thread falls behind.
"""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.concurrency.threads import start_daemon_thread

_CHECK_SECONDS = 0.2
_OVERDUE_CALLS_PER_THREAD = 16


@dataclass(eq=False, slots=True)
class _MonitoredCall:
    message: Any
    interval: float  # The seconds between heartbeats.
    due_at: float  # When the next heartbeat is due, on the monotonic clock.
    is_queued: bool = False


class HeartbeatSender:
    """Sends the heartbeats for the calls that one RPC server is processing."""

    def __init__(self) -> None:
        self._active_calls: set[_MonitoredCall] = set()
        self._send_queue: deque[_MonitoredCall] = deque()
        self._tasks = PeriodicTasks()
        self._tasks.start("send RPC heartbeats", _CHECK_SECONDS, self._queue_due_calls)

    @contextlib.contextmanager
    def monitor(self, message: Any) -> Iterator[None]:
        """Send heartbeats for `message` until the block ends, if its caller asked for them."""
        # Clearing the timeout stops oslo.messaging from starting its own thread.
        timeout, message.client_timeout = message.client_timeout, None
        if not isinstance(timeout, int | float) or timeout < 2:
            yield
            return
        # The first heartbeat is early, because the call may already have waited in the broker.
        call = _MonitoredCall(message, interval=timeout / 2 - _CHECK_SECONDS, due_at=time.monotonic() + timeout / 8)
        self._active_calls.add(call)
        try:
            yield
        finally:
            self._active_calls.remove(call)

    def close(self) -> None:
        self._tasks.stop()

    def _queue_due_calls(self) -> None:
        # A call is overdue if it is still in the send queue from an earlier check.
        now, overdue_count = time.monotonic(), len(self._send_queue)
        for call in self._active_calls.copy():
            if call.due_at <= now and not call.is_queued:
                call.is_queued = True
                self._send_queue.append(call)
        if self._send_queue:
            for _ in range(1 + overdue_count // _OVERDUE_CALLS_PER_THREAD):
                start_daemon_thread(self._send_queued)

    def _send_queued(self) -> None:
        with contextlib.suppress(IndexError):  # `popleft` raises this when the queue is empty.
            while True:
                call = self._send_queue.popleft()
                # A heartbeat fails if the caller is gone. oslo.messaging logs that when it tries to send the reply.
                with contextlib.suppress(Exception):
                    if call in self._active_calls:
                        call.message.heartbeat()
                        call.due_at, call.is_queued = time.monotonic() + call.interval, False
