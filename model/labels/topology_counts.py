"""Where the instances are that requests' rules speak of, in every shard, counted by domain.

A domain is the hosts that share a value of one label. A worker decides on one census, and the claim judges on
another that it reads under its locks.
"""

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import compress
from typing import TypeVar, cast

import msgspec

from shardsched.model.labels import selectors
from shardsched.model.labels.host_labels import HostLabels, Labels
from shardsched.model.labels.selectors import Selector
from shardsched.model.request import HOST, Affinity, Request, Spread, cached_per_request

T = TypeVar("T", bound=Hashable)
# A project and a label's key, with its value or with None for any. Selectors find instances through these.
LabelIndexKey = tuple[str | None, str, str | None]


class AffinityTerm(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """How many of the project's instances that match the selector does each domain hold?"""

    project: str | None
    selector: Selector
    over: str


class LabelSet(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """All that other instances' rules can tell of an instance: its labels, and its required anti-affinity."""

    project: str | None
    labels: tuple[tuple[str, str], ...]
    shuns: tuple[AffinityTerm, ...]


class DomainCounts:
    """A count for each domain that has any. `changed` grows with each change, so that a reader can keep up."""

    __slots__ = ("changed", "counts")

    def __init__(self, counts: dict[str, int]) -> None:
        self.counts = counts
        self.changed: list[str] = []

    def add(self, domain: str | None, count: int) -> None:
        if domain is not None:
            self.changed.append(domain)
            if total := self.counts.get(domain, 0) + count:
                self.counts[domain] = total
            else:
                del self.counts[domain]


def domain_of(host: str, labels: Labels, over: str) -> str | None:
    return host if over == HOST else labels.get(over)


def term_of(request: Request, rule: Affinity | Spread) -> AffinityTerm:
    return interned(AffinityTerm(request.project, selectors.parse(rule.selector or {}), rule.over))


@cached_per_request
def required_affinity(request: Request) -> tuple[AffinityTerm, ...]:
    """Its required affinity."""
    return tuple(term_of(request, rule) for rule in request.affinity if rule.weight is None)


@cached_per_request
def required_anti_affinity(request: Request) -> tuple[AffinityTerm, ...]:
    """Its required anti-affinity."""
    return tuple(term_of(request, rule) for rule in request.anti_affinity if rule.weight is None)


@cached_per_request
def label_set_of(request: Request) -> LabelSet | None:
    """None for an instance that no rule can see."""
    shuns = required_anti_affinity(request)
    if not (request.labels or shuns):
        return None
    return interned(LabelSet(request.project, tuple(sorted(request.labels.items())), shuns))


def interned(value: T) -> T:
    """One object for equal values, which makes each of a census's many lookups a matter of identity."""
    return cast(T, _first_seen(value))


_first_seen = functools.lru_cache(maxsize=16384)(lambda value: value)


@functools.lru_cache(maxsize=4096)
def index_keys_of_labels(kind: LabelSet) -> tuple[LabelIndexKey, ...]:
    return tuple((kind.project, key, each) for key, value in kind.labels for each in (value, None))


@functools.lru_cache(maxsize=4096)
def index_keys_of_term(question: AffinityTerm) -> tuple[LabelIndexKey, ...]:
    """Tags of which every matching instance has exactly one. There are none if an unlabelled instance would match."""
    present = [each for each in question.selector.requirements if each.operator not in ("notin", "absent")]
    if listed := next((each for each in present if each.operator == "in"), None):
        return tuple((question.project, listed.key, value) for value in listed.values)
    return tuple((question.project, each.key, None) for each in present[:1])


@functools.lru_cache(maxsize=16384)
def matches_term(kind: LabelSet, question: AffinityTerm) -> bool:
    return kind.project == question.project and question.selector.matches(dict(kind.labels))


class TopologyCounts:
    """`sites` has each counted host that `add` does not tell of. A tally is made when asked for, then kept current."""

    def __init__(self, sites: HostLabels | None = None) -> None:
        self._sites = sites or HostLabels()
        # The labels that override the index of `sites`.
        self._own_labels: dict[str, Labels] = dict(self._sites.recent)
        self._hosts_of: dict[LabelSet, dict[str, int]] = {}
        self._kinds: dict[LabelIndexKey, list[LabelSet]] = {}
        self._shunners: dict[LabelIndexKey, dict[AffinityTerm, list[LabelSet]]] = {}
        self._matching: dict[LabelIndexKey, dict[AffinityTerm, DomainCounts]] = {}
        self._shunning: dict[AffinityTerm, DomainCounts] = {}
        self._members: dict[str | None, dict[str, DomainCounts]] = {}
        self.present: dict[str, list[tuple[LabelSet, str]]] = {}
        """For an instance that is asking to move: what it is, and on which host, until it has."""

    def domain(self, host: str, over: str) -> str | None:
        return domain_of(host, self._own_labels[host] if host in self._own_labels else self._sites.labels(host), over)

    def matching(self, question: AffinityTerm) -> DomainCounts:
        anchors = index_keys_of_term(question)
        if (tally := self._matching.get(anchors[0], {}).get(question)) is None:
            kinds = [kind for anchor in anchors for kind in self._kinds.get(anchor, ()) if matches_term(kind, question)]
            tally = self._tally([self._hosts_of[kind] for kind in kinds], question.over)
            for anchor in anchors:
                self._matching.setdefault(anchor, {})[question] = tally
        return tally

    def shunning(self, kind: LabelSet) -> list[tuple[AffinityTerm, DomainCounts]]:
        """Each required anti-affinity that the kind matches, and where the instances are that stated it."""
        found = []
        for tag in index_keys_of_labels(kind):
            for question, kinds in self._shunners.get(tag, {}).items():
                if matches_term(kind, question):
                    if (tally := self._shunning.get(question)) is None:
                        tally = self._tally([self._hosts_of[each] for each in kinds], question.over)
                        self._shunning[question] = tally
                    found.append((question, tally))
        return found

    def members(self, key: str | None, by_host: Mapping[str, int], over: str) -> DomainCounts:
        """Of the group with that key, whose members are now `by_host`."""
        tallies = self._members.setdefault(key, {})
        if over not in tallies:
            tallies[over] = self._tally([by_host], over)
        return tallies[over]

    def forget_members(self, key: str | None = None) -> None:
        """For when a group, or by default any, has changed other than through `add`."""
        if key is None:
            self._members.clear()
        else:
            self._members.pop(key, None)

    def add(self, request: Request, host: str, labels: Labels, count: int = 1) -> None:
        """Count an instance of the request as being on the host. A negative count takes it back."""
        self._note_labels(host, labels)
        if request.group and self._members:
            for over, tally in self._members.get(request.group_key, {}).items():
                tally.add(domain_of(host, labels, over), count)
        if kind := label_set_of(request):
            self.add_kind(kind, {host: count})

    def add_kind(self, kind: LabelSet, by_host: dict[str, int]) -> None:
        """The census may keep `by_host`, and change it."""
        tags, shuns = index_keys_of_labels(kind), dict.fromkeys(kind.shuns)
        if (hosts := self._hosts_of.get(kind)) is None:
            self._hosts_of[kind] = by_host
            for tag in tags:
                self._kinds.setdefault(tag, []).append(kind)
            for question in shuns:
                for anchor in index_keys_of_term(question):
                    self._shunners.setdefault(anchor, {}).setdefault(question, []).append(kind)
        else:
            for host, count in by_host.items():
                hosts[host] = hosts.get(host, 0) + count
        kept = [each for tag in tags for each in self._matching.get(tag, {}).items() if matches_term(kind, each[0])]
        kept += [(question, self._shunning[question]) for question in shuns if question in self._shunning]
        for question, tally in kept:
            for host, count in by_host.items():
                tally.add(self.domain(host, question.over), count)

    def relabel(self, labels_of: Mapping[str, Labels]) -> None:
        for host, labels in labels_of.items():
            self._note_labels(host, labels)
        for tallies in (self._matching, self._shunning, self._members):
            tallies.clear()

    def _note_labels(self, host: str, labels: Labels) -> None:
        if host in self._own_labels or labels != self._sites.labels(host):
            self._own_labels[host] = labels

    def _tally(self, parts: Sequence[Mapping[str, int]], over: str) -> DomainCounts:
        # This runs for every matching instance in every batch, so it leaves the common case, one to a host, to C.
        if over == HOST and len(parts) == 1 and all(parts[0].values()):
            return DomainCounts(dict(parts[0]))
        counts: Counter[str | None] = Counter()
        for by_host in parts:
            if over == HOST:
                counts.update(cast(Mapping[str | None, int], by_host))
                continue
            known = self._sites.domains(over)
            counts.update(map(known.get, by_host))
            if list(by_host.values()).count(1) < len(by_host):
                for host in compress(by_host, map((1).__ne__, by_host.values())):
                    counts[known.get(host)] += by_host[host] - 1
            for host in self._own_labels.keys() & by_host.keys():
                counts[known.get(host)] -= by_host[host]
                counts[self._own_labels[host].get(over)] += by_host[host]
        counts.pop(None, None)
        occupied = counts if all(counts.values()) else {domain: count for domain, count in counts.items() if count}
        return DomainCounts(cast(dict[str, int], dict(occupied)))
