"""What the commands that say what would happen have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from shardsched.cli.views import messages
from shardsched.cli.wiring import open_ledger
from shardsched.conf.settings import Settings
from shardsched.model.errors import InvalidInput
from shardsched.model.request import Request
from shardsched.planning.sandbox import Snapshot, snapshot_of

if TYPE_CHECKING:
    from shardsched.adapters.nova.check.replay import Replay


class CurrentFleet(NamedTuple):
    """The fleet as it is now. In Nova mode, `nova` reads what Nova knows of its flavors and servers."""

    snapshot: Snapshot
    nova: "Replay | None" = None

    def boots(self, flavor: str, project: str | None, zone: str | None, count: int | None) -> list[Request]:
        """Requests for servers of one of Nova's flavors: so many, or else one that is named after it."""
        if self.nova is None:
            return []
        request = self.nova.boot(flavor, project, zone)
        names = [f"{request.instances[0]}-{number + 1}" for number in range(count or 0)]
        return [replace(request, id=name, instances=(name,)) for name in names] or [request]

    def asked(self, *, wanted: bool = True) -> dict[str, Request] | None:
        """In Nova mode, the request that would move each server."""
        if self.nova is None:
            return None
        servers, troubles = self.nova.stored.servers() if wanted else ([], [])
        for trouble in troubles:
            messages.warn(f"its servers are left where they are: {trouble}")
        return dict(self.nova.evacuations(servers))


@contextmanager
def open_current_fleet(settings: Settings) -> Iterator[CurrentFleet]:
    if settings.nova is None:
        with open_ledger(settings) as ledger, snapshot_of(ledger) as snapshot:
            yield CurrentFleet(snapshot)
        return
    from shardsched.cli.services.nova import open_replay

    with open_replay(settings, settings.nova) as replay, snapshot_of(replay.ledger) as snapshot:
        yield CurrentFleet(snapshot, replay)


def require_between(option: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise InvalidInput(f"{option} takes a number from {least:,} to {most:,.0f}, got {value:g}")
