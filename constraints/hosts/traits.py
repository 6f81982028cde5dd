"""The request's `traits`: a host must have all the required traits and none of the forbidden ones."""

from shardsched.constraints.base import SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.overrides import Waiver
from shardsched.model.request import Request


class RequiredTraits(SimpleConstraint):
    name = "traits"
    reads_use = False
    waived_by = frozenset({Waiver.REBUILD, Waiver.SHRINK})

    def applies(self, request: Request) -> bool:
        return bool(request.traits.required or request.traits.forbidden)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        required, forbidden = frozenset(request.traits.required), frozenset(request.traits.forbidden)
        key = RequiredTraits, required, forbidden
        return hosts.where(key, lambda node: required <= node.traits and forbidden.isdisjoint(node.traits))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        # Check the distinct sets of traits instead of every host, because even a large fleet has few such sets.
        trait_sets = {hosts.nodes[row].traits for row in left.nonzero()[0].tolist()}
        for trait in request.traits.required:
            if not any(trait in traits for traits in trait_sets):
                return f"none has the trait {trait}"
        for trait in request.traits.forbidden:
            if all(trait in traits for traits in trait_sets):
                return f"all have the forbidden trait {trait}"
        return "each host lacks a required trait or has a forbidden one"
