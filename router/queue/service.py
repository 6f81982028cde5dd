"""The queue inside a router service: whichever router has the lease runs it, and sends its notifications."""

import contextlib
import logging
import secrets
import threading
from collections.abc import Callable
from typing import Any

from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.queue.notifications import Send
from shardsched.db.queue.store import RUNNER_LEASE_SECONDS
from shardsched.model.errors import SchedulerError
from shardsched.router.queue.runner import Runner
from shardsched.router.router import Router

LOG = logging.getLogger(__name__)

_LOOK_SECONDS = 0.2
_RENEW_SECONDS = RUNNER_LEASE_SECONDS / 4
_TIDY_SECONDS = 20.0
_FINISH_SECONDS = 5.0


class QueueService:
    """Runs from when it is made until `close`. `send` raises a SchedulerError if the broker did not take it."""

    def __init__(self, router: Router, ledger: Ledger, settings: Callable[[], Settings], send: Send) -> None:
        self._router, self._ledger, self._settings, self._send = router, ledger, settings, send
        self._name = secrets.token_hex(16)
        self._runner: Runner | None = None
        self._is_leading = False
        self._closing = threading.Event()
        # A thread each, so that neither a long round nor a broker that is away lets the lease lapse.
        self._threads = [
            threading.Thread(target=self._repeat, args=chore, name="queue", daemon=True)
            for chore in (
                (self._renew, _RENEW_SECONDS),
                (self._run, 0.0),
                (self._announce, 2 * _LOOK_SECONDS),
                (self._tidy, _TIDY_SECONDS),
            )
        ]
        for thread in self._threads:
            thread.start()

    def poke(self) -> None:
        if runner := self._runner:
            runner.poke()

    def close(self) -> None:
        self._closing.set()
        self.poke()
        for thread in self._threads:
            thread.join(_FINISH_SECONDS)
        if self._runner and not any(thread.is_alive() for thread in self._threads):
            self._runner.finish(_FINISH_SECONDS)
        with contextlib.suppress(SchedulerError):
            self._ledger.queue.resign(self._name)

    def _repeat(self, chore: Callable[[], None], seconds: float) -> None:
        is_failing = False
        while not self._closing.is_set():
            try:
                chore()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    log = LOG.warning if isinstance(error, SchedulerError) else LOG.exception
                    log("The queue is held up: %s", error)
                is_failing = True
            self._closing.wait(max(seconds, _RENEW_SECONDS) if is_failing else seconds)

    def _renew(self) -> None:
        was_leading, self._is_leading = (
            self._is_leading,
            self._ledger.queue.lead(self._name, is_leading=self._is_leading),
        )
        self._router.metrics.queue.leading.set(self._is_leading)
        if self._is_leading != was_leading:
            LOG.info("This router %s the queue", "runs" if self._is_leading else "no longer runs")
        if self._is_leading:
            self._ledger.queue.expire()

    def _run(self) -> None:
        if not self._is_leading:
            self._runner = None
            self._closing.wait(_LOOK_SECONDS)
            return
        runner = self._runner = self._runner or Runner(self._router, self._ledger, self._settings().rules)
        try:
            runner.step(_LOOK_SECONDS)
        except SchedulerError:
            raise
        except Exception:
            # Its memory may be half changed, and the ledger has all that a new one needs.
            self._runner = None
            raise

    def _announce(self) -> None:
        def send(event: str, payload: dict[str, Any]) -> None:
            self._send(event, payload)
            self._router.metrics.queue.told(event, payload)

        while self._is_leading and not self._closing.is_set() and self._ledger.queue.deliver(send):
            pass

    def _tidy(self) -> None:
        if self._is_leading:
            self._ledger.queue.forget(self._router.settings.queue.keep_outcomes)
