"""Placement's allocation candidates, for requests that nested or sharing providers may serve."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Final

VERSION: Final = "1.36"
"""The microversion of the query, and of the allocation requests that come of it."""

AllocationRequest = Mapping[str, Any]
_Taken = Counter[tuple[str, str]]


class Candidates:
    """The answer to GET /allocation_candidates, by compute node."""

    def __init__(self, body: Mapping[str, Any]) -> None:
        self._providers: Mapping[str, Any] = body["provider_summaries"]
        self._by_node: dict[str, list[AllocationRequest]] = {}
        nodes = {
            uuid
            for uuid, provider in self._providers.items()
            if not provider.get("parent_provider_uuid") and "MISC_SHARES_VIA_AGGREGATE" not in provider["traits"]
        }
        for candidate in body["allocation_requests"]:
            for uuid in nodes.intersection(candidate["allocations"]):
                self._by_node.setdefault(uuid, []).append(candidate)

    def offers(self, instances: int) -> dict[str, int]:
        """How many of the instances each node could take, if it were the only one to take any."""
        if instances == 1:
            return dict.fromkeys(self._by_node, 1)
        return {node: self._room(node, instances) for node in self._by_node}

    def allocations(self, nodes: Iterable[str]) -> list[AllocationRequest]:
        """One for an instance on each node in turn, keeping off the devices that those before it used up."""
        taken: _Taken = Counter()
        # Nodes can use up a pool that they share. Placement then refuses the claim, as it would have anyway.
        return [self._take(node, taken) or self._by_node[node][0] for node in nodes]

    def _room(self, node: str, most: int) -> int:
        taken: _Taken = Counter()
        return next((count for count in range(most) if not self._take(node, taken)), most)

    def _take(self, node: str, taken: _Taken) -> AllocationRequest | None:
        for candidate in self._by_node[node]:
            needs = {
                (provider, name): amount
                for provider, share in candidate["allocations"].items()
                for name, amount in share["resources"].items()
            }
            if all(taken[key] + amount <= self._free(*key) for key, amount in needs.items()):
                taken.update(needs)
                return candidate
        return None

    def _free(self, provider: str, resource_class: str) -> int:
        stock = self._providers[provider]["resources"][resource_class]
        return int(stock["capacity"] - stock["used"])
