"""The `nova sync` service, which copies Nova's state to shardsched's database. That copy is the "mirror".

A "pass" is one round of copying. Of several sync processes, the one that holds the lease is active and runs the passes.
A routine pass runs on a timer. A router can also request a pass: either a full one, or a quick one, which skips the
instances and the compute nodes.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import Final

from shardsched.adapters.nova.databases.connections import UnreadableSchema
from shardsched.adapters.nova.mirror.readers.change_tracker import ReadScope
from shardsched.adapters.nova.mirror.sync import MirrorSync
from shardsched.concurrency.periodic import PeriodicTasks
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.db.mirror.rebuild import MirrorRebuilder
from shardsched.db.mirror.state import LEASE_SECONDS, LeadershipLost, SyncFindings
from shardsched.db.sql.database import Database
from shardsched.model.errors import InvalidInput, SchedulerError

LOG = logging.getLogger(__name__)

# Unless a pass is requested, the sync idles for a multiple of the last pass's duration, within these bounds.
_IDLE_FACTOR: Final = 10
_MIN_IDLE_SECONDS: Final = 1.0
_MAX_IDLE_SECONDS: Final = 5.0
# How often the sync checks whether a pass has been requested. A router also wakes the sync, so that it checks at once.
_POLL_SECONDS: Final = 0.1
# A routine pass skips the tables that the database server reports as unchanged. That report may be wrong, so all tables
# are scanned this often.
_FULL_SCAN_SECONDS: Final = 30.0
_STANDBY_SECONDS: Final = 0.5
# After failing for this long, the service releases its lease, because a standby may be able to reach the databases.
_STEP_DOWN_AFTER_SECONDS: Final = 5.0
_STOP_TIMEOUT_SECONDS: Final = 5.0
# If the mirror's database was emptied or restored from a backup, it is rebuilt. The rebuild waits until the
# database has stayed unchanged for this long, so that a restore in progress can finish.
_REBUILD_DELAY_SECONDS: Final = 3.0


class SyncService:
    """Runs sync passes in background threads, which start at once. A fatal error sets `failure` and stops them."""

    def __init__(self, ledger: Ledger, settings: Settings, on_failure: Callable[[], None] = lambda: None) -> None:
        self.failure: InvalidInput | None = None
        self._state, self._on_failure = ledger.mirror, on_failure
        self._sync = MirrorSync(ledger, settings)
        self._database = Database(settings.database.url, pool_size=1)
        self._rebuilder = MirrorRebuilder(self._database)
        self._is_newly_active = False
        self._logged_messages: set[str] = set()
        self._failing_since: float | None = None
        self._next_pass_at = self._next_full_scan_at = 0.0
        self._wakeup = threading.Event()
        self._tasks = PeriodicTasks()
        self._tasks.start("sync the mirror", 0, self._poll)
        # Renewal has its own thread, so that the lease does not expire during a long pass.
        self._tasks.start("renew the mirror's lease", LEASE_SECONDS / 4, self._renew_lease)

    def reconfigure(self, settings: Settings) -> None:
        self._sync.reconfigure(settings)

    def wake(self) -> None:
        """Check for a requested pass now, instead of at the next poll."""
        self._wakeup.set()

    def stop(self) -> None:
        self._tasks.stopping.set()
        self.wake()
        self._tasks.stop(_STOP_TIMEOUT_SECONDS)
        self._step_down()
        self._sync.close()
        self._database.close()

    def _poll(self) -> None:
        self._wakeup.clear()
        try:
            if (scope := self._scope_of_due_pass()) and self._is_mirror_intact() and self._ensure_active():
                self._run_pass(scope)
            elif scope is None:
                self._wakeup.wait(min(_POLL_SECONDS, self._next_pass_at - time.monotonic()))
        except LeadershipLost:
            LOG.warning("Another sync has taken over; standing by")
        except UnreadableSchema as error:
            # This is not fatal, because a table or a column can be missing for a while during an upgrade.
            self._recover(error)
        except InvalidInput as error:
            LOG.error("The sync has stopped: %s", error)
            self._record_error(str(error))
            self._step_down()
            self.failure = error
            self._tasks.stopping.set()
            self._on_failure()
        except Exception as error:
            self._recover(error)

    def _scope_of_due_pass(self) -> ReadScope | None:
        """Return what the next pass must read, or None if no pass is due."""
        now = time.monotonic()
        if self._sync.owner is None or self._failing_since or now >= self._next_full_scan_at:
            return ReadScope()
        try:
            requested = self._state.requested_passes()
        except SchedulerError:
            # Treat a pass as due, so that `_is_mirror_intact` checks whether the database was emptied or is only down.
            return ReadScope()
        is_requested = requested.quick or requested.full
        if now >= self._next_pass_at:
            return ReadScope(skips_idle_tables=not is_requested)
        return ReadScope(is_quick_pass=not requested.full) if is_requested else None

    def _is_mirror_intact(self) -> bool:
        """Return whether the mirror's database is intact. A standby process checks this too.

        If the database was emptied or restored from a backup, try to rebuild it and return False.
        """
        if (loss := self._rebuilder.check_for_loss()) is None:
            return True
        self._log_once(f"The mirror's database is lost: {loss.cause}")
        # Giving up the lease also discards what the sync remembers of the database's contents.
        self._step_down()
        is_stopping = self._tasks.stopping.wait(_REBUILD_DELAY_SECONDS)
        if not is_stopping and self._rebuilder.check_for_loss() == loss and self._rebuilder.rebuild():
            LOG.warning("The mirror's database has new tables, which the next pass fills")
        return False

    def _ensure_active(self) -> bool:
        """Return whether this process is the active sync. It takes over if no other is."""
        if self._sync.owner is None:
            if not self._sync.take_over():
                self._tasks.stopping.wait(_STANDBY_SECONDS)
                return False
            LOG.info("This is now the active sync")
            self._is_newly_active = True
        return True

    def _run_pass(self, scope: ReadScope) -> None:
        started_at = time.monotonic()
        # The database may have been rebuilt or restored before this process took over, which lowers the fleet's version
        # and the pass number. Routers and workers still remember the earlier values, so raise both above those values.
        if self._is_newly_active:
            self._rebuilder.advance_versions()
        self._log_new_warnings(self._sync.run_pass(scope))
        if self._is_newly_active:
            self._rebuilder.reload_workers()
            self._is_newly_active = False
        # `check_for_loss` also remembers the latest pass number, so that it can later detect a restored backup.
        self._rebuilder.check_for_loss()
        self._failing_since = None
        duration = time.monotonic() - started_at
        LOG.debug("A pass took %.3f s", duration)
        if not scope.is_quick_pass:
            idle_seconds = min(max(_MIN_IDLE_SECONDS, _IDLE_FACTOR * duration), _MAX_IDLE_SECONDS)
            self._next_pass_at = time.monotonic() + idle_seconds
            if not scope.skips_idle_tables:
                self._next_full_scan_at = time.monotonic() + _FULL_SCAN_SECONDS

    def _recover(self, error: Exception) -> None:
        expected = isinstance(error, SchedulerError)
        message = str(error) if expected else f"the sync failed with {type(error).__name__}; see the sync's log"
        self._log_once(f"The mirror is going stale: {message}", exc_info=not expected)
        self._record_error(message)
        self._failing_since = self._failing_since or time.monotonic()
        if time.monotonic() - self._failing_since > _STEP_DOWN_AFTER_SECONDS:
            self._failing_since = None
            self._step_down()
            self._tasks.stopping.wait(_STANDBY_SECONDS)
        self._tasks.stopping.wait(_STANDBY_SECONDS)

    def _log_once(self, message: str, *, exc_info: bool = False) -> None:
        """Log a warning, unless it has been logged since the last successful pass."""
        if message not in self._logged_messages:
            LOG.warning("%s", message, exc_info=exc_info)
        self._logged_messages.add(message)

    def _log_new_warnings(self, findings: SyncFindings) -> None:
        dead_cells = (f"ignoring the hosts of {cell_and_cause}" for cell_and_cause in findings.dead_cells.values())
        warnings = {*findings.warnings, *dead_cells}
        for warning in sorted(warnings - self._logged_messages):
            LOG.warning("%s", warning)
        self._logged_messages = warnings

    def _record_error(self, message: str) -> None:
        with contextlib.suppress(LeadershipLost, SchedulerError):
            if owner := self._sync.owner:
                self._state.record_error(owner, message)

    def _step_down(self) -> None:
        with contextlib.suppress(LeadershipLost, SchedulerError):
            self._sync.step_down()

    def _renew_lease(self) -> None:
        # Ignore errors, because the next pass detects and reports a takeover or an unreachable database.
        with contextlib.suppress(LeadershipLost, SchedulerError):
            if owner := self._sync.owner:
                self._state.renew_lease(owner)
