"""Sets up a service's log, and makes sure that an error which ends the service reaches that log."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from oslo_log import log

from shardsched.cli.services.log_destinations import find_fallbacks, only_stderr
from shardsched.conf.loading import InvalidConfiguration, LoadedConfig
from shardsched.model.errors import SchedulerError

LOG = logging.getLogger(__name__)

_OUR_LOGGER = "shardsched"


def set_up_logging(loaded: LoadedConfig, program: str) -> None:
    """Set up oslo.log from the options. A destination that cannot be used is replaced by stderr, with a warning."""
    conf = loaded.oslo_conf
    fallbacks = list(find_fallbacks(conf))
    for fallback in fallbacks:
        fallback.apply(conf)
    if conf.log_dir and not conf.log_file:
        conf.set_override("log_file", f"{program}.log")
    try:
        log.setup(conf, _OUR_LOGGER)
    except Exception as error:  # A handler can raise any exception.
        fallbacks.append(only_stderr(error))
        fallbacks[-1].apply(conf)
        log.setup(conf, _OUR_LOGGER)
    if conf.log_config_append:
        _copy_nova_logger_config()
    for fallback in fallbacks:
        LOG.warning("%s", fallback.warning)
    # oslo.log logs the uncaught exceptions of the main thread only.
    threading.excepthook = _log_thread_error


def log_invalid_configuration(error: InvalidConfiguration, program: str) -> None:
    """Log the configuration's errors, but only if the valid part of it sends the log somewhere besides the console."""
    conf = error.valid_part.oslo_conf
    if conf.log_file or conf.log_dir or conf.log_config_append or conf.use_syslog or conf.use_journal:
        # A failure to open the log is ignored, so that the caller can still print the configuration's errors.
        with suppress(Exception):
            set_up_logging(error.valid_part, program)
            _log_stop(error)


@contextmanager
def log_fatal_error() -> Iterator[None]:
    """Log a SchedulerError and raise it again. The CLI prints it only on stderr, which a service may discard."""
    try:
        yield
    except SchedulerError as error:
        _log_stop(error)
        raise


def _copy_nova_logger_config() -> None:
    """Copy the level and handlers of nova-scheduler's logger to shardsched's logger.

    Nothing changes if the logging configuration has already set up shardsched's logger.
    """
    our_logger, scheduler_logger = logging.getLogger(_OUR_LOGGER), logging.getLogger("nova.scheduler")
    if our_logger.handlers or our_logger.level:
        return
    our_logger.setLevel(scheduler_logger.getEffectiveLevel())
    # Collect the handlers that nova-scheduler's log records would reach. Stop after a logger that does not propagate.
    for logger in (scheduler_logger, logging.getLogger("nova")):
        if our_logger.propagate:
            our_logger.handlers, our_logger.propagate = [*our_logger.handlers, *logger.handlers], logger.propagate


def _log_stop(error: SchedulerError) -> None:
    for line in str(error).splitlines():
        LOG.critical("Stopping: %s", line)


def _log_thread_error(failure: threading.ExceptHookArgs) -> None:
    LOG.error("The thread %s failed", failure.thread and failure.thread.name, exc_info=failure.exc_value)
