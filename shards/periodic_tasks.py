"""A worker's periodic tasks: renewing its registration and claims, refreshing its hosts, and cleaning the database."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.db.claims.provisional import PROVISIONAL_SECONDS
from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import REGISTRATION_SECONDS
from shardsched.model.errors import PluginFailed, SchedulerError
from shardsched.shards.worker import Worker

LOG = logging.getLogger(__name__)

_REFRESH_SECONDS = 1.0
_EXPIRE_SECONDS = 1.0
_CHECK_PLUGINS_SECONDS = 5.0
_CLEAN_UP_SECONDS = 20.0


class WorkerPeriodicTasks:
    """Runs the tasks. `on_renamed` is called if the worker's registration expired and another worker took its name."""

    def __init__(self, worker: Worker, ledger: Ledger, on_renamed: Callable[[], None]) -> None:
        self._worker, self._ledger, self._on_renamed = worker, ledger, on_renamed
        self._addressable = False
        self._are_plugins_working = True
        self._renewal_lock = threading.Lock()
        self._tasks = PeriodicTasks()
        # The first argument completes the log line "Cannot ..." if the task fails.
        self._tasks.start("renew the worker's registration", REGISTRATION_SECONDS / 4, self._renew)
        self._tasks.start("renew provisional claims", PROVISIONAL_SECONDS / 5, worker.renewer.renew)
        self._tasks.start("refresh the host table", _REFRESH_SECONDS, worker.refresh_if_idle)
        self._tasks.start("expire claims", _EXPIRE_SECONDS, self._expire)
        self._tasks.start(f"serve the shard {worker.shard}", _CHECK_PLUGINS_SECONDS, self._check_plugins)
        self._tasks.start("clean up the ledger", _CLEAN_UP_SECONDS, lambda: ledger.clean_up(worker.shard))

    def set_addressable(self, addressable: bool) -> None:
        """Tell routers to start or stop sending work. If the database is down, the next renewal tells them."""
        self._addressable = addressable
        with suppress(SchedulerError):
            self._renew()

    def stop(self) -> None:
        self._tasks.stop()
        with suppress(SchedulerError):
            self._ledger.workers.unregister(self._worker.registration)
        self._worker.close()

    def _expire(self) -> None:
        self._worker.waiting_requests.discard_uncollected()
        self._worker.expire_claims()
        self._worker.proposer.finish_overdue()

    def _check_plugins(self) -> None:
        """Record whether the plugins work. While they do not, calls go to another worker or to nova-scheduler."""
        try:
            self._worker.check_plugins()
        except PluginFailed:
            self._are_plugins_working = False
            raise
        if not self._are_plugins_working:
            LOG.info("The plugins of the shard %s work again", self._worker.shard)
        self._are_plugins_working = True

    def _renew(self) -> None:
        worker, workers = self._worker, self._ledger.workers
        with self._renewal_lock:
            # A worker that has been busy for longer than any request may take is stuck, for example in a plugin that
            # never returns, and should get no more work.
            is_stuck = worker.busy_seconds > worker.settings.router.timeout
            addressable = self._addressable and self._are_plugins_working and not is_stuck
            if not workers.renew(worker.registration, addressable=addressable):
                old_name = worker.registration.name
                worker.registration = workers.register(worker.shard, worker.settings.host)
                # The name can be unchanged: if the database's tables were recreated, the old name is free again.
                if (name := worker.registration.name) != old_name:
                    LOG.warning("Another worker took the name %s; continuing as %s", old_name, name)
                    self._on_renamed()
