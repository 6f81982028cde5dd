"""The events that a simulation replays. Times are in seconds from an arbitrary origin."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from shardsched.model.requests.request import Request

MAX_SECONDS: Final = 10**10  # The limit on any time or duration in a trace.


class Arrival(NamedTuple):
    """A request's arrival. Each instance runs for `duration` after it starts, or until a departure names it."""

    at: float
    request: Request
    duration: float | None = None


class Departure(NamedTuple):
    at: float
    instances: tuple[str, ...]


class Trace(NamedTuple):
    """A list of events in time order. `credit` names the source of a public trace."""

    name: str
    events: Sequence[Arrival | Departure]
    credit: str = ""

    @property
    def arrivals(self) -> list[Arrival]:
        return [event for event in self.events if isinstance(event, Arrival)]

    def without_departures(self) -> "Trace":
        return self._replace(events=[arrival._replace(duration=None) for arrival in self.arrivals])
