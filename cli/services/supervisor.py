"""Starts child processes and restarts those that exit.

cotyledon and oslo.service are not used because they stop all children at once, but the workers must keep running until
the routers have finished their calls. Both libraries also signal the whole process group, which can include a `tee` in
the same pipeline.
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

# A child that ran for longer than this is restarted at once. A child that keeps exiting sooner is restarted after
# 0, 1, 2, 4... seconds, up to this limit.
_STABLE_SECONDS = 10.0


@dataclass
class _Child:
    target: Callable[[], int]
    process: BaseProcess | None = None
    started_at: float = 0.0
    restart_delay: float = 0.0
    restart_at: float = 0.0


class Supervisor:
    """Forks the children. The calling process must have one thread, and `before_fork` must close its connections."""

    def __init__(self, before_fork: Callable[[], None], title_format: str) -> None:
        """`title_format` gives a child's title in the process list, with `{}` for its name."""
        self._before_fork, self._title_format = before_fork, title_format
        self._children: dict[str, _Child] = {}

    @property
    def names(self) -> Collection[str]:
        return self._children.keys()

    def add(self, name: str, target: Callable[[], int]) -> None:
        self._children.setdefault(name, _Child(target))

    def start_missing(self) -> None:
        """Start each child that is not running, unless its restart delay has yet to pass."""
        now = time.monotonic()
        for name, child in self._children.items():
            if child.process and not child.process.is_alive():
                ran_long_enough = now - child.started_at > _STABLE_SECONDS
                child.restart_at = now if ran_long_enough else now + child.restart_delay
                child.restart_delay = 0.0 if ran_long_enough else min(2 * child.restart_delay or 1.0, _STABLE_SECONDS)
                LOG.warning("The %s ended with status %s; starting another", name, child.process.exitcode)
                child.process.close()
                child.process = None
            if child.process is None and child.restart_at <= now:
                child.process = self._fork(name, child.target)
                child.started_at = now

    def send_signal(self, signum: int, names: Collection[str]) -> None:
        for process in self._get_running(names):
            with contextlib.suppress(ProcessLookupError):
                if process.pid:
                    os.kill(process.pid, signum)

    def stop(self, names: Collection[str], timeout: float) -> None:
        self.send_signal(signal.SIGTERM, names)
        deadline = time.monotonic() + timeout
        for process in self._get_running(names):
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()

    def _get_running(self, names: Collection[str]) -> list[BaseProcess]:
        processes = (child.process for name, child in self._children.items() if name in names)
        return [process for process in processes if process and process.is_alive()]

    def _fork(self, name: str, target: Callable[[], int]) -> BaseProcess:
        self._before_fork()
        title = self._title_format.format(name)
        process = multiprocessing.get_context("fork").Process(target=_run_child, args=(title, target), name=name)
        # Block signals until the child installs its own handlers. The inherited handlers would drop the signals.
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        return process


def _run_child(title: str, target: Callable[[], int]) -> None:
    setproctitle(title)
    try:
        sys.exit(target())
    except SchedulerError as error:
        LOG.error("%s", error)
        sys.exit(1)
    except Exception:
        # multiprocessing would print the traceback on stderr only.
        LOG.exception("The process failed")
        sys.exit(1)
