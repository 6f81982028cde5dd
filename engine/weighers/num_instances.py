from shardsched.api.plugins import Option
from shardsched.api.request import Request
from shardsched.engine.columns import Vector
from shardsched.engine.plugins import Weigher
from shardsched.engine.table import HostTable


class NumInstancesWeigher(Weigher):
    """The instances that the host holds."""

    multiplier_option = "num_instances_weight_multiplier"
    options = (
        Option(multiplier_option, float, 0.0, "How much a host's instances count. Above 0 stacks, below 0 spreads."),
    )

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        return hosts.instances
