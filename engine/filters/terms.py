"""What an adapter's terms say about where a request may go."""

from collections.abc import Mapping

import numpy as np

from shardsched.engine.framework.plugins import Filter
from shardsched.engine.table.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.fleet import CELL_DISABLED, MEMBER_OF, Node
from shardsched.model.overrides import Terms, Within
from shardsched.model.plugins import Rules
from shardsched.model.request import Request

_NO_TERMS = Terms()


def terms_of(request: Request) -> Terms:
    return request.terms or _NO_TERMS


class NamedNodes(Filter):
    name = "host"
    reads_use = False
    binds_forced = binds_rebuild = True

    def applies(self, request: Request) -> bool:
        return bool(terms_of(request).nodes)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.keyed(_name, terms_of(request).nodes)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "none is the requested node"


class InCell(Filter):
    """A request that is bound to a cell stays in it. Any other keeps out of disabled cells."""

    name = "cell"
    reads_use = False
    binds_forced = binds_rebuild = True

    def applies(self, request: Request) -> bool:
        return request.is_external

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        if cell := terms_of(request).cell:
            return hosts.where((InCell, cell), lambda node: node.cell == cell)
        return hosts.where(InCell, lambda node: not node.attributes.get(CELL_DISABLED))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "none is in the instance's cell" if terms_of(request).cell else "each is in a disabled cell"


class CellAnswers(Filter):
    name = "cell database"
    reads_use = False
    binds_forced = binds_rebuild = True

    def applies(self, request: Request) -> bool:
        return bool(terms_of(request).dead_cells)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        dead = terms_of(request).dead_cells
        return hosts.where((CellAnswers, dead), lambda node: node.cell not in dead)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "each is in a cell whose database does not answer, so its state is unknown"


class NotLost(Filter):
    name = "claim"
    reads_use = False
    binds_forced = binds_rebuild = True

    def applies(self, request: Request) -> bool:
        return bool(terms_of(request).lost_nodes)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return ~hosts.keyed(_uuid, terms_of(request).lost_nodes)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return "each has been tried, and could not be claimed"


class InAggregates(Filter):
    """A node that is not mirrored has no aggregate uuids, and its aggregates' names stand in."""

    reads_use = False
    binds_forced = True

    def __init__(self, rules: Rules, within: Within) -> None:
        super().__init__(rules)
        self._within = within

    @property
    def name(self) -> str:
        return self._within.step

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        wanted = frozenset(self._within.aggregates)
        outside = hosts.where(
            (InAggregates, wanted), lambda node: wanted.isdisjoint(node.attributes.get(MEMBER_OF, node.aggregates))
        )
        return outside if self._within.barred else ~outside

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        if self._within.barred:
            return "each is in an aggregate that the request may not use"
        return "none is in an aggregate that the request must use"


class Offered(Filter):
    """Built anew for each search, so that it can tell how many of the request's instances a node has been given."""

    name = "providers"

    def __init__(self, rules: Rules, hosts: HostTable, offers: Mapping[str, int]) -> None:
        super().__init__(rules)
        self._most = np.array(hosts.instances)
        rows_of = hosts.rows_by(_uuid)
        rooms = {row: room for uuid, room in offers.items() for row in rows_of.get(uuid, ())}
        self._most[list(rooms)] += list(rooms.values())

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.instances < self._most

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        terms = terms_of(request)
        needs = [f"{amount} {name}" for name, amount in terms.other_resources.items()] + list(terms.other_traits)
        return f"none has providers that can supply {', '.join(needs) or 'the request'}"


def _name(node: Node) -> str:
    return node.name or node.host


def _uuid(node: Node) -> str:
    return node.uuid
