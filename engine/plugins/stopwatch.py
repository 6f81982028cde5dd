"""Times plugins with a clock that the worker supplies, because the engine has none."""

from collections.abc import Callable
from typing import TypeVar

from shardsched.engine.plugins.base import Plugin
from shardsched.engine.table.host_table import HostTable
from shardsched.model.requests.request import Request

T = TypeVar("T")

# Timing a plugin costs as much as running it, and each plugin runs once for every instance of a request. Without this
# limit, timing would slow down a request that has many instances.
_MAX_TIMINGS_PER_DECISION = 200


class Stopwatch:
    """Times plugins while `is_sampling` is true. The worker turns it on for a sample of the decisions."""

    def __init__(self, clock: Callable[[], float], record: Callable[[Plugin, float], None]) -> None:
        self.is_sampling = False
        self._clock, self._record, self._timing_count = clock, record, 0

    def start_decision(self, *, is_sampled: bool) -> None:
        self.is_sampling, self._timing_count = is_sampled, 0

    def time(self, plugin: Plugin, method: Callable[[HostTable, Request], T], hosts: HostTable, request: Request) -> T:
        started = self._clock()
        result = method(hosts, request)
        self._record(plugin, self._clock() - started)
        self._timing_count += 1
        self.is_sampling = self._timing_count < _MAX_TIMINGS_PER_DECISION
        return result
