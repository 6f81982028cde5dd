"""Where the instances are that requests' rules speak of, in every shard, counted by domain.

A worker decides on one census, and the claim judges on another that it reads under its locks.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardsched.api import selectors
from shardsched.api.request import HOST, Affinity, Request
from shardsched.api.selectors import Selector

Labels = Mapping[str, str]
# A project and a label's key, with its value or with None for any. Selectors find instances through these.
Tag = tuple[str | None, str, str | None]


class Question(NamedTuple):
    """How many of the project's instances that match the selector does each domain hold?"""

    project: str | None
    selector: Selector
    over: str


class Kind(NamedTuple):
    """All that other instances' rules can tell of an instance: its labels, and its required anti-affinity."""

    project: str | None
    labels: tuple[tuple[str, str], ...]
    shuns: tuple[Question, ...]


class Tally:
    """A count for each domain that has any. `changed` grows with each change, so that a reader can keep up."""

    __slots__ = ("changed", "counts")

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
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


def question_of(request: Request, rule: Affinity) -> Question:
    return Question(request.project, selectors.parse(rule.selector), rule.over)


def required(request: Request, rules: Iterable[Affinity]) -> tuple[Question, ...]:
    return tuple(question_of(request, rule) for rule in rules if rule.weight is None)


def kind_of(request: Request) -> Kind | None:
    """None for an instance that no rule can see."""
    shuns = required(request, request.anti_affinity) if request.anti_affinity else ()
    return Kind(request.project, tuple(sorted(request.labels.items())), shuns) if request.labels or shuns else None


@functools.lru_cache(maxsize=4096)
def tags_of(kind: Kind) -> tuple[Tag, ...]:
    return tuple((kind.project, key, each) for key, value in kind.labels for each in (value, None))


@functools.lru_cache(maxsize=4096)
def anchors_of(question: Question) -> tuple[Tag, ...]:
    """Tags of which every matching instance has exactly one. There are none if an unlabelled instance would match."""
    present = [each for each in question.selector.requirements if each.operator not in ("notin", "absent")]
    if listed := next((each for each in present if each.operator == "in"), None):
        return tuple((question.project, listed.key, value) for value in listed.values)
    return tuple((question.project, each.key, None) for each in present[:1])


@functools.lru_cache(maxsize=16384)
def answers(kind: Kind, question: Question) -> bool:
    return kind.project == question.project and question.selector.matches(dict(kind.labels))


class Census:
    """`labels_of` has the labels of each host that is counted. A tally is made when asked for, then kept current."""

    def __init__(self, labels_of: Mapping[str, Labels] | None = None) -> None:
        self._labels_of = dict(labels_of or {})
        self._hosts_of: dict[Kind, dict[str, int]] = {}
        self._kinds: dict[Tag, list[Kind]] = {}
        self._matching: dict[Tag, dict[Question, Tally]] = {}
        self._shunning: dict[Tag, dict[Question, Tally]] = {}
        self._members: dict[str | None, dict[str, Tally]] = {}
        self.present: dict[str, list[tuple[Kind, str]]] = {}
        """For an instance that is asking to move: what it is, and on which host, until it has."""

    def domain(self, host: str, over: str) -> str | None:
        return domain_of(host, self._labels_of.get(host, {}), over)

    def matching(self, question: Question) -> Tally:
        anchors = anchors_of(question)
        if (tally := self._matching.get(anchors[0], {}).get(question)) is None:
            tally = Tally()
            for anchor in anchors:
                self._matching.setdefault(anchor, {})[question] = tally
                for kind in self._kinds.get(anchor, ()):
                    if answers(kind, question):
                        self._count(tally, self._hosts_of[kind], question.over)
        return tally

    def shunning(self, kind: Kind) -> list[tuple[Question, Tally]]:
        """Each required anti-affinity that the kind matches, and where the instances are that stated it."""
        stated = (each for tag in tags_of(kind) for each in self._shunning.get(tag, {}).items())
        return [(question, tally) for question, tally in stated if answers(kind, question)]

    def members(self, key: str | None, by_host: Mapping[str, int], over: str) -> Tally:
        """Of the group with that key, whose members are now `by_host`."""
        tallies = self._members.setdefault(key, {})
        if over not in tallies:
            self._count(tallies.setdefault(over, Tally()), by_host, over)
        return tallies[over]

    def add(self, request: Request, host: str, labels: Labels, count: int = 1) -> None:
        """Count an instance of the request as being on the host. A negative count takes it back."""
        self._labels_of[host] = labels
        if request.group and self._members:
            for over, tally in self._members.get(request.group_key, {}).items():
                tally.add(domain_of(host, labels, over), count)
        if kind := kind_of(request):
            self.add_kind(kind, {host: count})

    def add_kind(self, kind: Kind, by_host: Mapping[str, int]) -> None:
        tags = tags_of(kind)
        if (hosts := self._hosts_of.get(kind)) is None:
            hosts = self._hosts_of[kind] = {}
            for tag in tags:
                self._kinds.setdefault(tag, []).append(kind)
        for host, count in by_host.items():
            hosts[host] = hosts.get(host, 0) + count
        for tag in tags:
            for question, tally in self._matching.get(tag, {}).items():
                if answers(kind, question):
                    self._count(tally, by_host, question.over)
        for question in kind.shuns:
            anchors = anchors_of(question)
            if (stated := self._shunning.get(anchors[0], {}).get(question)) is None:
                stated = Tally()
                for anchor in anchors:
                    self._shunning.setdefault(anchor, {})[question] = stated
            self._count(stated, by_host, question.over)

    def _count(self, tally: Tally, by_host: Mapping[str, int], over: str) -> None:
        for host, count in by_host.items():
            if count:
                tally.add(self.domain(host, over), count)
