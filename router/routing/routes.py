"""Matches requests against the configured routes, to choose which shards each request tries and in what order.

A route has conditions, primary shards and fallback shards. The requests that meet the conditions are divided among the
primary shards. The fallback shards are tried after the primary ones.
"""

import itertools
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from shardsched.conf.routing.matching import RouteMatcher
from shardsched.conf.settings import Route
from shardsched.model.decision import Failed
from shardsched.model.errors import PluginFailed, quoted
from shardsched.model.hosts.fleet import GroupMembers
from shardsched.model.hosts.inventory import DEFAULT_SHARD
from shardsched.model.requests.request import Request
from shardsched.router.routing.routed_request import ShardOrder

_DEFAULT_ORDER = ShardOrder(None, "no route matches", (DEFAULT_SHARD,))


class FleetLookups(Protocol):
    """The lookups that routing needs from the ledger (the scheduler's database)."""

    def shards_of_hosts(self, hosts: Sequence[str]) -> dict[str, str]: ...

    def group_members(self, requests: Sequence[Request]) -> dict[str, GroupMembers]: ...


class _CompiledRoute(RouteMatcher):
    def __init__(self, config: Route) -> None:
        super().__init__(config)
        self.all_shards = config.all_shards
        self.round_robin = itertools.count()
        conditions = " and ".join(f"{key} matches {', '.join(values)}" for key, values in config.match.items())
        self._reason = conditions or "it matches every request"

    def shard_order(self, rotation: int) -> ShardOrder:
        """Return the route's primary shards, rotated by `rotation`, followed by its fallbacks."""
        primary = self.config.shards
        first = rotation % len(primary)
        shards = dict.fromkeys((*primary[first:], *primary[:first], *self.config.fallback))
        return ShardOrder(self.config.name, self._reason, tuple(shards), self.config.profile)


class RouteTable:
    def __init__(self, routes: Sequence[Route], ledger: FleetLookups) -> None:
        self._routes = [_CompiledRoute(route) for route in routes]
        self._ledger = ledger

    def choose_shards(self, requests: Sequence[Request]) -> list[ShardOrder | Failed]:
        """Return each request's shard order, or a failure if a matcher plugin raised an exception.

        A request needs a lookup in the ledger in only three cases: it names a host, it moves an instance, or it is in
        an affinity server group and its route has several shards.
        """
        matches = [(request, self._match(request)) for request in requests]
        hosts = {host for request in requests for host in (request.host, _source_host(request)) if host}
        shard_by_host = self._ledger.shards_of_hosts(list(hosts))
        routed = [(request, route) for request, route in matches if isinstance(route, _CompiledRoute)]
        groups = self._ledger.group_members(
            [request for request, route in routed if _has_group_affinity(request) and len(route.all_shards) > 1]
        )
        request_counts = Counter(route for _, route in routed)
        first_rotation = {route: next(route.round_robin) for route in request_counts}
        routed_so_far: Counter[_CompiledRoute] = Counter()

        def choose(request: Request, route: _CompiledRoute | Failed | None) -> ShardOrder | Failed:
            if request.host in shard_by_host:
                return _order_for_host(request.host, shard_by_host[request.host], route)
            if not isinstance(route, _CompiledRoute):
                return route or _DEFAULT_ORDER
            if _has_group_affinity(request):
                return _order_for_group(request, groups.get(request.group_key or "", GroupMembers()), route)
            # Give each primary shard a consecutive block of the requests, instead of using round robin. To keep the
            # requests in order, a request waits for any earlier one that might still fall back to its shard. With
            # round robin, every request would therefore wait for the previous one.
            block = routed_so_far[route] * len(route.config.shards) // request_counts[route]
            routed_so_far[route] += 1
            return route.shard_order(first_rotation[route] + block)

        return [_prefer_source_shard(choose(request, route), request, shard_by_host) for request, route in matches]

    def _match(self, request: Request) -> _CompiledRoute | Failed | None:
        try:
            for route in self._routes:
                if route.matches(request):
                    return route
        except PluginFailed as error:
            return Failed.of(error)
        return None


def _order_for_host(host: str, shard: str, route: _CompiledRoute | Failed | None) -> ShardOrder:
    """Route to the named host's shard.

    If the request's route includes the host's shard, the route's profile applies. Otherwise `unrouted_shard` names the
    host's shard, which refuses the request if it is isolated (takes only the requests that a route sends to it). A
    request that matches no route counts as routed to the default shard.
    """
    order = ShardOrder(None, f"it names the host {quoted(host)}", (shard,))
    if isinstance(route, _CompiledRoute) and shard in route.all_shards:
        return order._replace(profile=route.config.profile)
    return order if route is None and shard == DEFAULT_SHARD else order._replace(unrouted_shard=shard)


def _has_group_affinity(request: Request) -> bool:
    return request.group is not None and request.group.prefers_colocation


def _order_for_group(request: Request, members: GroupMembers, route: _CompiledRoute) -> ShardOrder:
    """Start with the shard that has the most members of the request's server group.

    Only hard affinity may put a fallback shard first.
    """
    # Rotate the shards by a hash of the group, so that all requests for a new group try the same shard first.
    order = route.shard_order(zlib.crc32((request.group_key or "").encode()))
    member_counts: Counter[str] = Counter()
    for host, count in members.by_host.items():
        member_counts[members.shard_of[host]] += count
    has_hard_affinity = request.group is not None and request.group.policy == "affinity"
    promotable_shards = order.shards if has_hard_affinity else route.config.shards
    shards = sorted(order.shards, key=lambda shard: -member_counts[shard] if shard in promotable_shards else 0)
    if not member_counts[shards[0]]:
        return order
    return order._replace(reason=f"{order.reason}, and its group is in {shards[0]}", shards=tuple(shards))


def _source_host(request: Request) -> str | None:
    """Return the host that a moving instance is leaving, so that the host's shard can be tried first.

    Return None if the request names its destination host, or if its `change` resizes the instance.
    """
    if request.change and not request.host:
        return None if request.change.is_resized else request.change.current_host
    return None if request.host else request.overrides.source_host


def _prefer_source_shard(order: ShardOrder | Failed, request: Request, shard_of: dict[str, str]) -> ShardOrder | Failed:
    """Try a moving instance's current shard first, so the instance keeps its kind of host even if routes changed."""
    source = shard_of.get(_source_host(request) or "")
    if source is None or isinstance(order, Failed) or order.shards[0] == source:
        return order
    return order._replace(
        reason=f"{order.reason}, and it moves from the shard {source}",
        shards=tuple(dict.fromkeys((source, *order.shards))),
        unrouted_shard=None if source in order.shards else source,
    )
