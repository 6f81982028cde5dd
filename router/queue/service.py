"""Runs the queue inside a router service. Only the elected leader processes the queue and sends its notifications."""

import contextlib
import logging
import secrets
from collections.abc import Callable
from typing import Any

from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.queue.notifications import Send
from shardsched.db.queue.store import LEADERSHIP_SECONDS
from shardsched.model.errors import SchedulerError
from shardsched.router.queue.runner import QueueRunner
from shardsched.router.router import Router

LOG = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_RENEW_SECONDS = LEADERSHIP_SECONDS / 4
_CLEAN_UP_SECONDS = 20.0
_FINISH_SECONDS = 5.0


class QueueService:
    """The queue's background tasks, which run until `close`.

    `send` must raise a SchedulerError if sending fails. Without `send`, the notifications stay in the database.
    """

    def __init__(self, router: Router, ledger: Ledger, settings: Callable[[], Settings], send: Send | None) -> None:
        self._router, self._ledger, self._settings = router, ledger, settings
        self._name = secrets.token_hex(16)
        self._runner: QueueRunner | None = None
        self._is_leading = False
        self._tasks = tasks = PeriodicTasks()
        self._closing = tasks.stopping
        tasks.start("renew the queue's leadership", _RENEW_SECONDS, self._renew, run_at_once=True)
        tasks.start("run the queue", 0.0, self._run, run_at_once=True)
        if send:
            tasks.start(
                "send notifications", 2 * _POLL_SECONDS, lambda: self._send_notifications(send), run_at_once=True
            )
        tasks.start("delete old tickets", _CLEAN_UP_SECONDS, self._delete_old_tickets, run_at_once=True)

    def wake(self) -> None:
        if runner := self._runner:
            runner.wake()

    def close(self) -> None:
        self._closing.set()
        self.wake()
        if self._tasks.stop(_FINISH_SECONDS) and self._runner:
            self._runner.finish(_FINISH_SECONDS)
        with contextlib.suppress(SchedulerError):
            self._ledger.queue.resign(self._name)

    def _renew(self) -> None:
        was_leading = self._is_leading
        self._is_leading = self._ledger.queue.try_lead(self._name, is_leading=was_leading)
        self._router.metrics.queue.is_leader.set(self._is_leading)
        if self._is_leading != was_leading:
            LOG.info("This router %s the queue", "runs" if self._is_leading else "no longer runs")
        if self._is_leading:
            self._ledger.queue.expire()

    def _run(self) -> None:
        if not self._is_leading:
            self._runner = None
            self._closing.wait(_POLL_SECONDS)
            return
        runner = self._runner = self._runner or QueueRunner(self._router, self._ledger, self._settings().rules)
        try:
            runner.step(_POLL_SECONDS)
        except SchedulerError:
            raise
        except Exception:
            # Discard the runner, because its state may be inconsistent. A new runner rereads the ledger.
            self._runner = None
            raise

    def _send_notifications(self, send: Send) -> None:
        def deliver(event: str, payload: dict[str, Any]) -> None:
            send(event, payload)
            self._router.metrics.queue.record_notification(event, payload)

        while self._is_leading and not self._closing.is_set() and self._ledger.queue.deliver_notifications(deliver):
            pass

    def _delete_old_tickets(self) -> None:
        if self._is_leading:
            self._ledger.queue.delete_old(self._router.settings.queue.keep_outcomes)
