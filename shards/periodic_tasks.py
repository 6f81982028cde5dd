"""What a worker does by the clock: renew its lease and its holds, keep its table fresh, and tidy the ledger."""

import logging
import threading
from collections.abc import Callable

from shardsched.db.claims.provisional import HOLD_SECONDS
from shardsched.db.ledger import Ledger
from shardsched.db.services.worker_registrations import LEASE_SECONDS
from shardsched.model.errors import SchedulerError
from shardsched.shards.worker import Worker

LOG = logging.getLogger(__name__)

_RENEW_SECONDS = LEASE_SECONDS / 4
_CATCH_UP_SECONDS = 1.0
_HOLDS_SECONDS = HOLD_SECONDS / 5
_LAPSE_SECONDS = 1.0
_TIDY_SECONDS = 20.0


class WorkerPeriodicTasks:
    """`renamed` is called when the worker has had to take a new name, because it was away and another took its own."""

    def __init__(self, worker: Worker, ledger: Ledger, renamed: Callable[[], None]) -> None:
        self._worker, self._ledger, self._renamed = worker, ledger, renamed
        self._addressable = False
        self._renewing = threading.Lock()
        self._stopping = threading.Event()
        # A thread each, so that a long refresh or tidy cannot let the lease lapse.
        self._threads = [
            threading.Thread(target=self._repeat, args=chore, daemon=True)
            for chore in (
                (self._renew, _RENEW_SECONDS),
                (worker.catch_up, _CATCH_UP_SECONDS),
                (self._mind_holds, _HOLDS_SECONDS),
                (self._lapse, _LAPSE_SECONDS),
                (self.tidy, _TIDY_SECONDS),
            )
        ]
        for thread in self._threads:
            thread.start()

    def advertise(self, addressable: bool) -> None:
        """Tell routers to send work, or to stop."""
        self._addressable = addressable
        _attempt(self._renew)

    def tidy(self) -> None:
        self._ledger.tidy(self._worker.shard)

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        _attempt(lambda: self._ledger.leases.surrender(self._worker.lease))
        self._worker.close()

    def _repeat(self, chore: Callable[[], None], seconds: float) -> None:
        while not self._stopping.wait(seconds):
            _attempt(chore)

    def _mind_holds(self) -> None:
        self._worker.siding.renew()
        self._ledger.provisional.expire()
        self._worker.proposer.conclude_overdue()

    def _lapse(self) -> None:
        self._worker.count_lapsed(self._ledger.lapse(noted=self._worker.settings.router.history_size > 0))

    def _renew(self) -> None:
        worker, leases = self._worker, self._ledger.leases
        with self._renewing:
            # Stuck past every deadline, as in a plugin that never returns, it should be sent nothing more.
            stuck = worker.busy_seconds > worker.settings.router.timeout
            if not leases.renew(worker.lease, addressable=self._addressable and not stuck):
                lost = worker.lease.name
                worker.lease = leases.acquire(worker.shard, worker.settings.host)
                LOG.warning("Another worker took the name %s; going on as %s", lost, worker.lease.name)
                self._renamed()


def _attempt(chore: Callable[[], None]) -> None:
    try:
        chore()
    except SchedulerError as error:
        LOG.warning("%s", error)
    except Exception:
        LOG.exception("A worker's periodic task failed")
