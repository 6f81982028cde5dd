"""Counts instances by topology domain, across all shards, for affinity, anti-affinity and spread.

A topology domain is the set of hosts that share one value of a label, such as a rack. `over` names that label (the
topology key). A worker uses these counts to choose hosts. The claim transaction reads the counts again under its locks,
and checks the worker's plan against them.
"""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import TypeVar, cast

import msgspec

from shardsched.model import limits, selectors
from shardsched.model.labels.host_labels import HostLabels, Labels
from shardsched.model.requests.request import HOST, Affinity, Request, Spread, cached_per_shape
from shardsched.model.selectors import Selector

T = TypeVar("T", bound=Hashable)
# (project, label key, label value), where a value of None means any value. Selectors find instances through these keys.
LabelIndexKey = tuple[str | None, str, str | None]
# The index keys of one requirement of a selector. An instance that meets the requirement has exactly one of them.
RequirementKeys = tuple[LabelIndexKey, ...]

# A lookup uses the index keys of only one of a selector's requirements. This limit bounds the work of choosing that
# requirement in a very long selector.
_MAX_KEYS_PER_TERM = 2 * limits.RULES_PER_FIELD


class AffinityTerm(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """Selects a project's instances by label, to be counted by the topology key `over`."""

    project: str | None
    selector: Selector
    over: str


class LabelSet(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """Everything about an instance that other instances' rules can see: its labels and its required anti-affinity."""

    project: str | None
    labels: tuple[tuple[str, str], ...]
    anti_affinity: tuple[AffinityTerm, ...]


class DomainCounts:
    """The number of instances in each domain that has any.

    `changed` logs the domain of each update, so that an array built from these counts can catch up without a rebuild.
    """

    __slots__ = ("by_domain", "changed")

    def __init__(self, by_domain: dict[str, int]) -> None:
        self.by_domain = by_domain
        self.changed: list[str] = []

    def add(self, domain: str | None, count: int) -> None:
        if domain is not None:
            self.changed.append(domain)
            if total := self.by_domain.get(domain, 0) + count:
                self.by_domain[domain] = total
            else:
                del self.by_domain[domain]


def domain_of(host: str, labels: Labels, topology_key: str) -> str | None:
    return host if topology_key == HOST else labels.get(topology_key)


def term_of(request: Request, rule: Affinity | Spread) -> AffinityTerm:
    return interned(AffinityTerm(request.project, selectors.parse(rule.selector or {}), rule.over))


@cached_per_shape
def required_affinity(request: Request) -> tuple[AffinityTerm, ...]:
    return tuple(term_of(request, rule) for rule in request.affinity if rule.weight is None)


@cached_per_shape
def required_anti_affinity(request: Request) -> tuple[AffinityTerm, ...]:
    return tuple(term_of(request, rule) for rule in request.anti_affinity if rule.weight is None)


@cached_per_shape
def label_set_of(request: Request) -> LabelSet | None:
    """Return the request's label set, or None if it has no labels and no required anti-affinity."""
    anti_affinity = required_anti_affinity(request)
    if not (request.labels or anti_affinity):
        return None
    return interned(LabelSet(request.project, tuple(sorted(request.labels.items())), anti_affinity))


def interned(value: T) -> T:
    """Return one shared object for equal values, so that a dictionary lookup need not compare their fields."""
    return cast(T, _first_seen(value))


_first_seen = functools.lru_cache(maxsize=16384)(lambda value: value)


@functools.lru_cache(maxsize=4096)
def index_keys_of_labels(label_set: LabelSet) -> tuple[LabelIndexKey, ...]:
    return tuple((label_set.project, key, each) for key, value in label_set.labels for each in (value, None))


@functools.lru_cache(maxsize=4096)
def index_keys_by_requirement(term: AffinityTerm) -> tuple[RequirementKeys, ...]:
    """Return the index keys of each requirement of the selector, except the `notin` and `absent` requirements.

    Every matching instance meets all requirements, so looking up the keys of any one requirement finds every match. The
    result is empty if an instance without labels would match.
    """
    needing_label = [each for each in term.selector.requirements if each.operator not in ("notin", "absent")]
    # Put the cheapest lookups first: short `in` lists, then the other operators, and last the very long lists.
    needing_label.sort(key=lambda each: (len(each.values) > limits.RULES_PER_FIELD, each.operator != "in"))
    choices: list[RequirementKeys] = []
    key_count = 0
    for requirement in needing_label:
        values = requirement.values if requirement.operator == "in" else (None,)
        key_count += len(values)
        if choices and key_count > _MAX_KEYS_PER_TERM:
            break
        choices.append(tuple((term.project, requirement.key, value) for value in values))
    return tuple(choices)


def rarest_index_keys(term: AffinityTerm, count_uses: Callable[[LabelIndexKey], int]) -> RequirementKeys:
    """Return the index keys of the requirement whose keys have the fewest uses in total.

    The speed of a lookup then does not depend on the order of the selector's requirements.
    """
    choices = index_keys_by_requirement(term)
    return choices[0] if len(choices) == 1 else min(choices, key=lambda keys: sum(map(count_uses, keys)))


@functools.lru_cache(maxsize=16384)
def matches_term(label_set: LabelSet, term: AffinityTerm) -> bool:
    return label_set.project == term.project and term.selector.matches(dict(label_set.labels))


class LabelIndex:
    """Finds the terms that match a label set, and the label sets that match a term, without trying every pair."""

    def __init__(self, terms: Iterable[AffinityTerm] = (), label_sets: Iterable[LabelSet] = ()) -> None:
        self._added: set[AffinityTerm | LabelSet] = set()
        self._terms: dict[LabelIndexKey, list[AffinityTerm]] = {}
        self._label_sets: dict[LabelIndexKey, list[LabelSet]] = {}
        for label_set in label_sets:
            self.add_label_set(label_set)
        for term in terms:
            self.add_term(term)

    def add_label_set(self, label_set: LabelSet) -> None:
        if label_set not in self._added:
            self._added.add(label_set)
            for key in index_keys_of_labels(label_set):
                self._label_sets.setdefault(key, []).append(label_set)

    def add_term(self, term: AffinityTerm) -> None:
        if term not in self._added:
            self._added.add(term)
            # Index the term under the keys that the fewest label sets and terms use. If only label sets were counted,
            # all keys would tie until a label set is added, and many terms would end up under one common label.
            for key in rarest_index_keys(term, lambda key: self._label_set_count(key) + len(self._terms.get(key, ()))):
                self._terms.setdefault(key, []).append(term)

    def terms_matching(self, label_set: LabelSet) -> list[AffinityTerm]:
        candidates = (term for key in index_keys_of_labels(label_set) for term in self._terms.get(key, ()))
        return [term for term in candidates if matches_term(label_set, term)]

    def label_sets_matching(self, term: AffinityTerm) -> Iterator[LabelSet]:
        for key in rarest_index_keys(term, self._label_set_count):
            yield from (label_set for label_set in self._label_sets.get(key, ()) if matches_term(label_set, term))

    def _label_set_count(self, key: LabelIndexKey) -> int:
        return len(self._label_sets.get(key, ()))


class TopologyCounts:
    """Instance counts by domain, for any affinity term or server group.

    A count is computed on first use and then kept up to date.
    `host_labels` must cover every counted host whose labels are not passed to `add`.
    """

    def __init__(self, host_labels: HostLabels | None = None) -> None:
        self._host_labels = host_labels or HostLabels()
        # The current labels of each host whose entry in `host_labels` is out of date.
        self._label_overrides: dict[str, Labels] = dict(self._host_labels.recent_changes)
        self._hosts_of: dict[LabelSet, dict[str, int]] = {}  # The number of instances with each label set, by host.
        self._index = LabelIndex()
        # An instance or label set "owns" the terms of its own required anti-affinity.
        self._owners_of: dict[AffinityTerm, list[LabelSet]] = {}  # The label sets that own each term.
        self._matching: dict[AffinityTerm, DomainCounts] = {}  # Counts the instances that match each term.
        self._anti_affinity_counts: dict[AffinityTerm, DomainCounts] = {}  # Counts the instances that own each term.
        self._members: dict[str | None, dict[str, DomainCounts]] = {}  # By server group, and then by topology key.
        self.moving: dict[str, list[tuple[LabelSet, str]]] = {}
        """Maps the name of each instance that is being moved to the label set and host of each of its claims."""

    def domain(self, host: str, topology_key: str) -> str | None:
        labels = self._label_overrides[host] if host in self._label_overrides else self._host_labels.labels(host)
        return domain_of(host, labels, topology_key)

    def matching(self, term: AffinityTerm) -> DomainCounts:
        if (domain_counts := self._matching.get(term)) is None:
            hosts = [self._hosts_of[label_set] for label_set in self._index.label_sets_matching(term)]
            domain_counts = self._matching[term] = self._count_by_domain(hosts, term.over)
            self._index.add_term(term)
        return domain_counts

    def anti_affine_to(self, label_set: LabelSet) -> list[tuple[AffinityTerm, DomainCounts]]:
        """Return the required anti-affinity terms that match the label set.

        Each term comes with the counts of the instances that have the term in their anti-affinity.
        """
        term_counts = []
        for term in self._index.terms_matching(label_set):
            if label_sets := self._owners_of.get(term):
                if (domain_counts := self._anti_affinity_counts.get(term)) is None:
                    domain_counts = self._count_by_domain([self._hosts_of[each] for each in label_sets], term.over)
                    self._anti_affinity_counts[term] = domain_counts
                term_counts.append((term, domain_counts))
        return term_counts

    def members(self, key: str | None, by_host: Mapping[str, int], topology_key: str) -> DomainCounts:
        """Count the members of the server group `key` by domain. `by_host` is its number of members on each host."""
        cached = self._members.setdefault(key, {})
        if topology_key not in cached:
            cached[topology_key] = self._count_by_domain([by_host], topology_key)
        return cached[topology_key]

    def forget_members(self, key: str | None = None) -> None:
        """Discard the cached counts of one server group, or of all. Call this if members changed without `add`."""
        if key is None:
            self._members.clear()
        else:
            self._members.pop(key, None)

    def add(self, request: Request, host: str, labels: Labels, count: int = 1) -> None:
        """Add `count` instances of the request on the host. A negative `count` removes instances."""
        self._remember_labels(host, labels)
        if request.group and self._members:
            for topology_key, domain_counts in self._members.get(request.group_key, {}).items():
                domain_counts.add(domain_of(host, labels, topology_key), count)
        if label_set := label_set_of(request):
            self.add_label_set(label_set, {host: count})

    def add_label_set(self, label_set: LabelSet, by_host: dict[str, int]) -> None:
        """Add instances with this label set.

        `by_host` is their number on each host. This object may keep that dictionary and modify it.
        """
        anti_affinity = dict.fromkeys(label_set.anti_affinity)
        if (hosts := self._hosts_of.get(label_set)) is None:
            self._hosts_of[label_set] = by_host
            self._index.add_label_set(label_set)
            for term in anti_affinity:
                self._index.add_term(term)
                self._owners_of.setdefault(term, []).append(label_set)
        else:
            for host, count in by_host.items():
                hosts[host] = hosts.get(host, 0) + count
        matched = self._index.terms_matching(label_set) if self._matching else ()
        affected = [(term, self._matching[term]) for term in matched if term in self._matching]
        anti_counts = self._anti_affinity_counts
        affected += [(term, anti_counts[term]) for term in anti_affinity if term in anti_counts]
        for term, domain_counts in affected:
            for host, count in by_host.items():
                domain_counts.add(self.domain(host, term.over), count)

    def relabel(self, labels_of: Mapping[str, Labels]) -> None:
        """Record the hosts' new labels, and discard the cached counts, because hosts may have changed domains."""
        for host, labels in labels_of.items():
            self._remember_labels(host, labels)
        for cached in (self._matching, self._anti_affinity_counts, self._members):
            cached.clear()

    def _remember_labels(self, host: str, labels: Labels) -> None:
        if host in self._label_overrides or labels != self._host_labels.labels(host):
            self._label_overrides[host] = labels

    def _count_by_domain(self, counts_by_host: Sequence[Mapping[str, int]], topology_key: str) -> DomainCounts:
        """Sum several maps of host to instance count into one count for each domain."""
        # This runs for every match in every batch, so the common case of one instance per host avoids Python loops.
        if topology_key == HOST and len(counts_by_host) == 1 and all(counts_by_host[0].values()):
            return DomainCounts(dict(counts_by_host[0]))
        counts: Counter[str | None] = Counter()
        for by_host in counts_by_host:
            if topology_key == HOST:
                counts.update(cast(Mapping[str | None, int], by_host))
                continue
            domain_by_host = self._host_labels.domains(topology_key)
            counts.update(map(domain_by_host.get, by_host))
            # Each host has now been counted once. Correct the hosts whose count is not 1, and then relabelled hosts.
            if list(by_host.values()).count(1) < len(by_host):
                for host in compress(by_host, map((1).__ne__, by_host.values())):
                    counts[domain_by_host.get(host)] += by_host[host] - 1
            for host in self._label_overrides.keys() & by_host.keys():
                counts[domain_by_host.get(host)] -= by_host[host]
                counts[self._label_overrides[host].get(topology_key)] += by_host[host]
        counts.pop(None, None)
        occupied = counts if all(counts.values()) else {domain: count for domain, count in counts.items() if count}
        return DomainCounts(cast(dict[str, int], dict(occupied)))
