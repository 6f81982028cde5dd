"""Simulates image pulls in virtual time.

A host's pulls share its link equally, and all pulls share the registry's link with max-min fairness.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final

# A remainder below this many bytes is a rounding error.
_EPSILON_BYTES: Final = 1e-3


@dataclass(eq=False)
class Pull:
    """A download of some layers to a host. Each callback in `waiting` receives the time when unpacking will end."""

    left: float
    unpack_seconds: float
    waiting: list[Callable[[float], None]] = field(default_factory=list)
    ready_at: float | None = None


@dataclass(eq=False)
class LayerStore:
    """The layers on one host, each with the pull that downloads it. A host unpacks one pull at a time."""

    bytes_per_second: float
    layers: dict[str, Pull | None]
    unpacking_until: float = 0.0

    def missing(self, layers: Mapping[str, int]) -> dict[str, int]:
        return {digest: size for digest, size in layers.items() if digest not in self.layers}


class Network:
    def __init__(self, registry_bytes_per_second: float) -> None:
        self.now = 0.0
        self._registry = registry_bytes_per_second
        self._active: dict[LayerStore, list[Pull]] = {}
        self._rates: dict[LayerStore, float] | None = None

    def begin(self, store: LayerStore, layers: Mapping[str, int], unpack_seconds: float) -> None:
        pull = Pull(sum(layers.values()), unpack_seconds)
        store.layers.update(dict.fromkeys(layers, pull))
        self._active.setdefault(store, []).append(pull)
        self._rates = None

    def next_completion(self) -> float:
        """Return the time at which the next pull finishes downloading."""
        rates = self._pull_rates()
        waits = (min(pull.left for pull in pulls) / rates[store] for store, pulls in self._active.items())
        return self.now + min(waits, default=math.inf)

    def advance(self, until: float) -> None:
        while self._active and (self.now < until or self.next_completion() <= until):
            completion = self.next_completion()
            for store, pull in list(self._transfer(min(completion, until), completes_pull=completion <= until)):
                pull.ready_at = store.unpacking_until = max(self.now, store.unpacking_until) + pull.unpack_seconds
                for callback in pull.waiting:
                    callback(pull.ready_at)
                pull.waiting.clear()
        self.now = until

    def _transfer(self, until: float, *, completes_pull: bool) -> Iterator[tuple[LayerStore, Pull]]:
        """Transfer bytes at the current rates, and yield the pulls that finish."""
        rates = self._pull_rates()
        seconds = until - self.now
        if completes_pull:
            # `until - self.now` could round to zero and leave the first pull unfinished for ever.
            seconds = min(min(pull.left for pull in pulls) / rates[store] for store, pulls in self._active.items())
        self.now = until
        for store, pulls in list(self._active.items()):
            for pull in list(pulls):
                before, pull.left = pull.left, pull.left - rates[store] * seconds
                if pull.left <= max(_EPSILON_BYTES, before * 1e-12):
                    pulls.remove(pull)
                    self._rates = None
                    yield store, pull
            if not pulls:
                del self._active[store]

    def _pull_rates(self) -> dict[LayerStore, float]:
        """Return each host's rate per pull, in bytes per second.

        Pulls share the registry's bandwidth equally. What a slow host cannot use goes to the pulls of faster hosts.
        """
        if self._rates is None:
            self._rates = {}
            spare, flows = self._registry, sum(map(len, self._active.values()))
            for store, pulls in sorted(self._active.items(), key=lambda item: item[0].bytes_per_second / len(item[1])):
                rate = self._rates[store] = min(store.bytes_per_second / len(pulls), spare / flows)
                spare, flows = spare - rate * len(pulls), flows - len(pulls)
        return self._rates
