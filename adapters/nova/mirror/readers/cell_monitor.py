"""Reads each Nova cell on its own thread during a sync pass, so a dead (unreadable) cell affects no other cell."""

import contextlib
import logging
import threading
import time
from concurrent.futures import Future
from typing import Final

from shardsched.adapters.nova.databases.connections import CellMapping, open_cell
from shardsched.adapters.nova.mirror.readers.cell_database import CellCache, CellChanges
from shardsched.adapters.nova.mirror.readers.change_tracker import DirtySet, ReadScope
from shardsched.concurrency.threads import run_in_thread
from shardsched.conf.settings import NovaSettings
from shardsched.model.errors import SchedulerError

LOG = logging.getLogger(__name__)

CELL_TIMEOUT_SECONDS: Final = 4.0
# The sync's first pass fetches every row. In that pass, a cell gets more time once the cell's database has responded.
_FIRST_PASS_TIMEOUT_SECONDS: Final = 60.0
# A cell that was dead gets a short timeout so that it does not slow every pass. Its read continues in the background.
_DEAD_CELL_TIMEOUT_SECONDS: Final = 0.1


class CellMonitor:
    """Reads one Nova cell. If the read failed in this pass, `error` says why and `cache` keeps the last contents."""

    def __init__(self, mapping: CellMapping, settings: NovaSettings) -> None:
        self.mapping, self._settings = mapping, settings
        self.cache: CellCache | None = None
        self.error: str | None = None
        self._pending: Future[CellChanges] | None = None
        self._connected = threading.Event()
        self._started_at = 0.0
        self._started_this_pass = self._last_read_succeeded = False

    @property
    def warnings(self) -> list[str]:
        if self.error or not self.cache:
            return []
        revision = [self.cache.source.revision_warning] if self.cache.source.revision_warning else []
        return [*revision, *(f"{self.mapping.label}: {why}" for why in sorted(self.cache.malformed_nodes.values()))]

    def start_read(self, dirty: DirtySet, scope: ReadScope) -> None:
        """Start a read unless an earlier read is still running. `dirty` collects the uuids of what has changed."""
        if self._pending and self._pending.done():
            self._apply_result(dirty)
        self._started_this_pass = self._pending is None
        if not self._started_this_pass:
            return
        try:
            cache = self.cache or CellCache(open_cell(self.mapping, self._settings), self._settings.service_down_time)
        except SchedulerError as error:
            self.error = str(error)
            return
        # Anything may have changed while a cell was dead, so such a cell is read in full.
        scope = ReadScope(scope.with_images) if self.error or not self.cache else scope
        self.cache = cache
        connected = self._connected = threading.Event()
        self._started_at = time.monotonic()
        self._pending = run_in_thread(lambda: cache.read(connected, scope))
        self._pending.add_done_callback(lambda _: connected.set())

    def finish_read(self, dirty: DirtySet, *, is_first_pass: bool) -> None:
        # If the read started in an earlier pass, do not wait for it. That read may have missed later changes.
        if self._pending is None or not self._started_this_pass:
            return
        timeout = _DEAD_CELL_TIMEOUT_SECONDS if self.error and not self._last_read_succeeded else CELL_TIMEOUT_SECONDS
        if self._connected.wait(max(0, self._started_at + timeout - time.monotonic())):
            timeout = _FIRST_PASS_TIMEOUT_SECONDS if is_first_pass else timeout
            # `exception` waits for the read to end, without raising the read's error.
            with contextlib.suppress(TimeoutError):
                self._pending.exception(max(0, self._started_at + timeout - time.monotonic()))
        if not self._pending.done():
            self._last_read_succeeded = False
            self.error = self.error or f"{self.mapping.label}: its database has not answered in {timeout:g} s"
        elif self._apply_result(dirty):
            self.error = None

    def close(self) -> None:
        if self.cache:
            self.cache.source.close()

    def _apply_result(self, dirty: DirtySet) -> bool:
        pending, self._pending = self._pending, None
        self._last_read_succeeded = False
        try:
            if pending and self.cache:
                self.cache.apply_changes(pending.result(), dirty)
                self._last_read_succeeded = True
        except SchedulerError as error:
            self.error = str(error)
        except Exception as error:
            message = f"{self.mapping.label}: reading its rows failed with {type(error).__name__}; see the sync's log"
            if message != self.error:
                LOG.exception("Cannot read %s", self.mapping.label)
            # The cache may hold only some of the changes, so the next read starts from nothing.
            self.close()
            self.error, self.cache = message, None
        return self._last_read_succeeded
