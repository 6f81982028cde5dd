"""`nova sync` as a service: active, or standing by."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Final

from shardsched.adapters.nova.mirror.sync import Sync
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.mirror.state import LEASE_SECONDS, LeadershipLost, SyncFindings
from shardsched.model.errors import InvalidInput, SchedulerError

LOG = logging.getLogger(__name__)

_INTERVAL_SECONDS: Final = 1.0
# In a large cloud a pass is long, so unless one is asked for, the sync rests this many times as long, up to a limit.
_REST_FACTOR: Final = 10
_LONGEST_REST_SECONDS: Final = 5.0
_LISTEN_SECONDS: Final = 0.05
_STANDBY_SECONDS: Final = 0.5
# A sync that has failed for this long lets another try, which may have a better view of the databases.
_PATIENCE_SECONDS: Final = 5.0
_STOP_SECONDS: Final = 5.0


class SyncService:
    """It starts at once. If it meets something that it must not read on from, it sets `failure` and ends."""

    def __init__(self, ledger: Ledger, settings: Settings, on_failure: Callable[[], None] = lambda: None) -> None:
        self.failure: InvalidInput | None = None
        self._state, self._sync, self._on_failure = ledger.mirror, Sync(ledger, settings), on_failure
        self._stopping = threading.Event()
        self._said: set[str] = set()
        self._failing_since: float | None = None
        # A thread each, so that a long pass does not let the lease lapse.
        self._threads = [threading.Thread(target=job, daemon=True) for job in (self._run, self._renew)]
        for thread in self._threads:
            thread.start()

    def reconfigure(self, settings: Settings) -> None:
        self._sync.reconfigure(settings)

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join(_STOP_SECONDS)
        self._step_down()
        self._sync.close()

    def _run(self) -> None:
        while not self._stopping.is_set():
            try:
                self._take_turn()
            except LeadershipLost:
                LOG.warning("Another sync has taken over; standing by")
            except InvalidInput as error:
                LOG.error("The sync has stopped: %s", error)
                self._report(str(error))
                self._step_down()
                self.failure = error
                self._stopping.set()
                self._on_failure()
            except Exception as error:
                self._recover(error)

    def _take_turn(self) -> None:
        if self._sync.owner is None:
            if not self._sync.take_over():
                self._stopping.wait(_STANDBY_SECONDS)
                return
            LOG.info("This is now the active sync")
        began = time.monotonic()
        self._say(self._sync.run_pass())
        self._failing_since = None
        took = time.monotonic() - began
        LOG.debug("A pass took %.3f s", took)
        due = time.monotonic() + min(max(_INTERVAL_SECONDS, _REST_FACTOR * took), _LONGEST_REST_SECONDS)
        while not self._stopping.wait(_LISTEN_SECONDS) and time.monotonic() < due:
            status = self._state.status()
            if status.wanted > status.finished:
                return

    def _recover(self, error: Exception) -> None:
        expected = isinstance(error, SchedulerError)
        trouble = str(error) if expected else f"its sync failed with {type(error).__name__}; see its log"
        if trouble not in self._said:
            LOG.warning("The mirror is going stale: %s", trouble, exc_info=not expected)
        self._said.add(trouble)
        self._report(trouble)
        self._failing_since = self._failing_since or time.monotonic()
        if time.monotonic() - self._failing_since > _PATIENCE_SECONDS:
            self._failing_since = None
            self._step_down()
            self._stopping.wait(_STANDBY_SECONDS)
        self._stopping.wait(_STANDBY_SECONDS)

    def _say(self, findings: SyncFindings) -> None:
        """Each thing once, for as long as it lasts."""
        now = {*findings.warnings, *(f"leaving out the hosts of {why}" for why in findings.dead_cells.values())}
        for warning in sorted(now - self._said):
            LOG.warning("%s", warning)
        self._said = now

    def _report(self, trouble: str) -> None:
        with contextlib.suppress(LeadershipLost, SchedulerError):
            if owner := self._sync.owner:
                self._state.fail(owner, trouble)

    def _step_down(self) -> None:
        with contextlib.suppress(LeadershipLost, SchedulerError):
            self._sync.step_down()

    def _renew(self) -> None:
        while not self._stopping.wait(LEASE_SECONDS / 4):
            # The passes find out for themselves that they are deposed, or that the ledger is away.
            with contextlib.suppress(LeadershipLost, SchedulerError):
                if owner := self._sync.owner:
                    self._state.renew(owner)
