"""Runs a Driver plugin, which proposes hosts in place of the weighers, and checks each proposal against the filters."""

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
    def __init__(self, driver: Driver, hosts: HostTable, request: Request) -> None:
        self._driver, self._hosts, self._request = driver, hosts, request
        self._fits = np.zeros(0, bool)
        self._names: Iterator[str] | None = None

    def rows(self, fits: Mask, failing_filter: Callable[[Mask], str]) -> list[int]:
        """Return the driver's next proposed row, if any. `failing_filter` names the filter that rejects a proposal."""
        self._fits = fits
        if (host := call_plugin(self._driver, self.propose, returns=str | None)) is None:
            return []
        named = self._hosts.named([host])
        if not (named & fits).any():
            cause = f"does not pass {failing_filter(named)}" if named.any() else "is not in the shard"
            raise PluginFailed(f"the driver {plugin_name(self._driver)} proposed {quoted(host)}, which {cause}")
        return [int((named & fits).argmax())]

    def propose(self) -> str | None:
        if self._names is None:
            self._names = iter(self._driver.propose(self._hosts, self._request, self._allowed))
        return next(self._names, None)

    def _allowed(self) -> Mask:
        return self._fits.copy()

    def as_reject_all_filter(self) -> PrecomputedFilter:
        return PrecomputedFilter(self._driver, np.zeros(len(self._hosts), bool), "the driver proposed none of them")
