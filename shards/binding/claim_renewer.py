"""Renews provisional claims while this worker runs the permit and bind plugins of direct or queued requests.

A provisional claim holds capacity until those plugins finish, and expires within seconds unless it is renewed. One
token identifies all the provisional claims of a request.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from shardsched.db.claims.provisional import ProvisionalClaims
from shardsched.model.hosts.plan import ProvisionalToken
from shardsched.shards.binding.binding_cycle import BindingCycle

# A `BindingCycle` runs one request's permit and bind plugins. A token maps to None if this worker has no plugins to
# run for the token's request.
CyclesByToken = Mapping[ProvisionalToken, BindingCycle | None]


class ClaimRenewer:
    def __init__(self, claims: ProvisionalClaims) -> None:
        self._claims, self._lock = claims, threading.Lock()
        self._cycles: dict[ProvisionalToken, BindingCycle | None] = {}

    @contextmanager
    def keep_renewed(self, cycles: CyclesByToken) -> Iterator[None]:
        """Renew these tokens until the block ends. If a token's claims expire or are released, interrupt its cycle."""
        with self._lock:
            self._cycles.update(cycles)
        try:
            yield
        finally:
            with self._lock:
                for token in cycles:
                    del self._cycles[token]

    def renew(self) -> None:
        """Renew the claims of every token. Call this several times within `PROVISIONAL_SECONDS`."""
        with self._lock:
            cycles = dict(self._cycles)
        results = self._claims.renew(list(cycles)) if cycles else []
        for cycle, is_renewed in zip(cycles.values(), results, strict=True):
            if cycle and not is_renewed:
                cycle.claims_lost.set()
