"""Passes decisions to Observer plugins on a separate thread, so that the plugins cannot affect scheduling."""

import copy
import logging
import queue
from collections.abc import Callable, Sequence

from shardsched.concurrency.threads import start_daemon_thread
from shardsched.engine.framework.profile import applicable_plugins, call_plugin, plugin_name
from shardsched.engine.plugins.extension_points import Observer
from shardsched.model.decision import Decision
from shardsched.model.errors import PluginFailed
from shardsched.model.requests.request import Request

LOG = logging.getLogger(__name__)

_MAX_QUEUED_DECISIONS = 20_000
_CLOSE_TIMEOUT_SECONDS = 5.0


class ObserverRunner:
    """Runs the Observer plugins on its own thread.

    If an observer misses a decision, `on_missed` gets the observer's name and the cause: "behind" if the queue of
    decisions was full, or "failed" if the observer raised an error.
    """

    def __init__(self, on_missed: Callable[[str, str], None]) -> None:
        self._on_missed = on_missed
        self._waiting: queue.SimpleQueue[tuple[Sequence[Observer], Request, Decision] | None] = queue.SimpleQueue()
        self._logged_failures: set[str] = set()
        self._thread = start_daemon_thread(self._run)

    def notify(self, observers: Sequence[Observer], request: Request, decision: Decision) -> None:
        if self._waiting.qsize() < _MAX_QUEUED_DECISIONS:
            self._waiting.put((observers, request, decision))
            return
        for observer in observers:
            self._on_missed(plugin_name(observer), "behind")

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    def _run(self) -> None:
        while item := self._waiting.get():
            observers, request, decision = item
            for observer in observers:
                try:
                    # The observer gets a copy, so that it cannot change the request. The decision is already immutable.
                    if applicable_plugins([observer], request_copy := copy.deepcopy(request)):
                        call_plugin(observer, observer.observe, request_copy, decision)
                except PluginFailed as error:
                    self._on_missed(name := plugin_name(observer), "failed")
                    level = logging.DEBUG if name in self._logged_failures else logging.ERROR
                    LOG.log(level, "Request %r: %s", request.id, error, exc_info=True)
                    self._logged_failures.add(name)
