"""A filter that keeps new instances off the hosts whose measured load is high."""

from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.expected_load import MAX_CPU, MAX_MEMORY, NEW_INSTANCE_CPU, current_load
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.hosts.load import NodeLoad
from shardsched.model.plugins import Rules
from shardsched.model.requests.request import Request


class LoadFilter(Filter):
    """Passes the hosts whose CPU and memory load are both below their limits.

    A host without a fresh measurement passes, so that only its allocations limit it.
    """

    options = (MAX_CPU, MAX_MEMORY, NEW_INSTANCE_CPU)
    blocks_only_new_instances = True
    reads_load = True

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._max_cpu, self._max_memory, self._new_instance_cpu = (self.settings[each.name] for each in self.options)
        self._cache_key = (LoadFilter, self._max_cpu, self._max_memory, self._new_instance_cpu)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.by_load(self._cache_key, self._is_overloaded) < 1  # An overloaded host has 1, and the others 0.

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        limits = f"{self._max_cpu:.0%} of its CPUs or {self._max_memory:.0%} of its memory"
        return f"each uses at least {limits}, counting the instances that are too new to be measured"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        node = hosts.nodes[row]
        load = hosts.load_of(node)
        assert load
        cpu, memory = current_load(node, hosts.usage(row), load, self._new_instance_cpu)
        used = f"it uses {cpu:.0%} of its CPUs and {memory:.0%} of its memory, counting recent placements"
        return f"{used}, and the limits are {self._max_cpu:.0%} and {self._max_memory:.0%}"

    def _is_overloaded(self, node: Node, usage: NodeUsage, load: NodeLoad | None) -> bool:
        if load is None:
            return False
        cpu, memory = current_load(node, usage, load, self._new_instance_cpu)
        return bool(cpu >= self._max_cpu or memory >= self._max_memory)
