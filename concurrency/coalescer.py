"""Combines concurrent calls from several threads into one batch, such as one database transaction."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Coalescer(Generic[Item, Result]):
    """Collects the items that arrive while a batch runs, and passes them to `work` as the next batch.

    `work` must return one result for each item, in the same order. Only one batch runs at a time.
    """

    def __init__(self, work: Callable[[Sequence[Item]], Sequence[Result]]) -> None:
        self._work = work
        self._items_lock, self._work_lock = threading.Lock(), threading.Lock()
        self._items: list[Item] = []
        self._results: Future[Sequence[Result]] = Future()

    def __call__(self, item: Item) -> Result:
        """Add the item to the next batch, and wait for its result.

        If the batch fails, all its callers get the error.
        """
        with self._items_lock:
            items, results = self._items, self._results
            index = len(items)
            items.append(item)
        if index == 0:  # The first caller runs the batch, and later callers wait for its results.
            with self._work_lock:
                with self._items_lock:
                    self._items, self._results = [], Future()
                try:
                    results.set_result(self._work(items))
                except Exception as error:
                    results.set_exception(error)
        return results.result()[index]
