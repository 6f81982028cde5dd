"""Opens a snapshot of the current fleet for the planning commands."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from shardsched.cli.configuration import configured_shards
from shardsched.cli.views import messages
from shardsched.cli.wiring import open_ledger
from shardsched.conf.rules import resolve
from shardsched.conf.settings import Settings
from shardsched.model.errors import InvalidInput
from shardsched.model.inventory import SHARD_KEY, Aggregate
from shardsched.model.request import Request
from shardsched.planning.sandbox import Snapshot, snapshot_of

if TYPE_CHECKING:
    from shardsched.adapters.nova.check.replay import Replay


class CurrentFleet(NamedTuple):
    snapshot: Snapshot
    nova: "Replay | None" = None  # Reads Nova's flavors and servers. None outside Nova mode.

    def flavor_requests(self, flavor: str, project: str | None, zone: str | None, count: int | None) -> list[Request]:
        """Return `count` requests for a Nova flavor. If `count` is None, return one request named after the flavor."""
        if self.nova is None:
            return []
        request = self.nova.boot_request(flavor, project, zone)
        names = [f"{request.instances[0]}-{number + 1}" for number in range(count or 0)]
        return [replace(request, id=name, instances=(name,)) for name in names] or [request]

    def move_requests(self, *, read_servers: bool = True) -> dict[str, Request] | None:
        """Return the request that Nova would send to move each server, or None outside Nova mode."""
        if self.nova is None:
            return None
        servers, errors = self.nova.stored_specs.servers() if read_servers else ([], [])
        for error in errors:
            messages.warn(f"some servers are not considered for moves: {error}")
        return dict(self.nova.evacuation_requests(servers))


@contextmanager
def open_current_fleet(settings: Settings) -> Iterator[CurrentFleet]:
    if settings.nova is None:
        with open_ledger(settings) as ledger, snapshot_of(ledger) as snapshot:
            yield CurrentFleet(snapshot)
        return
    from shardsched.cli.services.nova import open_replay

    with open_replay(settings, settings.nova) as replay, snapshot_of(replay.ledger) as snapshot:
        warn_of_out_of_tree_classes(settings, replay.ledger.shard_aggregates())
        yield CurrentFleet(snapshot, replay)


def warn_of_out_of_tree_classes(settings: Settings, aggregates: Sequence[Aggregate] = ()) -> None:
    shards = configured_shards(settings) | {aggregate.metadata[SHARD_KEY] for aggregate in aggregates}
    pairs = itertools.product(shards, (None, *settings.rules.profiles))
    enabled = (resolve(settings.rules, shard, aggregates, profile).rules.out_of_tree for shard, profile in pairs)
    if names := sorted({name for classes in enabled if classes for name in (*classes.filters, *classes.weighers)}):
        messages.warn(f"out-of-tree classes cannot judge a copy of the fleet, so this leaves out {', '.join(names)}")


def require_between(option: str, value: float | None, minimum: float, maximum: float) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise InvalidInput(f"{option} takes a number from {minimum:,} to {maximum:,.0f}, got {value:g}")
