"""The weigher that prefers the hosts in an instance's current cell, for a move that may leave that cell."""

from shardsched.adapters.nova.request_spec.translation import PREFERRED_CELL
from shardsched.engine import HostTable, Vector, Weigher
from shardsched.model.plugins import Option
from shardsched.model.requests.request import Request


class CrossCellWeigher(Weigher):
    multiplier_option = "cross_cell_move_weight_multiplier"
    options = (Option(multiplier_option, float, 1_000_000.0, "How strongly a move prefers to stay in its cell."),)

    def applies(self, request: Request) -> bool:
        return PREFERRED_CELL in request.overrides.plugin_data

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        [cell] = request.overrides.plugin_data[PREFERRED_CELL]
        return hosts.column((CrossCellWeigher, cell), lambda node: 1 if node.cell == cell else -1)
