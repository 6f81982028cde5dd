"""Times plugins with a clock that the worker supplies, because the engine has none."""

from collections.abc import Callable
from typing import TypeVar

from shardsched.engine.plugins.base import Plugin
from shardsched.engine.table.host_table import HostTable
from shardsched.model.request import Request

T = TypeVar("T")


class Stopwatch:
    """Times plugins while `is_sampling` is true. The worker sets `is_sampling` for a sample of the decisions."""

    def __init__(self, clock: Callable[[], float], record: Callable[[Plugin, float], None]) -> None:
        self.is_sampling = False
        self._clock, self._record = clock, record

    def time(self, plugin: Plugin, method: Callable[[HostTable, Request], T], hosts: HostTable, request: Request) -> T:
        started = self._clock()
        result = method(hosts, request)
        self._record(plugin, self._clock() - started)
        return result
