"""A sandbox runs the real router and workers, with the real configuration, on a copy of the ledger (the database)."""

import contextlib
import dataclasses
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Final, NamedTuple

from msgspec.structs import replace

from shardsched.api.validation.runtime_classes import with_overhead
from shardsched.conf.settings import RuleOptionValue, Settings
from shardsched.constraints.registry import dependencies_of
from shardsched.db import scratch
from shardsched.db.ledger import Ledger
from shardsched.db.migrations.migrate import require_current
from shardsched.db.sql.database import chunks
from shardsched.model import limits
from shardsched.model.decision import Decision, Failed, Placed
from shardsched.model.errors import ErrorCode, InvalidInput, SchedulerError
from shardsched.model.hosts.inventory import HostMembership, Inventory
from shardsched.model.queue.proposals import shapes_of
from shardsched.model.requests.request import Request
from shardsched.router.router import Router
from shardsched.router.routing.routes import RouteTable
from shardsched.shards.local import LocalWorkers
from shardsched.shards.state.framework_cache import FrameworkCache
from shardsched.shards.state.shard_state import ShardState

_TIMEOUT_SECONDS: Final = 86_400.0
_FIRST_BATCH_SIZE: Final = 8
# Matches the names that `Sandbox.new_name` makes.
GENERATED_NAME: Final = re.compile(r"shardsched-trial-\d+")
# These errors reject one request. Any other error means that the sandbox itself failed.
_EXPECTED_ERRORS: Final = (ErrorCode.NO_VALID_HOST, ErrorCode.OVER_QUOTA, ErrorCode.CONFLICT, ErrorCode.INVALID_REQUEST)


class LedgerSnapshot(NamedTuple):
    """A copy of the ledger at one moment. Any number of sandboxes can start from it."""

    path: Path
    taken_at: float

    @contextlib.contextmanager
    def sandbox(self, settings: Settings, seed: int = 0) -> Iterator["Sandbox"]:
        """Open a sandbox on a private copy. `seed` breaks ties, unless the configuration sets `random_seed`."""
        rules = dataclasses.replace(settings.rules, is_dry_run=True)
        if rules.base["random_seed"].value is None:
            rules = dataclasses.replace(rules, base={**rules.base, "random_seed": RuleOptionValue(seed, "the trial")})
        router_settings = dataclasses.replace(settings.router, timeout=_TIMEOUT_SECONDS, history_size=0)
        trial_settings = dataclasses.replace(
            settings, transport_url=None, nova=None, rules=rules, router=router_settings
        )
        with tempfile.TemporaryDirectory(dir=self.path.parent) as folder:
            path = shutil.copyfile(self.path, Path(folder, "trial.db"))
            database = scratch.ScratchDatabase(path, self.taken_at)
            with closing(database), closing(Sandbox(database, trial_settings)) as sandbox:
                sandbox.place_daemons()
                yield sandbox


@contextlib.contextmanager
def snapshot_of(ledger: Ledger) -> Iterator[LedgerSnapshot]:
    with tempfile.TemporaryDirectory(prefix="shardsched-") as folder:
        path = Path(folder, "snapshot.db")
        yield LedgerSnapshot(path, ledger.copy_to(path))


@contextlib.contextmanager
def snapshot_from(
    inventory: Inventory, memberships: dict[str, HostMembership] | None = None
) -> Iterator[LedgerSnapshot]:
    """Create a snapshot of a fleet with this inventory and no instances."""
    with (
        tempfile.TemporaryDirectory(prefix="shardsched-") as folder,
        closing(scratch.ScratchDatabase(Path(folder, "empty.db"), 0)) as database,
    ):
        require_current(database)
        ledger = Ledger(database)
        ledger.apply_inventory_report(inventory, memberships)
        with snapshot_of(ledger) as snapshot:
            yield snapshot


