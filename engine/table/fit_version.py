"""Tracks when a cached capacity check (which nodes have room for a request) may be out of date."""

from bisect import bisect, insort

_MAX_AMOUNTS = 128


class FitVersion:
    """A version number that changes when a node's free amount goes above or below a watched (requested) amount.

    Most placements leave their node with room for any flavor, so one capacity check can be reused for many decisions.
    """

    def __init__(self) -> None:
        self.number = 0
        self._amounts: dict[str, list[int]] = {}  # The watched amounts of each resource class, in ascending order.
        self._amount_count = 0

    def watch(self, resource_class: str, amount: int) -> None:
        """Watch an amount until the version changes."""
        if amount not in (amounts := self._amounts.setdefault(resource_class, [])):
            insort(amounts, amount)
            self._amount_count += 1
            # Requests can name any number of different amounts, so forget them all when there are too many.
            if self._amount_count > _MAX_AMOUNTS:
                self.increment()

    def record_change(self, resource_class: str, free_before: float, free_after: float) -> None:
        """Change the version if a node's free amount has crossed a watched amount."""
        amounts = self._amounts.get(resource_class)
        if amounts and bisect(amounts, free_before) != bisect(amounts, free_after):
            self.increment()

    def increment(self) -> None:
        self.number += 1
        self._amounts, self._amount_count = {}, 0
