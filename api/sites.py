"""Hosts' labels, and the same turned round, so that counting instances by domain takes one lookup each."""

import threading
from collections.abc import Mapping

Labels = Mapping[str, str]

_NO_LABELS: Labels = {}
# Requests choose the labels, so their number needs a bound.
_LABELS_KEPT = 16


class Sites:
    """Threads may share it."""

    def __init__(self) -> None:
        self._labels: dict[str, Labels] = {}
        self._domains: dict[str, dict[str, str | None]] = {}
        self._changing = threading.Lock()

    def put(self, host: str, labels: Labels) -> None:
        with self._changing:
            self._labels[host] = labels
            for over, domains in self._domains.items():
                domains[host] = labels.get(over)

    def labels(self, host: str) -> Labels:
        return self._labels.get(host, _NO_LABELS)

    def domains(self, over: str) -> Mapping[str, str | None]:
        """Each host's value of the label."""
        with self._changing:
            if over not in self._domains:
                if len(self._domains) == _LABELS_KEPT:
                    del self._domains[next(iter(self._domains))]
                self._domains[over] = {host: labels.get(over) for host, labels in self._labels.items()}
            return self._domains[over]
