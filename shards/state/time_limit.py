"""Interrupts the search for a request's hosts at its deadline, so that the worker can go on to other requests."""

import time

from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import DeadlineExceeded


class _TimeLimitReached(BaseException):
    """Interrupts the engine. It is not an Exception, so that plugins and their error handlers do not catch it."""


class TimeLimit:
    """A context manager that raises DeadlineExceeded if its block is still searching for hosts at `stop_at`.

    `stop_at` is on the monotonic clock. The engine calls `hosts.check_time` during long searches. This class
    replaces that hook while the block runs.
    """

    def __init__(self, hosts: HostTable, stop_at: float) -> None:
        self._hosts, self._stop_at, self._previous_check = hosts, stop_at, hosts.check_time

    def __enter__(self) -> None:
        self._hosts.check_time = self._check_time

    def __exit__(self, error_type: type[BaseException] | None, *_details: object) -> None:
        self._hosts.check_time = self._previous_check
        if error_type is _TimeLimitReached:
            raise DeadlineExceeded("the deadline passed before hosts were chosen") from None

    def _check_time(self) -> None:
        if time.monotonic() > self._stop_at:
            # The engine must be able to undo its changes to the table without a second interruption.
            self._hosts.check_time = self._previous_check
            raise _TimeLimitReached
