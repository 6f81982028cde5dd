"""Asks a Driver plugin to propose hosts, and checks each proposal against the filters. A driver replaces weighers."""

from collections.abc import Callable, Iterator

import numpy as np

from shardsched.engine.columns import Mask
from shardsched.engine.framework.pre_filters import PrecomputedFilter
from shardsched.engine.framework.profile import call_plugin, plugin_name
from shardsched.engine.plugins.extension_points import Driver
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import PluginFailed, quoted
from shardsched.model.requests.request import Request


class DriverRun:
    """Takes a driver's proposals for one request, one instance at a time."""

    def __init__(self, driver: Driver, hosts: HostTable, request: Request) -> None:
        self._driver, self._hosts, self._request = driver, hosts, request
        self._fits = np.zeros(0, bool)
        self._names: Iterator[str] | None = None

    def next_rows(self, fits: Mask, failing_filter: Callable[[Mask], str]) -> list[int]:
        """Return `[row]` for the host that the driver proposes next, or `[]` if the driver has no more proposals.

        `fits` has the nodes that pass the filters. If the proposed host is not among them, this raises PluginFailed,
        and `failing_filter` supplies the filter's name for the message.
        """
        self._fits = fits
        if (host := call_plugin(self._driver, self.propose, returns=str | None)) is None:
            return []
        proposed_nodes = self._hosts.named([host])
        if not (proposed_nodes & fits).any():
            cause = f"does not pass {failing_filter(proposed_nodes)}" if proposed_nodes.any() else "is not in the shard"
            raise PluginFailed(f"the driver {plugin_name(self._driver)} proposed {quoted(host)}, which {cause}")
        return [int((proposed_nodes & fits).argmax())]

    def propose(self) -> str | None:
        if self._names is None:
            self._names = iter(self._driver.propose(self._hosts, self._request, self._allowed))
        return next(self._names, None)

    def _allowed(self) -> Mask:
        return self._fits.copy()

    def as_reject_all_filter(self) -> PrecomputedFilter:
        """Return a filter that rejects every host, so that a refusal can say that the driver proposed none."""
        return PrecomputedFilter(self._driver, np.zeros(len(self._hosts), bool), "the driver proposed none of them")
