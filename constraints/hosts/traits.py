"""The request's `traits`: a host must have all the required traits and none of the forbidden ones."""

from shardsched.constraints.base import SimpleConstraint
from shardsched.engine.columns import Mask
from shardsched.engine.table.host_table import HostTable
from shardsched.model.requests.overrides import Waiver
from shardsched.model.requests.request import Request


class RequiredTraits(SimpleConstraint):
    name = "traits"
    reads_use = False  # The filter does not read resource usage, so its result is cached.
    waived_by = frozenset({Waiver.REBUILD, Waiver.SHRINK})  # These kinds of request skip the rule.

    def applies(self, request: Request) -> bool:
        return bool(request.traits.required or request.traits.forbidden)

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        required, forbidden = frozenset(request.traits.required), frozenset(request.traits.forbidden)
        cache_key = RequiredTraits, required, forbidden
        return hosts.where(cache_key, lambda node: required <= node.traits and forbidden.isdisjoint(node.traits))

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        """Say why the hosts in `left`, which passed the earlier filters, all fail."""
        # Check the distinct sets of traits instead of every host, because even a large fleet has few such sets.
        trait_sets = {hosts.nodes[row].traits for row in left.nonzero()[0].tolist()}
        required, forbidden = request.traits.required, request.traits.forbidden
        if missing := [trait for trait in required if not any(trait in traits for traits in trait_sets)]:
            return f"none has {_name_traits(missing, 'or')}"
        if unwanted := [trait for trait in forbidden if all(trait in traits for traits in trait_sets)]:
            return f"all have {_name_traits(unwanted, 'and', 'forbidden ')}"
        missing = [trait for trait in required if any(trait not in traits for traits in trait_sets)]
        unwanted = [trait for trait in forbidden if any(trait in traits for traits in trait_sets)]
        return f"each {_describe(missing, unwanted, 'or')}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        traits = hosts.nodes[row].traits
        missing = [trait for trait in request.traits.required if trait not in traits]
        return f"it {_describe(missing, [trait for trait in request.traits.forbidden if trait in traits], 'and')}"


def _describe(missing: list[str], forbidden: list[str], conjunction: str) -> str:
    clauses = [f"lacks {_name_traits(missing, conjunction)}"] if missing else []
    clauses += [f"has {_name_traits(forbidden, conjunction, 'forbidden ')}"] if forbidden else []
    return f", {conjunction} ".join(clauses)


def _name_traits(traits: list[str], conjunction: str, adjective: str = "") -> str:
    plural = "s" if len(traits) > 1 and conjunction == "and" else ""
    return f"the {adjective}trait{plural} {f' {conjunction} '.join(traits)}"
