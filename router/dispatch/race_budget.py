"""Tells the router to use only one of a shard's workers when too many of the shard's claims lose a race.

Workers that decide at the same time prefer the same hosts. If those hosts are nearly full, as they always are under a
stacking policy, only the first claim to be committed fits. The other claims lose the race, and their workers must
decide again.
"""

_ALLOWED_LOSSES_PER_REQUEST = 0.015
# A shard that usually loses no races may lose this many in a row and still use all of its workers.
_MAX_BALANCE = 15.0
# Even if a shard uses only one worker, that worker still loses races to claims for queued requests and to other shards.
# Without this floor, the balance of a `RaceBudget` could therefore fall forever.
_MIN_BALANCE = -1500.0


class RaceBudget:
    """The number of races that a shard may still lose. Each request adds a fraction, and each lost race takes one."""

    def __init__(self) -> None:
        self._balance = _MAX_BALANCE

    @property
    def is_exceeded(self) -> bool:
        return self._balance < 0

    def record(self, requests: int, lost_races: int) -> None:
        balance = self._balance + _ALLOWED_LOSSES_PER_REQUEST * requests - lost_races
        self._balance = max(_MIN_BALANCE, min(_MAX_BALANCE, balance))
