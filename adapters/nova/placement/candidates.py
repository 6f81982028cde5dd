"""Placement's allocation candidates, for requests that nested or sharing providers may serve."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, Final

from shardsched.adapters.nova.rpc.objects import PciRequest
from shardsched.model.numa.guest import DeviceProviders

VERSION: Final = "1.36"
"""The microversion of the query, and of the allocation requests that come of it."""

AllocationRequest = Mapping[str, Any]
_Taken = Counter[tuple[str, str]]


class Candidates:
    """Answers to GET /allocation_candidates, by compute node. Those of the first answer are preferred."""

    def __init__(self, bodies: Sequence[Mapping[str, Any]], devices: Sequence[PciRequest] = ()) -> None:
        self._devices = devices
        self._providers = {uuid: provider for body in bodies for uuid, provider in body["provider_summaries"].items()}
        self._by_node: dict[str, list[AllocationRequest]] = {}
        nodes = {
            uuid
            for uuid, provider in self._providers.items()
            if not provider.get("parent_provider_uuid") and "MISC_SHARES_VIA_AGGREGATE" not in provider["traits"]
        }
        for candidate in (candidate for body in bodies for candidate in body["allocation_requests"]):
            for uuid in nodes.intersection(candidate["allocations"]):
                self._by_node.setdefault(uuid, []).append(candidate)

    def offers(self, instances: int) -> dict[str, int]:
        """How many of the instances each node could take, if it were the only one to take any."""
        if instances == 1:
            return dict.fromkeys(self._by_node, 1)
        return {node: self._room(node, instances) for node in self._by_node}

    def device_offers(self) -> dict[str, tuple[DeviceProviders, ...]] | None:
        """Each node's different ways to supply the PCI devices. None unless Placement tracks some of them."""
        if not any(any(self._suppliers(some[0])) for some in self._by_node.values()):
            return None
        return {node: tuple(dict.fromkeys(map(self._suppliers, some))) for node, some in self._by_node.items()}

    def allocations(self, nodes: Iterable[str], suppliers: Iterable[DeviceProviders] = ()) -> list[AllocationRequest]:
        """One for an instance on each node in turn, keeping off the devices that those before it used up.

        `suppliers` has, for each, the one of the `device_offers` that suits its guest.
        """
        taken: _Taken = Counter()
        # Nodes can use up a pool that they share. Placement then refuses the claim, as it would have anyway.
        return [
            self._take(node, taken, wanted) or self._take(node, taken) or self._by_node[node][0]
            for node, wanted in zip(nodes, chain(suppliers, repeat(())), strict=False)
        ]

    def _suppliers(self, candidate: AllocationRequest) -> DeviceProviders:
        """nova-api makes a request group for each device of an alias, and begins its name with the request's id."""

        def of(device: PciRequest) -> tuple[str, ...]:
            groups = candidate["mappings"].items() if device.alias_name and device.request_id else ()
            return tuple(sorted(uuids[0] for name, uuids in groups if name.startswith(device.request_id)))

        return tuple(map(of, self._devices))

    def _room(self, node: str, most: int) -> int:
        taken: _Taken = Counter()
        return next((count for count in range(most) if not self._take(node, taken)), most)

    def _take(self, node: str, taken: _Taken, suppliers: DeviceProviders = ()) -> AllocationRequest | None:
        for candidate in self._by_node[node]:
            if suppliers and self._suppliers(candidate) != suppliers:
                continue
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
