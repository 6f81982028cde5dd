"""A filter that restricts a host whose aggregates have an `instance_type` key to the flavors that the key lists."""

from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.aggregate_metadata import metadata_values
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.request import Request

_KEY = "instance_type"


class AggregateTypeAffinityFilter(Filter):
    reads_use = False

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        flavor = request.flavor.name
        key = AggregateTypeAffinityFilter, flavor
        return hosts.where_metadata(key, lambda values: _KEY not in values or flavor in metadata_values(values, _KEY))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        flavor = f"the flavor {quoted(request.flavor.name)}" if request.flavor.name else "a request with no flavor"
        return f"none has {_KEY} metadata that allows {flavor}"
