"""Reading a cell in each pass, and telling when it is dead."""

import contextlib
import threading
import time
from concurrent.futures import Future
from typing import Final

from shardsched.adapters.nova.mirror.readers.cell_database import CellCopy, Reading, Touched, in_background
from shardsched.adapters.nova.mirror.readers.connections import CellMapping, MissingSchema, UnknownSchema, open_cell
from shardsched.conf.settings import NovaSettings
from shardsched.model.errors import SchedulerError

ANSWER_SECONDS: Final = 4.0
# The first reading brings every row, so it has longer once the server has answered.
_FIRST_READING_SECONDS: Final = 60.0
# A cell that was dead is given only this, so that it does not slow every pass. Its reading goes on meanwhile.
_DEAD_SECONDS: Final = 0.1


class CellWatch:
    """`trouble` is why the cell was not read in this pass, if it was not. Its copy is then as it last was."""

    def __init__(self, mapping: CellMapping, settings: NovaSettings) -> None:
        self.mapping = mapping
        self.copy: CellCopy | None = None
        self.trouble: str | None = None
        self._settings = settings
        self._reading: Future[Reading] | None = None
        self._answered = threading.Event()
        self._began = 0.0
        self._is_current = self._was_read = self._responsive = False

    def begin(self, touched: Touched, *, with_images: bool) -> None:
        """Raises UnknownSchema, as `finish` does."""
        if self._reading and self._reading.done():
            self._take(touched)
        self._is_current = self._reading is None
        if not self._is_current:
            return
        try:
            settings = self._settings
            copy = self.copy = self.copy or CellCopy(open_cell(self.mapping, settings), settings.service_down_time)
        except SchedulerError as error:
            self.trouble = str(error)
            return
        answered = self._answered = threading.Event()
        self._began = time.monotonic()
        self._reading = in_background(lambda: copy.read(answered, with_images=with_images))
        self._reading.add_done_callback(lambda _: answered.set())

    def finish(self, touched: Touched) -> None:
        # A reading left over from an earlier pass says nothing of the time since this one began.
        if self._reading is None or not self._is_current:
            return
        seconds = _DEAD_SECONDS if self.trouble and not self._responsive else ANSWER_SECONDS
        if self._answered.wait(max(0, self._began + seconds - time.monotonic())):
            seconds = ANSWER_SECONDS if self._was_read else _FIRST_READING_SECONDS
            with contextlib.suppress(TimeoutError):
                self._reading.exception(max(0, self._began + seconds - time.monotonic()))
        if not self._reading.done():
            self._responsive = False
            self.trouble = self.trouble or f"{self.mapping.label}: its database has not answered in {seconds:g} s"
        elif self._take(touched):
            self.trouble = None

    def close(self) -> None:
        if self.copy:
            self.copy.source.close()

    def _take(self, touched: Touched) -> bool:
        reading, self._reading = self._reading, None
        self._responsive = False
        try:
            if reading and self.copy:
                self.copy.accept(reading.result(), touched)
                self._was_read = self._responsive = True
        except SchedulerError as error:
            # A new cell is often mapped before its tables are made.
            if isinstance(error, UnknownSchema) and not isinstance(error, MissingSchema):
                raise
            self.trouble = str(error)
        return self._responsive
