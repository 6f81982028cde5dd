"""Opens a snapshot of the current fleet for the planning commands, and checks the arguments that they share.

A snapshot is a temporary copy of the ledger (shardsched's database). A sandbox is a router and workers on such a copy.
"""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from shardsched.api.validation.runtime_classes import with_overhead
from shardsched.cli.configuration import configured_shards
from shardsched.cli.files.requests import read_requests
from shardsched.cli.views import messages
from shardsched.cli.views.progress import Progress
from shardsched.cli.wiring import open_ledger
from shardsched.conf.rules import resolve
from shardsched.conf.settings import Settings
from shardsched.db.ledger import Ledger
from shardsched.model.errors import InvalidInput, quoted
from shardsched.model.hosts.inventory import SHARD_KEY, Aggregate
from shardsched.model.requests.request import Request
from shardsched.planning.rebalance.mover import MoveRequests
from shardsched.planning.sandbox import LedgerSnapshot, Sandbox, snapshot_of
from shardsched.planning.zones import AvailabilityZones

if TYPE_CHECKING:
    from shardsched.adapters.nova.check.replay import Replay

_KEYSTONE_ID = re.compile(r"[0-9a-f-]{32,64}")


class CurrentFleet(NamedTuple):
    snapshot: LedgerSnapshot
    zones: AvailabilityZones
    nova: "Replay | None" = None  # Reads Nova's flavors and servers. None outside Nova mode.

    def flavor_requests(self, flavor: str, project: str | None, zone: str | None, count: int) -> list[Request]:
        """Return `count` requests for a Nova flavor."""
        assert self.nova
        warn_of_project_name(project)
        request = self.nova.boot_request(flavor, project, None if zone is None else self.zones.require_known(zone))
        names = [f"{request.instances[0]}-{number + 1}" for number in range(count)]
        return [replace(request, id=name, instances=(name,)) for name in names]

    def move_requests(self, *, read_servers: bool = True) -> MoveRequests | None:
        """Return the request that Nova would send to move each server, or None outside Nova mode."""
        if self.nova is None:
            return None
        from shardsched.adapters.nova.check.evacuations import EvacuationRequests

        servers, errors = self.nova.stored_specs.servers() if read_servers else ([], [])
        for error in errors:
            messages.warn(f"some servers are not considered for moves: {error}")
        return EvacuationRequests(self.nova, servers)


@contextmanager
def open_current_fleet(settings: Settings) -> Iterator[CurrentFleet]:
    if settings.nova is None:
        with open_ledger(settings) as ledger, snapshot_of(ledger) as snapshot:
            yield CurrentFleet(snapshot, read_zones(ledger, settings))
        return
    from shardsched.cli.services.nova import open_replay

    with open_replay(settings, settings.nova) as replay, snapshot_of(replay.ledger) as snapshot:
        warn_of_out_of_tree_classes(settings, replay.ledger.shard_aggregates())
        yield CurrentFleet(snapshot, read_zones(replay.ledger, settings), replay)


@contextmanager
def open_sandbox(settings: Settings) -> Iterator[tuple[CurrentFleet, Sandbox]]:
    """Copy the current fleet into a sandbox, and show a spinner until its hosts are loaded."""
    with ExitStack() as stack:
        with Progress("Copying the fleet"):
            fleet = stack.enter_context(open_current_fleet(settings))
            sandbox = stack.enter_context(fleet.snapshot.sandbox(settings))
            sandbox.shards()
        yield fleet, sandbox


def read_zones(ledger: Ledger, settings: Settings) -> AvailabilityZones:
    return AvailabilityZones(
        ledger.aggregate_metadata(), settings.nova.requests.default_availability_zone if settings.nova else None
    )


def read_request_file(path: str | None, settings: Settings) -> list[Request]:
    def check(request: Request) -> None:
        if request.runtime_class:
            with_overhead(request, settings.router.runtime_classes)  # Raises if the runtime class is unknown.

    return [] if path is None else read_requests(path, check)


def warn_of_project_name(project: str | None) -> None:
    """Warn if --project does not look like a Keystone id. Only Keystone knows whether the project exists."""
    if project is not None and not _KEYSTONE_ID.fullmatch(project):
        messages.warn(
            f"--project {quoted(project)} does not look like an id, and Nova identifies projects only by id; "
            f"`openstack project show {shlex.quote(project)}` gives the id"
        )


def warn_of_out_of_tree_classes(settings: Settings, aggregates: Sequence[Aggregate] = ()) -> None:
    """Warn that out-of-tree Nova filters and weighers are skipped. They would read the real cloud, not the copy."""
    shards = configured_shards(settings) | {aggregate.metadata[SHARD_KEY] for aggregate in aggregates}
    names: set[str] = set()
    for shard, profile in itertools.product(shards, (None, *settings.rules.profiles)):
        if classes := resolve(settings.rules, shard, aggregates, profile).rules.out_of_tree:
            names.update(classes.filters, classes.weighers)
    if names:
        listing = ", ".join(sorted(names))
        messages.warn(f"out-of-tree classes cannot run on a copy of the fleet, so this leaves out {listing}")


def require_between(option: str, value: float | None, minimum: float, maximum: float) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise InvalidInput(f"{option} takes a number from {minimum:,} to {maximum:,.0f}, got {value:g}")
