"""Confirming holds after Nova has its answer.

Placement has these claims whatever happens here, and a pass of the mirror settles a hold that was never confirmed.
"""

import logging
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from shardsched.api.errors import SchedulerError
from shardsched.api.history import ids_of
from shardsched.api.request import Request
from shardsched.db.holds import Amounts, Holds

LOG = logging.getLogger(__name__)


class Confirmer:
    def __init__(self, holds: Holds) -> None:
        self._holds = holds
        self._joining, self._writing = threading.Lock(), threading.Lock()
        self._requests: list[Request] = []
        self._taken: dict[str, Amounts] = {}
        self._thread = ThreadPoolExecutor(1, "confirming")

    def add(self, request: Request, taken: Mapping[str, Amounts]) -> None:
        with self._joining:
            self._requests.append(request)
            self._taken.update(taken)
            if len(self._requests) == 1:
                self._thread.submit(self.flush)

    def flush(self) -> None:
        """Returns once all that was added before has been tried."""
        with self._writing:
            with self._joining:
                requests, taken, self._requests, self._taken = self._requests, self._taken, [], {}
            try:
                self._holds.confirm(requests, taken)
            except Exception as error:
                is_unexpected = not isinstance(error, SchedulerError)
                LOG.warning("Cannot confirm the holds of %s: %s", ids_of(requests), error, exc_info=is_unexpected)

    def close(self) -> None:
        self._thread.shutdown()
