"""The base classes of plugins. A filter says which hosts may take an instance, and a weigher says which are best."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.table.aggregate_metadata import smallest_number
from shardsched.engine.table.host_table import HostTable
from shardsched.model.plugins import Option, Rules
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request

# A waiver is a request's reason to skip rules. By default, a filter is skipped if the request has any of these.
ALL_FILTER_WAIVERS = frozenset({Waiver.FORCED_HOST, Waiver.REBUILD, Waiver.SHRINK})
# A rebuild changes the image, so the filters that read the image still run.
IMAGE_FILTER_WAIVERS = ALL_FILTER_WAIVERS - {Waiver.REBUILD}


class Plugin:
    """The base class of every plugin. `options` declares its settings, and `settings` has their values by name."""

    options: ClassVar[tuple[Option, ...]] = ()
    metrics: Sequence[object] = ()
    """Prometheus collectors, which the router exports."""

    reads_load: ClassVar[bool] = False
    """True if the filter or weigher reads measured load. A worker fetches the load only for such a plugin."""

    def __init__(self, rules: Rules) -> None:
        self.settings = rules.options

    @property
    def name(self) -> str:
        """The plugin's name in refusals, explanations and errors."""
        return type(self).__name__

    def applies(self, request: Request) -> bool:
        """Return False to skip the plugin. The answer must not depend on the request's `id` or `instances`."""
        return True

    def applies_to_hosts(self, hosts: HostTable, request: Request) -> bool:
        """Like `applies`, for a filter or weigher that needs the hosts' attributes to tell whether it applies."""
        return self.applies(request)


class Filter(Plugin):
    reads_use: ClassVar[bool] = True
    """True if `passes` reads the hosts' resource usage.

    If this is False, the result of `passes` is cached. `passes` must then read none of these: the usage, the request's
    `id` and the request's `instances`.
    """

    waived_by: frozenset[Waiver] = ALL_FILTER_WAIVERS
    """The filter is skipped for a request that has one of these waivers."""
    blocks_only_new_instances: bool = False
    """True if the filter blocks only new instances. A node that fails the filter may then keep its existing ones."""
    is_count_based: ClassVar[bool] = False
    """True if `passes` depends only on free amounts and `instance_limit`.

    The number of instances that fit on a node can then be calculated without placing them.
    """
    is_constraint: ClassVar[bool] = False
    """True if the filter always runs, so that listing it in `enabled_filters` changes nothing."""
    requires_specific_hosts: ClassVar[bool] = False
    """True if the filter passes only hosts that the request singles out, as affinity does.

    If a later filter then removes those hosts, the refusal gives the reasons of both filters.
    """

    def reads_use_for(self, request: Request) -> bool:
        """Override this in a filter that reads usage only for some requests."""
        return self.reads_use

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        """Return True for each node that may take one more instance."""
        raise NotImplementedError

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the nodes in `left`, which passed the earlier filters, fail this one. The text goes in a refusal."""
        return "none passes this filter"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        """Say why one node fails, quoting that node's values. `explain --host` prints the text."""
        if type(self).reason is Filter.reason:
            return "it does not pass this filter, which gives no reason"
        return self.reason(hosts, request, np.arange(len(hosts)) == row)

    def instance_limit(self, hosts: HostTable) -> Vector | None:
        """Return the per-node instance limit that `passes` enforces.

        The limit is checked again when a claim is committed, because another worker may have filled the node meanwhile.
        """
        return None


class Weigher(Plugin):
    multiplier_option: ClassVar[str | None] = None
    """The name of the multiplier's option. Aggregate metadata with the same name overrides the option per host."""

    minval: ClassVar[float | None] = None
    """The raw value at or below which a host scores 0. The default is the lowest value among the hosts that passed."""

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        """Return a finite number for each node. Higher is better."""
        raise NotImplementedError

    def multiplier(self, hosts: HostTable) -> float | Vector:
        if self.multiplier_option is None:
            return 1.0
        return smallest_number(hosts, self.multiplier_option, self.settings[self.multiplier_option])
