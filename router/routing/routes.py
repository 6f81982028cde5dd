"""Which shards a request may go to, and in what order."""

import itertools
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from shardsched.conf.settings import Route
from shardsched.db.ledger import Ledger
from shardsched.model import plugins
from shardsched.model.decision import Failed
from shardsched.model.errors import PluginFailed, quoted
from shardsched.model.fleet import GroupMembers
from shardsched.model.inventory import DEFAULT_SHARD
from shardsched.model.request import Request
from shardsched.router.routing.matchers import Matcher


class ShardOrder(NamedTuple):
    """`profile` is the route's, for a request that names none."""

    route: str | None
    reason: str
    shards: tuple[str, ...]
    profile: str | None = None

    def applied_to(self, request: Request) -> Request:
        if self.profile is None or request.profile is not None:
            return request
        return msgspec.structs.replace(request, profile=self.profile)


_UNROUTED = ShardOrder(None, "no route matches", (DEFAULT_SHARD,))


class _Rule:
    def __init__(self, route: Route) -> None:
        classes = plugins.installed(plugins.MATCHERS).classes
        self.route = route
        self.turns = itertools.count()
        self._matchers: dict[str, Matcher] = {key: classes[key](values) for key, values in route.match.items()}
        keys = " and ".join(f"{key} matches {', '.join(values)}" for key, values in route.match.items())
        self._reason = keys or "it takes every request"

    def matches(self, request: Request) -> bool:
        for key, matcher in self._matchers.items():
            try:
                if not matcher.matches(request):
                    return False
            except Exception as error:
                raise PluginFailed.blaming(f"{key} (of the route {self.route.name})", error) from error
        return True

    def itinerary(self, turn: int) -> ShardOrder:
        equals = self.route.shards
        first = turn % len(equals)
        shards = dict.fromkeys((*equals[first:], *equals[:first], *self.route.fallback))
        return ShardOrder(self.route.name, self._reason, tuple(shards), self.route.profile)


class Routing:
    def __init__(self, routes: Sequence[Route], ledger: Ledger) -> None:
        self._rules = [_Rule(route) for route in routes]
        self._ledger = ledger

    def itineraries(self, requests: Sequence[Request]) -> list[ShardOrder | Failed]:
        """The ledger is read only for a named host, for a move, or for affinity where there is a choice of shards."""
        matched = [self._match(request) for request in requests]
        hosts = {host for request in requests for host in (request.host, _present_host(request)) if host}
        host_shards = self._ledger.shards_of_hosts(list(hosts))
        groups = self._ledger.members(
            [
                request
                for request, rule in zip(requests, matched, strict=True)
                if isinstance(rule, _Rule)
                and _draws_together(request)
                and (rule.route.fallback or rule.route.shards[1:])
            ]
        )
        totals = Counter(rule for rule in matched if isinstance(rule, _Rule))
        first_turn = {rule: next(rule.turns) for rule in totals}
        seen: Counter[_Rule] = Counter()

        def plan(request: Request, rule: _Rule | Failed | None) -> ShardOrder | Failed:
            if request.host in host_shards:
                return _to_host(request.host, host_shards[request.host], rule)
            if not isinstance(rule, _Rule):
                return rule or _UNROUTED
            if _draws_together(request):
                key = request.group_key or ""
                return _toward(groups.get(key, GroupMembers()), request, rule, rule.itinerary(zlib.crc32(key.encode())))
            # A call's requests are spread in blocks. Taking turns would make each wait for the one before it.
            block = seen[rule] * len(rule.route.shards) // totals[rule]
            seen[rule] += 1
            return rule.itinerary(first_turn[rule] + block)

        planned = map(plan, requests, matched)
        return [_home_first(each, request, host_shards) for each, request in zip(planned, requests, strict=True)]

    def _match(self, request: Request) -> _Rule | Failed | None:
        try:
            return next((rule for rule in self._rules if rule.matches(request)), None)
        except PluginFailed as error:
            return Failed.of(error)


def _to_host(host: str, shard: str, rule: _Rule | Failed | None) -> ShardOrder:
    """Naming a host does not shed the profile of a route that leads to the same shard."""
    leads_there = isinstance(rule, _Rule) and shard in (*rule.route.shards, *rule.route.fallback)
    profile = rule.route.profile if isinstance(rule, _Rule) and leads_there else None
    return ShardOrder(None, f"it names the host {quoted(host)}", (shard,), profile)


def _present_host(request: Request) -> str | None:
    if request.change and not request.host:
        return None if request.change.is_resized else request.change.host
    return request.terms.present_host if request.terms and not request.host else None


def _home_first(planned: ShardOrder | Failed, request: Request, host_shards: Mapping[str, str]) -> ShardOrder | Failed:
    """An instance may be older than the routes, and a move should not change its kind of host unless it must."""
    home = host_shards.get(_present_host(request) or "")
    if home is None or isinstance(planned, Failed) or planned.shards[0] == home:
        return planned
    shards = tuple(dict.fromkeys((home, *planned.shards)))
    return planned._replace(reason=f"{planned.reason}, and it moves from the shard {home}", shards=shards)


def _draws_together(request: Request) -> bool:
    return request.group is not None and request.group.draws_together


def _toward(group: GroupMembers, request: Request, rule: _Rule, itinerary: ShardOrder) -> ShardOrder:
    """Try first the shard that holds most of the group. Only hard affinity may put a fallback first."""
    held: Counter[str] = Counter()
    for host, count in group.by_host.items():
        held[group.shard_of[host]] += count
    is_hard = request.group is not None and request.group.policy == "affinity"
    allowed = itinerary.shards if is_hard else rule.route.shards
    shards = sorted(itinerary.shards, key=lambda shard: -held[shard] if shard in allowed else 0)
    if not held[shards[0]]:
        return itinerary
    return itinerary._replace(reason=f"{itinerary.reason}, and its group is in {shards[0]}", shards=tuple(shards))
