"""Where a request says that it must, or must not, go."""

from shardsched.engine.framework.plugins import Filter
from shardsched.engine.table.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import quoted, suggestion
from shardsched.model.fleet import Node
from shardsched.model.inventory import ZONE_KEY
from shardsched.model.request import Request

# Other requests wait while the nearest name is looked for.
_HOSTS_SUGGESTED_FROM = 1000


class NamedHost(Filter):
    name = "host"
    reads_use = False
    binds_forced = binds_rebuild = binds_shrink = True

    def applies(self, request: Request) -> bool:
        return request.host is not None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.named([request.host or ""])

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        # Another system's users may not be meant to know its hosts' names.
        if request.terms:
            return "none is the requested host"
        names = (node.host for node in hosts.nodes) if len(hosts) <= _HOSTS_SUGGESTED_FROM else ()
        return f"none is named {quoted(request.host)}{suggestion(request.host or '', names)}"


class Excluded(Filter):
    name = "exclude"
    reads_use = False
    binds_forced = binds_rebuild = True

    def applies(self, request: Request) -> bool:
        return bool(request.exclude)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        if request.terms:
            return ~hosts.keyed(_host_in_lower_case, map(str.lower, request.exclude))
        return ~hosts.named(request.exclude)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        if request.change and request.change.host in request.exclude:
            return "the instance is there now, or its build failed there, or its request excludes them"
        return "the request excludes them all"


class Zone(Filter):
    name = "zone"
    reads_use = False

    def applies(self, request: Request) -> bool:
        return request.zone is not None and request.terms is None

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.where_metadata((Zone, request.zone), lambda metadata: request.zone in metadata.get(ZONE_KEY, ()))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        zones = {zone for metadata in hosts.distinct_metadata() for zone in metadata.get(ZONE_KEY, ())}
        hint = "" if request.zone in zones else suggestion(request.zone or "", zones)
        return f"none is in the zone {quoted(request.zone)}{hint}"


class Traits(Filter):
    name = "traits"
    reads_use = False
    binds_forced = True

    def applies(self, request: Request) -> bool:
        return bool(request.traits.required or request.traits.forbidden)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        required, forbidden = frozenset(request.traits.required), frozenset(request.traits.forbidden)
        return hosts.where(
            (Traits, required, forbidden), lambda node: required <= node.traits and forbidden.isdisjoint(node.traits)
        )

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        # Hosts have few distinct sets of traits, however many hosts there are.
        remaining = {hosts.nodes[row].traits for row in left.nonzero()[0].tolist()}
        wanted = [(trait, True) for trait in request.traits.required]
        wanted += [(trait, False) for trait in request.traits.forbidden]
        for trait, present in wanted:
            if not any((trait in traits) == present for traits in remaining):
                return f"none has the trait {trait}" if present else f"all have the forbidden trait {trait}"
        return "none has all the required traits and none of the forbidden ones"


def _host_in_lower_case(node: Node) -> str:
    return node.host.lower()
