"""Pulls in virtual time. Those of one host share its link equally, and all share the registry's, max-min fairly."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final

# Less than this is rounding, not bytes left to pull.
_NOTHING: Final = 1e-3


@dataclass(eq=False)
class Pull:
    """Some layers on their way to a host. Each of `waiting` is called with the time when they will be unpacked."""

    left: float
    unpack_seconds: float
    waiting: list[Callable[[float], None]] = field(default_factory=list)
    ready_at: float | None = None


@dataclass(eq=False)
class Store:
    """One host's layers, each with the pull that brings it. It unpacks one pull at a time."""

    bytes_a_second: float
    layers: dict[str, Pull | None]
    unpacking_until: float = 0.0

    def missing(self, layers: Mapping[str, int]) -> dict[str, int]:
        return {digest: size for digest, size in layers.items() if digest not in self.layers}


class Network:
    def __init__(self, registry_bytes_a_second: float) -> None:
        self.now = 0.0
        self._registry = registry_bytes_a_second
        self._active: dict[Store, list[Pull]] = {}
        self._rates: dict[Store, float] | None = None

    def begin(self, store: Store, layers: Mapping[str, int], unpack_seconds: float) -> None:
        pull = Pull(sum(layers.values()), unpack_seconds)
        store.layers.update(dict.fromkeys(layers, pull))
        self._active.setdefault(store, []).append(pull)
        self._rates = None

    def next_arrival(self) -> float:
        """When the next pull will have all its bytes."""
        rates = self._shares()
        waits = (min(pull.left for pull in pulls) / rates[store] for store, pulls in self._active.items())
        return self.now + min(waits, default=math.inf)

    def advance(self, until: float) -> None:
        while self._active and (self.now < until or self.next_arrival() <= until):
            arrival = self.next_arrival()
            for store, pull in list(self._flow(min(arrival, until), is_arrival=arrival <= until)):
                pull.ready_at = store.unpacking_until = max(self.now, store.unpacking_until) + pull.unpack_seconds
                for tell in pull.waiting:
                    tell(pull.ready_at)
                pull.waiting.clear()
        self.now = until

    def _flow(self, until: float, *, is_arrival: bool) -> Iterator[tuple[Store, Pull]]:
        """Move the bytes at the present rates, and give the pulls that end."""
        rates = self._shares()
        seconds = until - self.now
        if is_arrival:
            # Not the difference of two times, which can round to nothing and leave the first pull unfinished for ever.
            seconds = min(min(pull.left for pull in pulls) / rates[store] for store, pulls in self._active.items())
        self.now = until
        for store, pulls in list(self._active.items()):
            for pull in list(pulls):
                before, pull.left = pull.left, pull.left - rates[store] * seconds
                if pull.left <= max(_NOTHING, before * 1e-12):
                    pulls.remove(pull)
                    self._rates = None
                    yield store, pull
            if not pulls:
                del self._active[store]

    def _shares(self) -> dict[Store, float]:
        """The bytes a second of each pull of each host. What one cannot use of an equal share goes to the others."""
        if self._rates is None:
            self._rates = {}
            spare, flows = self._registry, sum(map(len, self._active.values()))
            for store, pulls in sorted(self._active.items(), key=lambda item: item[0].bytes_a_second / len(item[1])):
                rate = self._rates[store] = min(store.bytes_a_second / len(pulls), spare / flows)
                spare, flows = spare - rate * len(pulls), flows - len(pulls)
        return self._rates
