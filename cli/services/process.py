"""Runs one service as a process: waits for the database, reloads on SIGHUP and shuts down gracefully on SIGTERM."""

import functools
import gc
import logging
import os
import queue
import signal
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from typing import Any, NoReturn, Protocol, TypeVar

from shardsched.cli.wiring import open_ledger
from shardsched.concurrency.retry import Backoff, retry
from shardsched.concurrency.threads import run_in_thread
from shardsched.conf.loading import LoadedConfig
from shardsched.conf.reloading import merge_reloaded
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.model.errors import InvalidInput, Unreachable
from shardsched.rpc.transport import open_transport

LOG = logging.getLogger(__name__)

T = TypeVar("T")

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_POLL_SECONDS = 0.5
_STOPPING_MARGIN_SECONDS = 10


class Service(Protocol):
    def reconfigure(self, settings: Settings) -> None: ...
    def stop(self) -> None: ...


# Starts a service from an oslo.messaging transport, the ledger (shardsched's database) and the settings.
ServiceFactory = Callable[[Any, Ledger, Settings], Service]
ConfigLoader = Callable[[], LoadedConfig]


class SignalQueue:
    """Queues signals, so that they are processed in the main loop and not inside a signal handler."""

    def __init__(self, ignored: int | None = None) -> None:
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        for signum in SIGNALS:
            signal.signal(signum, signal.SIG_IGN if signum == ignored else lambda number, _: self._signals.put(number))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    def next(self, timeout: float = _POLL_SECONDS) -> int | None:
        try:
            return self._signals.get(timeout=timeout)
        except queue.Empty:
            return None


def retry_until_reachable(attempt: Callable[[], T]) -> T:
    """Retry `attempt` every second while it raises Unreachable, since a service may start before its database."""
    # `lru_cache` skips a call whose argument equals the previous one, so a repeated message is logged only once.
    log_once = functools.lru_cache(maxsize=1)(functools.partial(LOG.warning, "Waiting: %s"))

    def attempt_and_log() -> T:
        try:
            return attempt()
        except Unreachable as error:
            log_once(str(error))
            raise

    return retry(attempt_and_log, Unreachable, Backoff(1))


def reload_settings(
    load_config: ConfigLoader, current: Settings, apply: Callable[[Settings], None], *, log_warnings: bool = True
) -> Settings | None:
    """Reload and apply the configuration. Return the new settings, or None if loading or `apply` rejects them."""
    try:
        loaded = load_config()
        settings, restart_options = merge_reloaded(current, loaded.settings)
        apply(settings)
    except InvalidInput as error:
        for line in str(error).splitlines():
            LOG.error("Not reloading, and keeping the old settings: %s", line)
        return None
    if log_warnings:
        for warning in (*loaded.warnings, *(f"{option} changes only with a restart" for option in restart_options)):
            LOG.warning("%s", warning)
    return settings


def run(
    loaded: LoadedConfig,
    settings: Settings,
    load_config: ConfigLoader,
    start: ServiceFactory,
    parent_pid: int | None = None,
) -> int:
    """Run a service until the process receives SIGTERM or SIGINT, or its parent exits.

    `settings` may be newer than `loaded.settings`, if the parent reloaded the configuration before it forked.
    """
    # Ctrl-C is also delivered to child processes. They ignore it, so that the parent controls the shutdown order.
    signals = SignalQueue(ignored=signal.SIGINT if parent_pid else None)
    resources = ExitStack()
    # Start-up and shutdown block while the broker is down. They run in other threads, so that signals are handled.
    starting = run_in_thread(lambda: retry_until_reachable(lambda: _open_service(loaded, settings, start, resources)))
    wants_reload = False
    while (signum := signals.next(_POLL_SECONDS if starting.done() else 0.05)) in (None, signal.SIGHUP):
        if parent_pid not in (None, os.getppid()):
            break
        wants_reload = wants_reload or signum == signal.SIGHUP
        service = starting.result() if starting.done() else None
        if service is not None and wants_reload:
            wants_reload = False
            # A child process logs no warnings, because its parent logged them before it forwarded the signal.
            if new_settings := reload_settings(load_config, settings, service.reconfigure, log_warnings=not parent_pid):
                settings = new_settings
                LOG.info("Reloaded the configuration")
    # A service that is still waiting for its database or broker has no work to finish.
    if not wait([starting], timeout=2).done:
        _exit_now(0)
    stopping = run_in_thread(resources.close)
    deadline = time.monotonic() + settings.router.timeout + _STOPPING_MARGIN_SECONDS
    while not stopping.done():
        # `signum` is the signal that began the shutdown. If it was Ctrl-C, a second Ctrl-C forces the exit.
        if time.monotonic() > deadline or (signals.next(0.05) == signal.SIGINT and signum == signal.SIGINT):
            LOG.error("Exiting before all work has finished")
            _exit_now(1)
    stopping.result()
    return 0


def _open_service(
    loaded: LoadedConfig, settings: Settings, start_service: ServiceFactory, resources: ExitStack
) -> Service:
    """Start the service, and add its clean-up to `resources`. If the start fails, everything is closed at once."""
    with ExitStack() as stack:
        ledger = stack.enter_context(open_ledger(settings, warn_if_stale=False))
        transport = open_transport(loaded.oslo_conf)
        stack.callback(transport.cleanup)
        service = start_service(transport, ledger, settings)
        stack.callback(service.stop)
        resources.push(stack.pop_all())
    # A full garbage collection stops every thread. Most of its time would go to modules and other objects that live as
    # long as the process, so make later collections skip the objects that exist now.
    gc.collect()
    gc.freeze()
    return service


def _exit_now(status: int) -> NoReturn:
    logging.shutdown()
    os._exit(status)
