"""Simulates image pulls in virtual time.

A host's pulls share the host's link equally. All pulls also share the registry's link equally. If a slow host cannot
use its whole share, the spare bandwidth goes to the pulls of faster hosts (max-min fairness).
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final

# A remainder below this many bytes is a rounding error.
_EPSILON_BYTES: Final = 1e-3


@dataclass(eq=False)
class Pull:
    """A download of some layers to a host."""

    bytes_left: float
    unpack_seconds: float
    callbacks: list[Callable[[float], None]] = field(default_factory=list)  # Called with `ready_at` once it is known.
    ready_at: float | None = None  # When unpacking ends. None until the download is complete.


@dataclass(eq=False)
class LayerStore:
    """The image layers on one host. A host unpacks one pull at a time."""

    bytes_per_second: float  # The speed of the host's link.
    layers: dict[str, Pull | None]  # Maps a layer's digest to its pull, or to None if the host already had the layer.
    unpacking_until: float = 0.0


class RegistryNetwork:
    """The links between the registry and the hosts, with the pulls that are in progress on them."""

    def __init__(self, registry_bytes_per_second: float) -> None:
        self.now = 0.0
        self._registry_bytes_per_second = registry_bytes_per_second
        self._active_pulls: dict[LayerStore, list[Pull]] = {}
        self._rates: dict[LayerStore, float] | None = None  # The cache of `_pull_rates`.

    def start_pull(self, store: LayerStore, layers: Mapping[str, int], unpack_seconds: float) -> None:
        pull = Pull(sum(layers.values()), unpack_seconds)
        store.layers.update(dict.fromkeys(layers, pull))
        self._active_pulls.setdefault(store, []).append(pull)
        self._rates = None

    def next_completion(self) -> float:
        """Return the time at which the next pull finishes downloading."""
        return self.now + self._seconds_to_next_completion()

    def _seconds_to_next_completion(self) -> float:
        rates = self._pull_rates()
        waits = (min(pull.bytes_left for pull in pulls) / rates[store] for store, pulls in self._active_pulls.items())
        return min(waits, default=math.inf)

    def advance(self, until: float) -> None:
        """Move the clock to `until`, and call the callbacks of the pulls that finish downloading by then."""
        while self._active_pulls and (self.now < until or self.next_completion() <= until):
            completion = self.next_completion()
            for store, pull in list(self._transfer(min(completion, until), completes_pull=completion <= until)):
                pull.ready_at = store.unpacking_until = max(self.now, store.unpacking_until) + pull.unpack_seconds
                for callback in pull.callbacks:
                    callback(pull.ready_at)
                pull.callbacks.clear()
        self.now = until

    def _transfer(self, until: float, *, completes_pull: bool) -> Iterator[tuple[LayerStore, Pull]]:
        """Transfer bytes at the current rates, and yield the pulls that finish."""
        rates = self._pull_rates()
        # If this step must complete a pull, the duration is computed from the bytes that are left. `until - self.now`
        # could round to zero, and the pull would then never finish.
        seconds = self._seconds_to_next_completion() if completes_pull else until - self.now
        self.now = until
        for store, pulls in list(self._active_pulls.items()):
            for pull in list(pulls):
                tolerance = max(_EPSILON_BYTES, pull.bytes_left * 1e-12)
                pull.bytes_left -= rates[store] * seconds
                if pull.bytes_left <= tolerance:
                    pulls.remove(pull)
                    self._rates = None
                    yield store, pull
            if not pulls:
                del self._active_pulls[store]

    def _pull_rates(self) -> dict[LayerStore, float]:
        """Return each host's rate per pull, in bytes per second."""
        if self._rates is None:
            self._rates = {}
            spare_rate, pulls_left = self._registry_bytes_per_second, sum(map(len, self._active_pulls.values()))
            link_rates = {store: store.bytes_per_second / len(pulls) for store, pulls in self._active_pulls.items()}
            # The slowest pulls come first, so that the faster pulls can share the registry's remaining bandwidth.
            for store in sorted(link_rates, key=link_rates.__getitem__):
                pulls = self._active_pulls[store]
                rate = self._rates[store] = min(link_rates[store], spare_rate / pulls_left)
                spare_rate -= rate * len(pulls)
                pulls_left -= len(pulls)
        return self._rates
