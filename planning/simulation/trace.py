"""What a simulation replays. Times are seconds, from any origin."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from shardsched.model.request import Request

LONGEST_SECONDS: Final = 10**10


class Arrival(NamedTuple):
    """Each instance runs for `duration` once it has started, or else until a departure names it."""

    at: float
    request: Request
    duration: float | None = None


class Departure(NamedTuple):
    at: float
    instances: tuple[str, ...]


class Trace(NamedTuple):
    """`events` are in the order of their times. `credit` says whose a public trace is."""

    name: str
    events: Sequence[Arrival | Departure]
    credit: str = ""

    @property
    def arrivals(self) -> list[Arrival]:
        return [event for event in self.events if isinstance(event, Arrival)]

    def without_departures(self) -> "Trace":
        return self._replace(events=[arrival._replace(duration=None) for arrival in self.arrivals])
