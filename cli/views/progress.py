"""Progress on stderr, shown only on a terminal and only once the work has proved slow."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console

_PATIENCE = 0.4


class Progress:
    """A spinner, or a bar when `total` is known. It leaves nothing behind."""

    def __init__(self, doing: str, total: int | None = None, *, hidden: bool = False) -> None:
        columns: list[progress.ProgressColumn] = [
            progress.SpinnerColumn("line"),
            progress.TextColumn("{task.description}", markup=False),
        ]
        if total is not None:
            columns += [progress.BarColumn(), progress.MofNCompleteColumn()]
        self._display = progress.Progress(
            *columns,
            progress.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            disable=hidden or not sys.stderr.isatty(),
        )
        self._task = self._display.add_task(doing, total=total)
        self._timer = threading.Timer(_PATIENCE, self._show)
        self._lock = threading.Lock()
        self._shown = False

    @classmethod
    def reading(cls, path: str) -> Self:
        """Standard input may be someone typing, whom a spinner would write over."""
        return cls("Reading", hidden=path == "-")

    def __enter__(self) -> Self:
        if not self._display.disable:
            self._timer.daemon = True
            self._timer.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        if self._shown:
            self._display.stop()

    def advance(self, steps: int) -> None:
        self._display.advance(self._task, steps)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Clear the display while results are printed to the same terminal."""
        with self._lock:
            hide = self._shown and sys.stdout.isatty()
            if hide:
                self._display.stop()
            yield
            if hide:
                self._display.start()

    def _show(self) -> None:
        with self._lock:
            self._display.start()
            self._shown = True
