"""A pool of processes that have loaded the same out-of-tree filter and weigher classes.

Each process handles one question at a time. A question asks it to filter and weigh hosts for one instance.
"""

import logging
import os
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from shardsched.adapters.nova.out_of_tree.connection import NoReply
from shardsched.adapters.nova.out_of_tree.fork_server import LOAD_SECONDS, ForkServer, fork_server_for
from shardsched.model.out_of_tree import EnabledClasses

LOG = logging.getLogger(__name__)

# Only this many questions run at once, so that a few processes handle them and their caches stay warm. A question that
# turns out to be slow no longer counts against this limit. So if a class hangs, other requests are not delayed unless
# all _MAX_PROCESSES processes hang.
_MAX_QUICK_QUESTIONS = 4
_MAX_PROCESSES = 32
_IDLE_SECONDS = 60.0


class ClassProcess:
    """A process that has the classes loaded. `call` raises CallFailed."""

    def __init__(self, server: ForkServer, timeout: float) -> None:
        self.connection, self._pid = server.fork()
        # This reference keeps the fork server alive, because the process ends when the fork server does.
        self._server: ForkServer | None = server
        self._timeout, self.last_used = timeout, 0.0

    @property
    def is_usable(self) -> bool:
        return self._server is not None and not self.connection.has_ended()

    def call(self, method: str, **arguments: object) -> Any:
        try:
            return self.connection.call(method, self._timeout, **arguments)
        except NoReply:
            self.kill()
            raise

    def kill(self) -> None:
        # If the process has ended, send no signal, because another process may have its id by now.
        if self.is_usable:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
        self._server = None
        self.connection.close()


class ProcessPool:
    """Lends out processes, and starts more when needed. The processes end when this object is garbage collected.

    The constructor loads the classes, and raises CallFailed if it cannot.
    """

    def __init__(self, classes: EnabledClasses) -> None:
        self._classes = classes
        self._server: ForkServer | None = fork_server_for(classes.settings)
        self._quick_slots, self._slots = threading.Semaphore(_MAX_QUICK_QUESTIONS), threading.Semaphore(_MAX_PROCESSES)
        self._lock = threading.Lock()
        first, self.filter_features = self._start()
        self._idle = deque([first])  # The process that was used last is on the right.
        weakref.finalize(self, _kill_all, self._idle)

    @contextmanager
    def borrow(self, request_id: str) -> Iterator[ClassProcess]:
        with self._slots, ExitStack() as quick_slot:
            quick_slot.enter_context(self._quick_slots)
            process = self._take_idle() or self._start()[0]
            process.connection.on_slow = quick_slot.close  # A slow question gives its quick slot back.
            process.connection.log_prefix = f"Request {request_id!r}: "
            try:
                yield process
            finally:
                self._give_back(process)

    def replace_dead_processes(self) -> None:
        """Make sure that the fork server is alive, and that one process has the classes loaded. Raises CallFailed."""
        if server := self._server:
            server.start_unless_alive()
            with self.borrow(request_id=""):
                pass

    def close(self) -> None:
        """End the idle processes now. Each busy process ends when it has answered its current question."""
        with self._lock:
            self._server = None
            _kill_all(self._idle)

    def _start(self) -> tuple[ClassProcess, dict[str, bool]]:
        """Start a process and load the classes. Return the process, and flags that say how to call its filters."""
        classes, settings = self._classes, self._classes.settings
        process = ClassProcess(self._server or ForkServer(settings), settings.timeout)
        # Filters log at INFO for every host that they reject, which would cost more than the filtering.
        level = logging.DEBUG if LOG.isEnabledFor(logging.DEBUG) else logging.WARNING
        filters = {"available": settings.available_filters, "names": classes.filters, "built_in": classes.built_in}
        # A weigher's dotted path may name a class or a function. A path from aggregate metadata must name a class,
        # because otherwise the metadata could make the process call any function.
        weighers = {"paths": classes.weighers, "may_call_functions": not classes.has_weighers_from_metadata}
        with ExitStack() as on_failure:
            on_failure.callback(process.kill)
            filter_features = process.connection.call(
                "load", LOAD_SECONDS, log_level=level, filters=filters, weighers=weighers
            )
            on_failure.pop_all()
        return process, filter_features

    def _take_idle(self) -> ClassProcess | None:
        with self._lock:
            while self._idle:
                if (process := self._idle.pop()).is_usable:
                    return process
                process.kill()
        return None

    def _give_back(self, process: ClassProcess) -> None:
        process.last_used = now = time.monotonic()
        with self._lock:
            if self._server and process.is_usable:
                self._idle.append(process)
            else:
                process.kill()
            while len(self._idle) > _MAX_QUICK_QUESTIONS and now - self._idle[0].last_used > _IDLE_SECONDS:
                self._idle.popleft().kill()


def _kill_all(processes: deque[ClassProcess]) -> None:
    while processes:
        processes.pop().kill()
