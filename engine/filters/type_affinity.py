"""A filter for the aggregate key `instance_type`. A host with that key takes only the flavors that the key lists."""

from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.aggregate_metadata import describe_metadata, metadata_values
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.requests.request import Request

_KEY = "instance_type"


class AggregateTypeAffinityFilter(Filter):
    reads_use = False  # The filter does not read resource usage, so its result is cached.

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        flavor = request.flavor.name
        cache_key = AggregateTypeAffinityFilter, flavor
        return hosts.where_metadata(
            cache_key, lambda metadata: _KEY not in metadata or flavor in metadata_values(metadata, _KEY)
        )

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return f"none has {_KEY} metadata that allows {_describe_flavor(request)}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        flavors = describe_metadata(hosts.nodes[row].metadata, _KEY)
        return f"its aggregates have {flavors}, which does not allow {_describe_flavor(request)}"


def _describe_flavor(request: Request) -> str:
    return f"the flavor {quoted(request.flavor.name)}" if request.flavor.name else "a request with no flavor"
