"""Interrupts the search for a request's hosts at its deadline, so that the worker can go on to other requests."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import DeadlineExceeded


class _TimeLimitReached(BaseException):
    """Interrupts the engine. It is not an Exception, so that plugins and their error handlers do not catch it."""


@contextmanager
def time_limit(hosts: HostTable, stop_at: float) -> Iterator[None]:
    """Raise DeadlineExceeded if the block is still searching for hosts at `stop_at`, on the monotonic clock.

    The engine calls `hosts.check_time` during long searches, and this replaces that hook for the length of the block.
    """
    previous_check = hosts.check_time

    def check_time() -> None:
        if time.monotonic() > stop_at:
            # The engine must be able to undo its changes to the table without a second interruption.
            hosts.check_time = previous_check
            raise _TimeLimitReached

    hosts.check_time = check_time
    try:
        yield
    except _TimeLimitReached:
        raise DeadlineExceeded("the deadline passed before hosts were chosen") from None
    finally:
        hosts.check_time = previous_check
