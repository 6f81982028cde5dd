from shardsched.engine import HostTable, Vector, Weigher
from shardsched.engine.filters.terms import terms_of
from shardsched.model.plugins import Option
from shardsched.model.request import Request


class CrossCellWeigher(Weigher):
    """For a move that may leave its cell, prefers the hosts of that cell."""

    multiplier_option = "cross_cell_move_weight_multiplier"
    options = (Option(multiplier_option, float, 1_000_000.0, "How strongly a move prefers to stay in its cell."),)

    def applies(self, request: Request) -> bool:
        return terms_of(request).preferred_cell is not None

    def weigh(self, hosts: HostTable, request: Request) -> Vector:
        cell = terms_of(request).preferred_cell
        return hosts.column((CrossCellWeigher, cell), lambda node: 1 if node.cell == cell else -1)
