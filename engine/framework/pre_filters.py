"""Runs the PreFilter plugins, and wraps each result as a filter."""

from collections.abc import Iterator, Sequence

import numpy as np

from shardsched.engine.columns import Mask
from shardsched.engine.framework.profile import applicable_plugins, call_plugin, plugin_name
from shardsched.engine.plugins.base import Filter
from shardsched.engine.plugins.extension_points import PreFilter, Reject
from shardsched.engine.table.host_table import HostTable
from shardsched.model.requests.request import Request


class PrecomputedFilter(Filter):
    """A filter that only returns what a plugin has already supplied: the passing nodes and the reason for a refusal."""

    name = ""  # Each filter is named after its plugin.

    def __init__(self, plugin: object, mask: Mask, reason: str) -> None:
        self.name, self._mask, self._reason = plugin_name(plugin), mask, reason

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return self._mask

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return self._reason


def run_pre_filters(pre_filters: Sequence[PreFilter], hosts: HostTable, request: Request) -> Iterator[Filter]:
    for plugin in applicable_plugins(pre_filters, request):
        result = call_plugin(plugin, plugin.pre_filter, hosts, request, returns=np.ndarray | Reject | None)
        if isinstance(result, Reject):
            yield PrecomputedFilter(plugin, np.zeros(len(hosts), bool), result.reason)
            return
        if result is not None:
            yield PrecomputedFilter(plugin, result, "none is among the hosts that the plugin selected")
