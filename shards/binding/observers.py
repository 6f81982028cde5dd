"""Telling observers of answers: afterwards, on another thread and on copies, so that they can change nothing."""

import copy
import logging
import queue
import threading
from collections.abc import Callable, Sequence

from shardsched.engine.framework.extension_points import Observer
from shardsched.engine.framework.profile import applying, name_of, run
from shardsched.model.decision import Decision
from shardsched.model.errors import PluginFailed
from shardsched.model.request import Request

LOG = logging.getLogger(__name__)

_MOST_WAITING = 20_000
_CLOSING_SECONDS = 5.0


class ObserverRunner:
    """`missed` is given an observer's name, and why it did not take in an answer: `behind` or `failed`."""

    def __init__(self, missed: Callable[[str, str], None]) -> None:
        self._missed = missed
        self._waiting: queue.SimpleQueue[tuple[Sequence[Observer], Request, Decision] | None] = queue.SimpleQueue()
        self._complained: set[str] = set()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def tell(self, observers: Sequence[Observer], request: Request, decision: Decision) -> None:
        if self._waiting.qsize() < _MOST_WAITING:
            self._waiting.put((observers, request, decision))
            return
        for observer in observers:
            self._missed(name_of(observer), "behind")

    def close(self) -> None:
        self._waiting.put(None)
        self._thread.join(_CLOSING_SECONDS)

    def _run(self) -> None:
        while news := self._waiting.get():
            observers, request, decision = news
            for observer in observers:
                try:
                    # A decision has nothing in it that can be changed.
                    if applying([observer], own := copy.deepcopy(request)):
                        run(observer, observer.observe, own, decision)
                except PluginFailed as error:
                    self._missed(name := name_of(observer), "failed")
                    level = logging.DEBUG if name in self._complained else logging.ERROR
                    LOG.log(level, "Request %r: %s", request.id, error, exc_info=True)
                    self._complained.add(name)
