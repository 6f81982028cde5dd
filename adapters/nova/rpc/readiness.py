"""Checks whether a router is ready to serve Nova: Placement answers, the mirror is fresh, and some cell can be read.

The mirror is shardsched's copy of Nova's and Placement's state. Each pass of the service `nova sync` refreshes it.
"""

from collections.abc import Callable
from functools import partial

from shardsched.adapters.nova.check.stock_isolation import shards_open_under_stock
from shardsched.adapters.nova.placement.client import PlacementClient
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.model.errors import SchedulerError
from shardsched.model.hosts.isolation import isolated_shards
from shardsched.model.reports.readiness import PLACEMENT, ReadinessCheck, ReadinessProblem

_PLACEMENT_CHECK_SECONDS = 5.0
_MIRROR_CHECK_SECONDS = 0.5


class NovaReadiness:
    def __init__(self, ledger: Ledger, placement: PlacementClient, settings: Callable[[], Settings]) -> None:
        self._ledger, self._settings = ledger, settings
        self._first_pass: int | None = None  # The number of the first pass that began after this router started.
        self._has_seen_first_pass = False
        self._isolation_inputs: object = None
        # An isolated shard's hosts are only for the requests that are routed to that shard. This flag is True if stock
        # nova-scheduler would give those hosts to other requests. It keeps its last value while the database does not
        # answer or the mirror is empty.
        self.nova_scheduler_would_break_isolation = False
        self.checks = [
            ReadinessCheck(PLACEMENT, "Placement", _PLACEMENT_CHECK_SECONDS, partial(_check_placement, placement)),
            ReadinessCheck("database", "the database", _MIRROR_CHECK_SECONDS, self._check_mirror),
        ]

    def _check_mirror(self) -> list[ReadinessProblem]:
        # While this router was not running, it may have missed Nova's casts about changed aggregates. The router
        # therefore requests a new sync pass, and is not ready until that pass has finished.
        self._first_pass = self._first_pass or self._ledger.mirror.request_pass()
        mirror = self._ledger.mirror.status()
        self._has_seen_first_pass |= mirror.has_finished(self._first_pass)
        # The age is None while an empty mirror is being filled. Aggregates may be missing then, so skip the check.
        if mirror.age is not None:
            self._check_isolation(mirror.fleet_version)
        if mirror.is_stale or not self._has_seen_first_pass:
            # The sync's error can name a database account, so it is kept out of the public readiness probe.
            redacted = mirror._replace(error=mirror.error and "its sync is failing, and `shardsched status` says why")
            return [ReadinessProblem("stale_mirror", redacted.stale_message)]
        cells = mirror.findings.cells
        if cells and cells.keys() <= mirror.dead_cells.keys():
            message = f"no cell's database can be read ({', '.join(sorted(cells.values()))})"
            return [ReadinessProblem("no_cell", message, fails_at_once=True)]
        return []

    def _check_isolation(self, fleet_version: int) -> None:
        settings = self._settings()
        if (fleet_version, settings) != self._isolation_inputs:
            # Reading every aggregate's hosts is slow in a large cloud, and most clouds have no isolated shard.
            aggregates = self._ledger.all_aggregates() if isolated_shards(self._ledger.shard_aggregates()) else ()
            self.nova_scheduler_would_break_isolation = bool(shards_open_under_stock(aggregates, settings))
            self._isolation_inputs = fleet_version, settings


def _check_placement(placement: PlacementClient) -> list[ReadinessProblem]:
    try:
        placement.check()
    except SchedulerError as error:
        return [ReadinessProblem(PLACEMENT, str(error))]
    return []
