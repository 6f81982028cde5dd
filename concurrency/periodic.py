"""Runs periodic tasks in background threads."""

import logging
import threading
from collections.abc import Callable

from shardsched.model.errors import SchedulerError

LOG = logging.getLogger(__name__)

# The minimum pause after an error. Without it, a task with a short interval would spin while the database is down.
_PAUSE_AFTER_ERROR_SECONDS = 0.4


class PeriodicTasks:
    """A set of periodic tasks that stop together. Each has its own thread, so a slow task cannot delay the others."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def start(self, action: str, interval: float, task: Callable[[], object], *, run_at_once: bool = False) -> None:
        """Run `task` with `interval` seconds between runs. `action` completes the log line "Cannot ...".

        An error does not end the task, and an error that repeats is logged only once.
        """

        def run() -> None:
            pause = 0.0 if run_at_once else interval
            last_error = None
            while not self.stopping.wait(pause):
                try:
                    task()
                    pause, last_error = interval, None
                except Exception as error:
                    if str(error) != last_error:
                        log = LOG.warning if isinstance(error, SchedulerError) else LOG.exception
                        log("Cannot %s: %s", action, error)
                    pause, last_error = max(interval, _PAUSE_AFTER_ERROR_SECONDS), str(error)

        thread = threading.Thread(target=run, name=action, daemon=True)
        self._threads.append(thread)
        thread.start()

    def stop(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds for each running task to return. Return whether all of them did."""
        self.stopping.set()
        for thread in self._threads:
            thread.join(timeout)
        return not any(thread.is_alive() for thread in self._threads)
