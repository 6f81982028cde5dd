"""A side job of nova-scheduler's, on a thread of its own."""

import logging
import threading
from collections.abc import Callable

from shardsched.model.errors import SchedulerError

LOG = logging.getLogger(__name__)

_STOP_SECONDS = 2.0


class Periodic:
    """Runs at once, then every `seconds`. A failure is logged once, however long it lasts."""

    def __init__(self, what: str, seconds: float, job: Callable[[], None]) -> None:
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(what, seconds, job), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join(_STOP_SECONDS)

    def _run(self, what: str, seconds: float, job: Callable[[], None]) -> None:
        last_trouble = None
        while not self._stopping.is_set():
            try:
                job()
                last_trouble = None
            except Exception as error:
                if str(error) != last_trouble:
                    LOG.warning("Cannot %s: %s", what, error, exc_info=not isinstance(error, SchedulerError))
                last_trouble = str(error)
            self._stopping.wait(seconds)
