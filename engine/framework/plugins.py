"""The base classes of plugins. A filter says which hosts may take an instance, and a weigher which are best."""

from collections.abc import Sequence
from typing import ClassVar

from shardsched.engine.table.aggregate_metadata import smallest_number
from shardsched.engine.table.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.plugins import Option, Rules
from shardsched.model.request import Request


class Plugin:
    options: ClassVar[tuple[Option, ...]] = ()
    metrics: Sequence[object] = ()
    """Prometheus collectors, which the router exports."""

    def __init__(self, rules: Rules) -> None:
        self.settings = rules.options

    @property
    def name(self) -> str:
        """What funnels, explanations and errors call it."""
        return type(self).__name__

    def applies(self, request: Request) -> bool:
        """False skips the plugin for every request that differs from this one only in `id` and `instances`."""
        return True

    def applies_in(self, hosts: HostTable, request: Request) -> bool:
        """The same, for a filter or weigher that must look at the table's facts to tell."""
        return self.applies(request)


class Filter(Plugin):
    reads_use: ClassVar[bool] = True
    """False promises that `passes` reads only the nodes' facts, and not `id` or `instances`, so it can be cached."""

    binds_forced: ClassVar[bool] = False
    binds_rebuild: ClassVar[bool] = False
    """Whether it applies when Nova forces a host, and when Nova rebuilds an instance where it is."""

    binds_shrink: ClassVar[bool] = False
    """Whether it applies to a resize in place that asks for nothing more."""

    def reads_use_for(self, request: Request) -> bool:
        """For a filter that reads use only for some requests."""
        return self.reads_use

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        """True for each node that may take one more instance."""
        raise NotImplementedError

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Why none of the nodes in `left` passed."""
        return "none passes this filter"

    def instance_limit(self, hosts: HostTable) -> Vector | None:
        """The most instances that `passes` lets each node hold. The claim rechecks it, so workers cannot race past."""
        return None


class Weigher(Plugin):
    multiplier_option: ClassVar[str | None] = None
    """The one of `options` that is the multiplier. Aggregate metadata of that name overrides it, host by host."""

    floor: ClassVar[float | None] = None
    """The raw value that scores 0, with lower ones raised to it. By default, the lowest among the hosts that passed."""

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        """A finite number for each node. Higher is better."""
        raise NotImplementedError

    def multiplier(self, hosts: HostTable) -> float | Vector:
        if self.multiplier_option is None:
            return 1.0
        return smallest_number(hosts, self.multiplier_option, self.settings[self.multiplier_option])
