"""Reads each Nova cell on its own thread during a sync pass, so a dead (unreachable) cell delays no other cell."""

import contextlib
import threading
import time
from concurrent.futures import Future
from typing import Final

from shardsched.adapters.nova.databases.connections import CellMapping, MissingSchema, UnknownSchema, open_cell
from shardsched.adapters.nova.mirror.readers.cell_database import CellCache, CellChanges
from shardsched.adapters.nova.mirror.readers.change_tracker import DirtySet
from shardsched.concurrency.threads import run_in_thread
from shardsched.conf.settings import NovaSettings
from shardsched.model.errors import SchedulerError

CELL_TIMEOUT_SECONDS: Final = 4.0
# The first read fetches every row, so it gets more time once the server has responded.
_FIRST_READ_TIMEOUT_SECONDS: Final = 60.0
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
        self._started_this_pass = self._was_read = self._responsive = False

    def start_read(self, dirty: DirtySet, *, with_images: bool) -> None:
        """Start a read unless an earlier read is still running. Raises UnknownSchema, as `finish_read` does."""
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
        self.cache = cache
        connected = self._connected = threading.Event()
        self._started_at = time.monotonic()
        self._pending = run_in_thread(lambda: cache.read(connected, with_images=with_images))
        self._pending.add_done_callback(lambda _: connected.set())

    def finish_read(self, dirty: DirtySet) -> None:
        # A read that started in an earlier pass may have missed changes that this pass must see.
        if self._pending is None or not self._started_this_pass:
            return
        timeout = _DEAD_CELL_TIMEOUT_SECONDS if self.error and not self._responsive else CELL_TIMEOUT_SECONDS
        if self._connected.wait(max(0, self._started_at + timeout - time.monotonic())):
            timeout = CELL_TIMEOUT_SECONDS if self._was_read else _FIRST_READ_TIMEOUT_SECONDS
            with contextlib.suppress(TimeoutError):
                self._pending.exception(max(0, self._started_at + timeout - time.monotonic()))
        if not self._pending.done():
            self._responsive = False
            self.error = self.error or f"{self.mapping.label}: its database has not answered in {timeout:g} s"
        elif self._apply_result(dirty):
            self.error = None

    def close(self) -> None:
        if self.cache:
            self.cache.source.close()

    def _apply_result(self, dirty: DirtySet) -> bool:
        pending, self._pending = self._pending, None
        self._responsive = False
        try:
            if pending and self.cache:
                self.cache.apply_changes(pending.result(), dirty)
                self._was_read = self._responsive = True
        except SchedulerError as error:
            # A new cell is often mapped before its tables are created, so a missing schema is not fatal.
            if isinstance(error, UnknownSchema) and not isinstance(error, MissingSchema):
                raise
            self.error = str(error)
        return self._responsive