class Sandbox:
    """A router and workers on a scratch copy of the database. Plugins that bind or observe do not run here."""

    def __init__(self, database: scratch.ScratchDatabase, settings: Settings) -> None:
        self.database, self.settings = database, settings
        self.elapsed_seconds = 0.0  # Seconds added to the workers' wall clock.
        self.ledger = Ledger(database, clock=lambda: database.frozen_time + self.elapsed_seconds)
        self.workers = LocalWorkers(self.ledger, settings)
        # The router sends one batch at a time, so that shards never race and a seed always gives the same result.
        self.router = Router(settings.router, self.ledger, self.workers, max_worker_calls=1)
        self._routing = RouteTable(settings.router.routes, self.ledger)
        self._states: dict[str, ShardState] = {}
        self._numbers = itertools.count()

    def place_daemons(self) -> None:
        """Place each daemon set's instance on the hosts that lack it, as the workers of a live deployment would."""
        if self.ledger.daemon_sets.read_sets():
            self.workers.catch_up(self.ledger.shard_names())

    def new_name(self) -> str:
        return f"shardsched-trial-{next(self._numbers)}"

    def route_all(self, requests: Sequence[Request]) -> Iterator[tuple[Request, tuple[str, ...]]]:
        """Apply each request's route profile. Yield the resulting request and the shards that its route allows."""
        for request, shard_order in zip(requests, self._routing.choose_shards(requests), strict=True):
            if isinstance(shard_order, Failed):
                raise SchedulerError(shard_order.message)
            yield shard_order.apply_to(request), shard_order.shards

    def with_overhead(self, request: Request) -> Request:
        """Add the runtime class's overhead. A request from the ledger or from Nova already includes the overhead."""
        # `own_resources` is set once the overhead of the runtime class has been added to `resources`.
        needs_overhead = request.runtime_class and request.own_resources is None and not request.is_from_adapter
        return with_overhead(request, self.settings.router.runtime_classes) if needs_overhead else request

    def schedule(self, requests: Sequence[Request]) -> list[Decision]:
        """Schedule the requests. Raise InvalidInput for an invalid request, and SchedulerError if a plugin fails."""
        decisions: list[Decision] = []
        for batch in chunks(requests, limits.REQUESTS_PER_CALL):
            decisions += self.router.schedule(list(map(self.with_overhead, batch)))
        for decision in decisions:
            if isinstance(decision, Failed) and decision.error not in _EXPECTED_ERRORS:
                raise SchedulerError(decision.message)
            if isinstance(decision, Failed) and decision.error is ErrorCode.INVALID_REQUEST:
                raise InvalidInput(decision.message)
        return decisions

    def schedule_all(self, units: Sequence[Sequence[Request]]) -> list[list[Decision]]:
        """Schedule each unit (one request, or a gang's requests). A gang that does not fit gets just one refusal."""
        outcomes: list[list[Decision]] = []
        for is_single, consecutive_units in itertools.groupby(units, lambda unit: unit[0].gang is None):
            if is_single:
                outcomes += ([decision] for decision in self.schedule([request for (request,) in consecutive_units]))
            else:
                outcomes += map(self._schedule_gang, consecutive_units)
        return outcomes

    def schedule_what_fits(self, units: Sequence[Sequence[Request]]) -> dict[int, list[Decision]]:
        """Like `schedule_all`, but skip units identical to a refused unit, and return the decisions by unit index."""
        outcomes: dict[int, list[Decision]] = {}
        refused_shapes: set[object] = set()  # A shape is a request without its id and instance names.
        # This generator is lazy, so it skips the shapes that were refused in earlier batches.
        untried = (i for i, unit in enumerate(units) if not refused_shapes or shapes_of(unit) not in refused_shapes)
        batch_size = _FIRST_BATCH_SIZE
        while indexes := list(itertools.islice(untried, batch_size)):
            outcomes.update(zip(indexes, self.schedule_all([units[index] for index in indexes]), strict=True))
            refused = (units[index] for index in indexes if not isinstance(outcomes[index][0], Placed))
            # If a request depends on other instances, it may fit after later placements, so its shape is not recorded.
            for unit in refused:
                if not any(dependencies_of(request).depends_on_other_instances for request in unit):
                    refused_shapes.add(shapes_of(unit))
            batch_size = min(2 * batch_size, limits.REQUESTS_PER_CALL)
        return outcomes

    def release(self, decisions: Iterable[Decision]) -> None:
        placed = (decision for decision in decisions if isinstance(decision, Placed))
        instances = [placement.instance for decision in placed for placement in decision.placements]
        self.ledger.release(instances)

    def shards(self, extra_shards: Iterable[str] = ()) -> dict[str, ShardState]:
        """Return each shard's current state, as a worker would see it.

        A caller that changes a state must restore it.
        """
        for shard in self.ledger.shard_names().union(extra_shards).difference(self._states):
            view = self.ledger.shard_view(shard)
            self._states[shard] = ShardState(shard, view, self.settings.rules, FrameworkCache(), None)
        for state in self._states.values():
            state.refresh()
        return dict(sorted(self._states.items()))

    def close(self) -> None:
        self.router.close()
        self.workers.close()

    def _schedule_gang(self, members: Sequence[Request]) -> list[Decision]:
        decisions = self.schedule([replace(member, gang=None) for member in members])
        if refusal := next((decision for decision in decisions if not isinstance(decision, Placed)), None):
            self.release(decisions)
            return [refusal]
        return decisions
