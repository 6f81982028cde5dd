"""The request's `zone`: only hosts in an aggregate with that availability zone pass."""

from shardsched.constraints.base import SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import ALL_FILTER_WAIVERS
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted
from shardsched.model.hosts.fleet import Node
from shardsched.model.hosts.inventory import ZONE_KEY
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request
from shardsched.model.text.phrases import abbreviate


class Zone(SimpleConstraint):
    name = "zone"
    reads_use = False  # The filter does not read resource usage, so its result is cached.
    waived_by = ALL_FILTER_WAIVERS | {Waiver.ZONE}  # A request with any of these waivers skips the rule.

    def applies(self, request: Request) -> bool:
        return request.zone is not None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.where_metadata((Zone, request.zone), lambda metadata: request.zone in metadata.get(ZONE_KEY, ()))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        zones = {zone for metadata in hosts.distinct_metadata() for zone in metadata.get(ZONE_KEY, ())}
        reason = f"none is in the zone {quoted(request.zone)}"
        if request.zone in zones:
            return reason
        # Suggest only a zone that differs in case or punctuation. Zone names often differ by one character, so any
        # other similar name is probably another zone and not a typo.
        requested = _letters_and_digits(request.zone or "")
        if spellings := sorted(zone for zone in zones if _letters_and_digits(zone) == requested):
            return f"{reason}; did you mean {quoted(spellings[0])}?"
        return f"{reason}; the shard has {f'only {abbreviate(sorted(zones))}' if zones else 'no zones'}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        return describe_other_zone(hosts.nodes[row], request)


def describe_other_zone(node: Node, request: Request) -> str:
    zones = " and ".join(map(quoted, sorted(node.metadata.get(ZONE_KEY, ()))))
    return f"it is in {f'the zone {zones}' if zones else 'no zone'}, and the request needs {quoted(request.zone)}"


def _letters_and_digits(zone: str) -> str:
    return "".join(filter(str.isalnum, zone.casefold()))
