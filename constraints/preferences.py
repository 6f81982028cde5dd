"""The base class of the weighers for a request's preferences. They run whatever `weight_classes` lists."""

from shardsched.engine.columns import Vector
from shardsched.engine.plugins.base import Weigher
from shardsched.engine.table.aggregate_metadata import smallest_number
from shardsched.engine.table.host_table import HostTable


class PreferenceWeigher(Weigher):
    def multiplier(self, hosts: HostTable) -> float | Vector:
        [option] = self.options
        return smallest_number(hosts, option.name, self.settings.get(option.name, option.default))
