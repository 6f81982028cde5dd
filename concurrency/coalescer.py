"""Let threads that want the same kind of database work share one transaction."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Coalescer(Generic[Item, Result]):
    """Nothing waits to fill a batch: a caller does the work itself, for all who arrived while the last was done."""

    def __init__(self, work: Callable[[Sequence[Item]], Sequence[Result]]) -> None:
        self._work = work
        self._joining, self._working = threading.Lock(), threading.Lock()
        self._items: list[Item] = []
        self._results: Future[Sequence[Result]] = Future()

    def __call__(self, item: Item) -> Result:
        with self._joining:
            items, results = self._items, self._results
            index = len(items)
            items.append(item)
        if index == 0:
            with self._working:
                with self._joining:
                    self._items, self._results = [], Future()
                try:
                    results.set_result(self._work(items))
                except Exception as error:
                    results.set_exception(error)
        return results.result()[index]
