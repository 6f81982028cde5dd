"""One service as a process: it waits for its database, reloads on SIGHUP, and finishes its work on SIGTERM."""

import logging
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any, NoReturn, Protocol, TypeVar, runtime_checkable

from shardsched.cli.wiring import open_ledger
from shardsched.conf.loading import Loaded
from shardsched.conf.reloading import carry_over
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.model.errors import InvalidInput, Unreachable
from shardsched.rpc.transport import open_transport

LOG = logging.getLogger(__name__)

T = TypeVar("T")

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_TICK_SECONDS = 0.5
_STOPPING_MARGIN_SECONDS = 10


class Service(Protocol):
    def stop(self) -> None: ...


@runtime_checkable
class Reloadable(Protocol):
    def reconfigure(self, settings: Settings) -> None: ...


ServiceFactory = Callable[[Any, Ledger, Settings], Service]
ConfigLoader = Callable[[], Loaded]


class SignalQueue:
    """Holds signals until the main loop is ready for them."""

    def __init__(self, ignored: int | None = None) -> None:
        self._caught: queue.SimpleQueue[int] = queue.SimpleQueue()
        for number in SIGNALS:
            signal.signal(number, signal.SIG_IGN if number == ignored else lambda caught, _: self._caught.put(caught))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    def next(self, seconds: float = _TICK_SECONDS) -> int | None:
        try:
            return self._caught.get(timeout=seconds)
        except queue.Empty:
            return None


def retry_until_reachable(attempt: Callable[[], T]) -> T:
    """Services may be started before the database is."""
    complaint = None
    while True:
        try:
            return attempt()
        except Unreachable as error:
            if str(error) != complaint:
                LOG.warning("Waiting: %s", complaint := str(error))
            time.sleep(1)


def reloaded(load: ConfigLoader, running: Settings, take_on: Callable[[Settings], None]) -> Settings | None:
    """The settings to go on with, or None if the files have a mistake. `take_on` may find one too."""
    try:
        fresh = load()
        settings, kept = carry_over(running, fresh.settings)
        take_on(settings)
    except InvalidInput as error:
        for line in str(error).splitlines():
            LOG.error("Not reloading, and keeping the old settings: %s", line)
        return None
    for warning in (*fresh.warnings, *(f"{option} changes only with a restart" for option in kept)):
        LOG.warning("%s", warning)
    return settings


def run(
    loaded: Loaded, settings: Settings, load: ConfigLoader, start: ServiceFactory, parent: int | None = None
) -> int:
    """Serve until told to stop, or until the `parent` process is gone."""
    # Ctrl-C reaches the children too, but it is for their parent to say who stops first.
    signals, resources = SignalQueue(ignored=signal.SIGINT if parent else None), ExitStack()
    starting = _in_background(lambda: retry_until_reachable(lambda: _start(loaded, settings, start, resources)))
    wants_reload = False
    while (caught := signals.next(_TICK_SECONDS if starting.done() else 0.05)) in (None, signal.SIGHUP):
        if parent not in (None, os.getppid()):
            break
        wants_reload = wants_reload or caught is not None
        service = starting.result() if starting.done() else None
        if service is not None and wants_reload:
            wants_reload = False
            if isinstance(service, Reloadable) and (fresh := reloaded(load, settings, service.reconfigure)):
                settings = fresh
                LOG.info("Reloaded the configuration")
    if not wait([starting], timeout=2).done:
        _exit_now(0)
    stopping = _in_background(resources.close)
    give_up_at = time.monotonic() + settings.router.timeout + _STOPPING_MARGIN_SECONDS
    while not stopping.done():
        if time.monotonic() > give_up_at or (caught == signals.next(0.05) == signal.SIGINT):
            LOG.error("Stopping with work still in hand")
            _exit_now(1)
    stopping.result()
    return 0


def _start(loaded: Loaded, settings: Settings, start: ServiceFactory, resources: ExitStack) -> Service:
    with ExitStack() as opened:
        ledger = opened.enter_context(open_ledger(settings))
        transport = open_transport(loaded.oslo)
        opened.callback(transport.cleanup)
        service = start(transport, ledger, settings)
        opened.callback(service.stop)
        resources.push(opened.pop_all())
    return service


def _in_background(work: Callable[[], T]) -> Future[T]:
    """With the broker away, starting and stopping can wait for ever, and the process must still answer signals."""
    future: Future[T] = Future()

    def settle() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=settle, daemon=True).start()
    return future


def _exit_now(status: int) -> NoReturn:
    logging.shutdown()
    os._exit(status)
