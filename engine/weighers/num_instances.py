"""A weigher that scores hosts by their number of instances."""

from shardsched.engine.columns import Vector
from shardsched.engine.plugins.base import Weigher
from shardsched.engine.table.host_table import HostTable
from shardsched.model.plugins import Option
from shardsched.model.requests.request import Request


class NumInstancesWeigher(Weigher):
    multiplier_option = "num_instances_weight_multiplier"
    options = (
        Option(
            multiplier_option,
            float,
            0.0,
            "The weight of a host's instance count. Positive values stack instances; negative values spread them.",
        ),
    )

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return hosts.instances
