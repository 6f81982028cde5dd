"""A weigher that prefers the hosts whose measured load is low."""

import math

from shardsched.engine.columns import Vector
from shardsched.engine.plugins.base import Weigher
from shardsched.engine.table.expected_load import NEW_INSTANCE_CPU, allocated_fractions, peak_load
from shardsched.engine.table.host_table import HostTable
from shardsched.model.hosts.fleet import Node, NodeUsage
from shardsched.model.hosts.load import NodeLoad
from shardsched.model.plugins import Option, Rules
from shardsched.model.requests.request import Request


class LoadWeigher(Weigher):
    """Prefers the hosts with the least load. An idle host's raw value is 1.

    A host without a fresh measurement is weighed by the fractions of its CPUs and memory that are allocated.
    """

    reads_load = True
    multiplier_option = "load_weight_multiplier"
    options = (Option(multiplier_option, float, 1.0, "How much a low measured load counts."), NEW_INSTANCE_CPU)

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._new_instance_cpu: float = self.settings[NEW_INSTANCE_CPU.name]

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return hosts.by_load((LoadWeigher, self._new_instance_cpu), self._idleness)

    def _idleness(self, node: Node, usage: NodeUsage, load: NodeLoad | None) -> float:
        used = peak_load(node, usage, load, self._new_instance_cpu) if load else allocated_fractions(node, usage)
        # Combine the CPU and memory fractions as the length of a vector. The busier resource then counts most, but the
        # other still tells two hosts apart.
        return 1 - math.hypot(*used)
