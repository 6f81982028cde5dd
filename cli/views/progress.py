"""Shows progress on stderr, if it is a terminal and the work takes more than a moment."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Self

from rich import progress
from rich.console import Console

_DELAY_SECONDS = 0.4


class Progress:
    """A spinner, or a bar when `total` is known. The display is erased when the work ends."""

    def __init__(self, description: str, total: int | None = None, *, hidden: bool = False) -> None:
        bar = [] if total is None else [progress.BarColumn(), progress.MofNCompleteColumn()]
        self._display = progress.Progress(
            progress.SpinnerColumn("line"),
            progress.TextColumn("{task.description}", markup=False),
            *bar,
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=hidden or not sys.stderr.isatty(),
        )
        self._task = self._display.add_task(description, total=total)
        self._timer = threading.Timer(_DELAY_SECONDS, self._show)
        self._lock = threading.Lock()
        self._is_shown = False

    @classmethod
    def for_file(cls, path: str) -> Self:
        """Return a spinner for reading a file. It is hidden for stdin, where it would overwrite what the user types."""
        return cls("Reading", hidden=path == "-")

    def __enter__(self) -> Self:
        if not self._display.disable:
            self._timer.daemon = True
            self._timer.start()
        return self

    def __exit__(self, *_exc_info: object) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        if self._is_shown:
            self._display.stop()

    def advance(self, steps: int) -> None:
        self._display.advance(self._task, steps)

    def update(self, description: str, completed: int, total: int) -> None:
        self._display.update(self._task, description=description, completed=completed, total=total)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Clear the display while results are printed to the same terminal."""
        with self._lock:
            must_hide = self._is_shown and sys.stdout.isatty()
            if must_hide:
                self._display.stop()
            yield
            if must_hide:
                self._display.start()

    def _show(self) -> None:
        with self._lock:
            self._display.start()
            self._is_shown = True
