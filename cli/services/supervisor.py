"""Keeping child processes running.

cotyledon, and oslo.service on top of it, stop all children at once, which would take the workers from under a
router that is finishing its calls. They also signal the whole process group, a `tee` in the same pipeline included.
"""

import contextlib
import logging
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from multiprocessing.process import BaseProcess

from setproctitle import setproctitle

from shardsched.cli.services.process import SIGNALS
from shardsched.model.errors import SchedulerError

LOG = logging.getLogger(__name__)

# A child that dies younger than this is started again only after a pause, which grows to the same length.
_STEADY_SECONDS = 10.0


@dataclass
class _Child:
    work: Callable[[], int]
    process: BaseProcess | None = None
    started_at: float = 0.0
    pause: float = 0.0
    due_at: float = 0.0


class Supervisor:
    """Its process must have no other thread. `before_fork` closes whatever connections it holds."""

    def __init__(self, before_fork: Callable[[], None]) -> None:
        self._before_fork = before_fork
        self._children: dict[str, _Child] = {}

    @property
    def names(self) -> Collection[str]:
        return self._children.keys()

    def keep(self, name: str, work: Callable[[], int]) -> None:
        self._children.setdefault(name, _Child(work))

    def revive(self) -> None:
        """Start each child that is not running."""
        now = time.monotonic()
        for name, child in self._children.items():
            if child.process and not child.process.is_alive():
                was_steady = now - child.started_at > _STEADY_SECONDS
                child.due_at = now if was_steady else now + child.pause
                child.pause = 0.0 if was_steady else min(2 * child.pause or 1.0, _STEADY_SECONDS)
                LOG.warning("The %s ended with status %s; starting another", name, child.process.exitcode)
                child.process.close()
                child.process = None
            if child.process is None and child.due_at <= now:
                child.process, child.started_at = self._fork(name, child.work), now

    def send(self, number: int, names: Collection[str]) -> None:
        for process in self._running(names):
            with contextlib.suppress(ProcessLookupError):
                if process.pid:
                    os.kill(process.pid, number)

    def stop(self, names: Collection[str], seconds: float) -> None:
        self.send(signal.SIGTERM, names)
        give_up_at = time.monotonic() + seconds
        for process in self._running(names):
            process.join(max(0, give_up_at - time.monotonic()))
            process.kill()
            process.join()

    def _running(self, names: Collection[str]) -> list[BaseProcess]:
        processes = (child.process for name, child in self._children.items() if name in names)
        return [process for process in processes if process and process.is_alive()]

    def _fork(self, name: str, work: Callable[[], int]) -> BaseProcess:
        self._before_fork()
        process = multiprocessing.get_context("fork").Process(target=_be_child, args=(name, work), name=name)
        # Or a signal that comes before the child has its own handlers would be lost in a copy of ours.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        return process


def _be_child(name: str, work: Callable[[], int]) -> None:
    setproctitle(f"shardsched: {name}")
    try:
        sys.exit(work())
    except SchedulerError as error:
        LOG.error("%s", error)
        sys.exit(1)
