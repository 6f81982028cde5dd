"""A snapshot of the labels of hosts, indexed by topology key (a label such as `rack`) for fast counting by domain."""

from collections.abc import Mapping

Labels = Mapping[str, str]

_NO_LABELS: Labels = {}
# There is one index for each topology key. A request can name any key, so the number of indexes needs a limit.
_MAX_INDEXES = 16


class HostLabels:
    """An immutable snapshot of every host's labels, which threads can share.

    To avoid copying every host, an update puts the new labels in the small map `recent_changes`, which overrides the
    indexed labels. When the size of `recent_changes` exceeds the square root of the number of indexed hosts, the
    changes are merged into the indexed labels.
    """

    def __init__(self) -> None:
        self.recent_changes: Mapping[str, Labels] = {}
        self._indexed: Mapping[str, Labels] = {}
        self._indexes: dict[str, Mapping[str, str | None]] = {}

    def with_labels(self, labels_by_host: Mapping[str, Labels]) -> "HostLabels":
        """Return a snapshot in which these hosts have these labels."""
        changed = {host: labels for host, labels in labels_by_host.items() if labels != self.labels(host)}
        recent, snapshot = {**self.recent_changes, **changed}, HostLabels()
        if len(recent) ** 2 <= len(self._indexed):
            snapshot.recent_changes, snapshot._indexed, snapshot._indexes = recent, self._indexed, self._indexes
        else:
            snapshot._indexed = {**self._indexed, **recent}
            for topology_key, index in self._indexes.copy().items():
                snapshot._indexes[topology_key] = {**index, **_build_index(recent, topology_key)}
        return snapshot

    def labels(self, host: str) -> Labels:
        return self.recent_changes[host] if host in self.recent_changes else self._indexed.get(host, _NO_LABELS)

    def domains(self, topology_key: str) -> Mapping[str, str | None]:
        """Return the topology domain of each indexed host. The caller must apply `recent_changes` on top."""
        if (index := self._indexes.get(topology_key)) is None:
            if len(self._indexes) >= _MAX_INDEXES:
                self._indexes.clear()
            index = self._indexes[topology_key] = _build_index(self._indexed, topology_key)
        return index


def _build_index(labels_by_host: Mapping[str, Labels], topology_key: str) -> dict[str, str | None]:
    return {host: labels.get(topology_key) for host, labels in labels_by_host.items()}
