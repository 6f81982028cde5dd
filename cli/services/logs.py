"""Sets up a service's log, and makes sure that an error which ends the service reaches that log."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from oslo_log import log

from shardsched.conf.loading import Loaded
from shardsched.model.errors import SchedulerError

LOG = logging.getLogger(__name__)


def set_up_logging(loaded: Loaded) -> None:
    log.setup(loaded.oslo_conf, "shardsched")
    # oslo.log does this for the main thread only.
    threading.excepthook = _log_thread_error


@contextmanager
def log_fatal_error() -> Iterator[None]:
    """Log a SchedulerError and raise it again. The command prints it only on stderr, which may go nowhere."""
    try:
        yield
    except SchedulerError as error:
        for line in str(error).splitlines():
            LOG.critical("Stopping: %s", line)
        raise


def _log_thread_error(failure: threading.ExceptHookArgs) -> None:
    LOG.error("The thread %s failed", failure.thread and failure.thread.name, exc_info=failure.exc_value)
