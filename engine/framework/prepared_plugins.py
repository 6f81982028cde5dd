"""Builds and caches the filters, the scorer and the NUMA fitter for each request shape.

Requests have the same shape if they differ only in `id` and `instances`.
"""

from typing import NamedTuple

from shardsched.engine.filters.guest_numa import NUMATopologyFilter
from shardsched.engine.framework.filter_chain import FilterChain
from shardsched.engine.framework.numa_fitter import NumaFitter
from shardsched.engine.framework.profile import Framework
from shardsched.engine.framework.shape_key import shape_key
from shardsched.engine.plugins.stopwatch import Stopwatch
from shardsched.engine.scoring.scorer import ScoreCaches, Scorer
from shardsched.engine.table.host_table import HostTable
from shardsched.model.requests.request import Request


class PreparedPlugins(NamedTuple):
    """A profile's filters and weighers, set up for all requests that differ only in their ids and instance names."""

    filters: FilterChain
    scorer: Scorer
    images: tuple[str, ...]  # The request's images whose sizes the shard knows.
    fitter: NumaFitter


class PreparedPluginsCache:
    """Builds one profile's PreparedPlugins for each request shape, and reuses them until a host's attributes change."""

    def __init__(self, hosts: HostTable, framework: Framework, stopwatch: Stopwatch | None) -> None:
        self._hosts, self._framework, self._stopwatch = hosts, framework, stopwatch
        self._score_caches = ScoreCaches()
        self._attributes_version = hosts.attributes_version
        self._last_prepared: tuple[Request, PreparedPlugins] | None = None

    def get(self, request: Request) -> PreparedPlugins:
        hosts = self._hosts
        if self._attributes_version != hosts.attributes_version:
            self._attributes_version = hosts.attributes_version
            self._score_caches, self._last_prepared = ScoreCaches(), None
        if self._last_prepared and self._last_prepared[0] is request:
            return self._last_prepared[1]
        change = request.change
        in_place = (change.only_shrinks, *change.growth) if change and change.is_in_place else None
        unrouted_shard = request.overrides.unrouted_shard
        # The key includes the order of the resources, because their filters run and are reported in that order.
        key = (self, shape_key(request, self._framework), unrouted_shard, in_place, *request.resources)
        prepared: PreparedPlugins = hosts.shape_cache.get(key, lambda: self._build(request))
        self._last_prepared = request, prepared
        return prepared

    def _build(self, request: Request) -> PreparedPlugins:
        hosts, framework = self._hosts, self._framework
        filters = framework.constraints.filters(hosts, request, framework.rules, framework.filters)
        has_numa_filter = any(isinstance(step, NUMATopologyFilter) for step in filters)
        return PreparedPlugins(
            FilterChain(hosts, request, filters, self._stopwatch),
            Scorer(hosts, request, framework.weighers, self._score_caches, self._stopwatch),
            hosts.images.known_names(request),
            NumaFitter(hosts, request, framework.rules.pool_sizes, applies_allocation_ratios=has_numa_filter),
        )
