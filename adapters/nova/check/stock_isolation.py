"""Finds the shards whose isolation the stock nova-scheduler would break. Such a shard is called "open".

An isolated shard takes only the requests that are routed to it. nova-scheduler knows neither shards nor routes, but it
can limit a host to certain projects, to certain flavors, or to requests that require a trait. A shard stays isolated if
those limits admit only requests whose route leads to the shard.
"""

import itertools
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Final, NamedTuple

from shardsched.conf.settings import Route, Settings, StockSettings
from shardsched.model.hosts.inventory import DEFAULT_SHARD, SHARD_KEY, Aggregate
from shardsched.model.hosts.isolation import isolated_shards

TENANT_FILTER: Final = "AggregateMultiTenancyIsolation"
TENANT_KEY: Final = "filter_tenant_id"
FLAVOR_FILTER: Final = "AggregateTypeAffinityFilter"
FLAVOR_KEY: Final = "instance_type"


class StockLimits(NamedTuple):
    """The requests that nova-scheduler admits to a host. An empty set means that there is no limit."""

    projects: frozenset[str] = frozenset()
    flavors: frozenset[str] = frozenset()
    required_traits: frozenset[str] = frozenset()


class OpenShard(NamedTuple):
    """An isolated shard that would not stay isolated under nova-scheduler."""

    name: str
    # True if nova-scheduler would give one of the shard's hosts to a request that is routed elsewhere.
    admits_requests_routed_elsewhere: bool
    open_hosts: tuple[str, ...]  # The hosts in the shard's aggregates that such a request could get.
    # The hosts that are also in another shard. shardsched places nothing on them, but nova-scheduler would.
    shared_hosts: tuple[str, ...]


def shards_open_under_stock(aggregates: Iterable[Aggregate], settings: Settings) -> list[str]:
    """Return the names of the shards that nova-scheduler would not keep isolated.

    `aggregates` must be all aggregates, with their hosts.
    """
    stock = settings.nova.stock if settings.nova else StockSettings()
    return [shard.name for shard in find_open_shards(list(aggregates), settings.router.routes, stock)]


def find_open_shards(aggregates: Sequence[Aggregate], routes: Sequence[Route], stock: StockSettings) -> list[OpenShard]:
    by_host: dict[str, list[Aggregate]] = {}
    for aggregate in aggregates:
        for host in aggregate.hosts:
            by_host.setdefault(host, []).append(aggregate)
    shards_of = {
        host: {aggregate.metadata.get(SHARD_KEY) for aggregate in host_aggregates} - {None}
        for host, host_aggregates in by_host.items()
    }
    open_shards = []
    for shard in sorted(isolated_shards(aggregates)):
        limits_by_host = {
            host: _limits_of(by_host[host], stock) for host in sorted(by_host) if shard in shards_of[host]
        }
        loose_limits = {
            host_limits for host_limits in set(limits_by_host.values()) if not _admits_only(shard, host_limits, routes)
        }
        open_hosts = tuple(host for host, host_limits in limits_by_host.items() if host_limits in loose_limits)
        shared_hosts = tuple(host for host in limits_by_host if len(shards_of[host]) > 1)
        # The default shard also has every host that is in no aggregate, and such a host has no limits.
        admits_requests_routed_elsewhere = bool(open_hosts) or (
            shard == DEFAULT_SHARD and not _admits_only(shard, StockLimits(), routes)
        )
        if admits_requests_routed_elsewhere or shared_hosts:
            open_shards.append(OpenShard(shard, admits_requests_routed_elsewhere, open_hosts, shared_hosts))
    return open_shards


def _limits_of(aggregates: Sequence[Aggregate], stock: StockSettings) -> StockLimits:
    entries = [entry for aggregate in aggregates for entry in aggregate.metadata.items()]
    tenant_lists = [value for key, value in entries if key.startswith(TENANT_KEY)]
    # Nova 29's filter ignores a key with a suffix, so only the exact key is sure to keep other projects out.
    filters_tenants = TENANT_FILTER in stock.enabled_filters and any(key == TENANT_KEY for key, _ in entries)
    prefilters_tenants = stock.limit_tenants_to_placement_aggregate and stock.placement_aggregate_required_for_tenants
    flavor_lists = [value for key, value in entries if key == FLAVOR_KEY]
    traits = (key.removeprefix("trait:") for key, value in entries if key.startswith("trait:") and value == "required")
    return StockLimits(
        _split(tenant_lists if filters_tenants or prefilters_tenants else ()),
        _split(flavor_lists if FLAVOR_FILTER in stock.enabled_filters else ()),
        frozenset(traits if stock.enable_isolated_aggregate_filtering else ()),
    )


def _split(lists: Iterable[str]) -> frozenset[str]:
    return frozenset(item.strip() for text in lists for item in text.split(","))


def _admits_only(shard: str, limits: StockLimits, routes: Sequence[Route]) -> bool:
    """Return whether every request that the limits admit is routed to the shard."""
    # An empty set stands for any project or flavor.
    projects, flavors = ([{name} for name in names] or [set()] for names in (limits.projects, limits.flavors))
    return all(
        _is_routed_to(shard, {"project": project, "flavor": flavor, "traits": set(limits.required_traits)}, routes)
        for project, flavor in itertools.product(projects, flavors)
    )


def _is_routed_to(shard: str, request_values: dict[str, set[str]], routes: Sequence[Route]) -> bool:
    """Return whether a request is routed to the shard. `request_values` has its known values, by route key.

    A host that requires a trait admits only the flavors and images that ask for that trait, but the aggregates do not
    name those flavors and images. So if the host requires a trait, this function assumes that the request meets every
    flavor or image condition of the routes that lead to the shard.
    """
    has_trait = bool(request_values["traits"])
    may_be_routed_elsewhere = False
    for route in routes:
        unknown_keys = {key for key in route.match if not request_values.get(key)}
        if not all(_matches(request_values[key], route.match[key]) for key in route.match.keys() - unknown_keys):
            # Only the traits that the host requires are known. A request may have more, and so still match the route.
            may_be_routed_elsewhere |= "traits" in route.match and shard not in route.all_shards
        elif shard not in route.all_shards:
            # The route leads elsewhere. If the request's value for a route key is unknown, the match is not certain.
            if not unknown_keys:
                return False
            may_be_routed_elsewhere = True
        elif not route.match:  # This route has no conditions, so it takes every request that reaches it.
            return has_trait or not may_be_routed_elsewhere
        elif not unknown_keys or (has_trait and "project" not in unknown_keys):
            return True
    return shard == DEFAULT_SHARD and (has_trait or not may_be_routed_elsewhere)


def _matches(values: Iterable[str], globs: Sequence[str]) -> bool:
    return any(fnmatchcase(value, glob) for value in values for glob in globs)
