"""The request's `zone`: only hosts in an aggregate with that availability zone pass."""

from shardsched.constraints.base import SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import ALL_FILTER_WAIVERS
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted, suggestion
from shardsched.model.inventory import ZONE_KEY
from shardsched.model.overrides import Waiver
from shardsched.model.request import Request


class Zone(SimpleConstraint):
    name = "zone"
    reads_use = False
    waived_by = ALL_FILTER_WAIVERS | {Waiver.ZONE}

    def applies(self, request: Request) -> bool:
        return request.zone is not None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.where_metadata((Zone, request.zone), lambda metadata: request.zone in metadata.get(ZONE_KEY, ()))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        zones = {zone for metadata in hosts.distinct_metadata() for zone in metadata.get(ZONE_KEY, ())}
        hint = "" if request.zone in zones else suggestion(request.zone or "", zones)
        return f"none is in the zone {quoted(request.zone)}{hint}"
