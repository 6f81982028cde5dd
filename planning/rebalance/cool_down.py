"""Keeps repeated runs of `rebalance --level` from moving instances back and forth. This module does no I/O."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from shardsched.model.hosts.fleet import PlacedInstance
from shardsched.model.reports.moves import MoveRecord, MoveStatus
from shardsched.planning.rebalance.planner import RebalanceOptions

# Load often follows the time of day, so an instance does not return to a host until a whole day has passed.
_NO_RETURN_SECONDS: Final = 86_400.0


class PastMove(NamedTuple):
    instance: str
    source: str
    destination: str
    age: float  # In seconds.
    # None if the outcome is unknown, as for a move that is still running or that was read from Nova's database.
    has_failed: bool | None = None


class CoolDown(NamedTuple):
    """The limits that keep an instance from moving again too soon, and that pause levelling after failures."""

    seconds: float  # How long an instance must stay on its host after a move. A pause after failures lasts as long.
    max_failures: int  # A pause begins when this many moves in a row have failed.

    @property
    def window(self) -> float:
        """The age, in seconds, of the oldest move that matters."""
        return max(self.seconds, _NO_RETURN_SECONDS)

    def pause_seconds_left(self, past: Sequence[PastMove]) -> float:
        """Return the seconds until moves may start again, or 0."""
        ended = sorted((move for move in past if move.has_failed is not None), key=lambda move: move.age)
        latest = ended[: self.max_failures]
        if len(latest) < self.max_failures or not all(move.has_failed for move in latest):
            return 0.0
        return max(self.seconds - latest[0].age, 0.0)

    def restrict(self, options: RebalanceOptions, past: Sequence[PastMove]) -> RebalanceOptions:
        """Return options that keep each instance on its host until its cool-down has ended.

        They also exclude the hosts that an instance recently left, and the destinations of its recent failed moves.
        """
        assert options.level
        must_stay: dict[str, str] = {}
        excluded_hosts: dict[str, set[str]] = {}
        for move in sorted((move for move in past if move.age < self.window), key=lambda move: -move.age):
            excluded_hosts.setdefault(move.instance, set()).add(move.destination if move.has_failed else move.source)
            if move.age < self.seconds:
                minutes = math.ceil((self.seconds - move.age) / 60)
                must_stay[move.instance] = f"the cool-down after its last move ends in {minutes:,} min"
        level = options.level._replace(excluded_hosts=excluded_hosts)
        return options._replace(level=level, must_stay=must_stay | dict(options.must_stay))


def past_moves(records: Sequence[MoveRecord], now: float, placed: Mapping[str, PlacedInstance]) -> Iterator[PastMove]:
    """Convert each stored move to a PastMove. `records` must be sorted oldest first.

    A move with the status STARTED has no stored outcome. It counts as failed if the instance stayed on the source host.
    The instance stayed if its next move began on that host. If there is no next move, the instance stayed if it has a
    confirmed claim on that host.
    """
    next_source: dict[str, str] = {}
    for record in reversed(records):
        has_failed = None if record.ended_at is None else record.status is not MoveStatus.COMPLETED
        if record.status is MoveStatus.STARTED:
            current = placed.get(record.instance)
            host_after = next_source.get(record.instance, current.host if current and current.is_confirmed else None)
            has_failed = None if host_after is None else host_after == record.source
        next_source[record.instance] = record.source
        age = now - (record.ended_at or record.started_at)
        yield PastMove(record.instance, record.source, record.destination, age, has_failed)
