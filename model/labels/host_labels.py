"""Hosts' labels, and the same turned round, so that counting instances by domain takes one lookup each."""

from collections.abc import Mapping

Labels = Mapping[str, str]

_NO_LABELS: Labels = {}
# Requests choose the labels, so their number needs a bound.
_LABELS_KEPT = 16


class HostLabels:
    """What it says never changes, so threads may share it, and a census counts under one set of labels."""

    def __init__(self) -> None:
        self._labels: Mapping[str, Labels] = {}
        self._domains: dict[str, Mapping[str, str | None]] = {}

    def updated(self, labels_of: Mapping[str, Labels]) -> "HostLabels":
        sites = HostLabels()
        sites._labels = {**self._labels, **labels_of}
        for over, domains in self._domains.copy().items():
            sites._domains[over] = {**domains, **_values(labels_of, over)}
        return sites

    def labels(self, host: str) -> Labels:
        return self._labels.get(host, _NO_LABELS)

    def domains(self, over: str) -> Mapping[str, str | None]:
        """Each host's value of the label."""
        if (domains := self._domains.get(over)) is None:
            if len(self._domains) >= _LABELS_KEPT:
                self._domains.clear()
            domains = self._domains[over] = _values(self._labels, over)
        return domains


def _values(labels_of: Mapping[str, Labels], over: str) -> dict[str, str | None]:
    return {host: labels.get(over) for host, labels in labels_of.items()}
