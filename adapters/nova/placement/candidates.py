"""Indexes Placement's allocation candidates, for requests that may use nested or sharing resource providers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

from shardsched.adapters.nova.objects.request_spec import PciRequest
from shardsched.model.numa.guest import DeviceProviders

AllocationRequest = Mapping[str, Any]
_ProviderUsage = Counter[tuple[str, str]]


class Candidates:
    """Responses to GET /allocation_candidates, grouped by compute node. Earlier responses are preferred."""

    def __init__(self, bodies: Sequence[Mapping[str, Any]], devices: Sequence[PciRequest]) -> None:
        self._devices = devices
        self._providers = {uuid: provider for body in bodies for uuid, provider in body["provider_summaries"].items()}
        self._by_node: dict[str, list[AllocationRequest]] = {}
        roots = {uuid: summary for uuid, summary in self._providers.items() if not summary.get("parent_provider_uuid")}
        nodes = {uuid for uuid, root in roots.items() if "MISC_SHARES_VIA_AGGREGATE" not in root["traits"]}
        for candidate in (candidate for body in bodies for candidate in body["allocation_requests"]):
            for uuid in nodes.intersection(candidate["allocations"]):
                self._by_node.setdefault(uuid, []).append(candidate)

    def slots_by_node(self, instances: int) -> dict[str, int]:
        """Return how many of the instances fit on each node, considering each node separately."""
        if instances == 1:
            return dict.fromkeys(self._by_node, 1)
        return {node: self._count_fitting(node, instances) for node in self._by_node}

    def device_choices(self) -> dict[str, tuple[DeviceProviders, ...]] | None:
        """Return each node's distinct choices of PCI device providers, or None if no device is in Placement."""
        if not any(any(self._device_providers(candidates[0])) for candidates in self._by_node.values()):
            return None
        return {node: tuple(dict.fromkeys(map(self._device_providers, self._by_node[node]))) for node in self._by_node}

    def allocations(self, nodes: Iterable[str], device_providers: Iterable[DeviceProviders]) -> list[AllocationRequest]:
        """Choose an allocation request for one instance on each node in turn, avoiding providers that are used up.

        `device_providers` gives, for each instance, the entry of `device_choices` that suits its NUMA cells.
        """
        used: _ProviderUsage = Counter()
        # Several nodes can exhaust a provider that they share. Placement then rejects the write, as it would for Nova.
        return [
            self._consume(node, used, providers) or self._consume(node, used) or self._by_node[node][0]
            for node, providers in zip(nodes, chain(device_providers, repeat(())), strict=False)
        ]

    def _device_providers(self, candidate: AllocationRequest) -> DeviceProviders:
        """Return each PCI request's providers. nova-api names an alias's request groups after the PCI request's id."""

        def providers_of(device: PciRequest) -> tuple[str, ...]:
            groups = candidate["mappings"].items() if device.alias_name and device.request_id else ()
            return tuple(sorted(uuids[0] for name, uuids in groups if name.startswith(device.request_id)))

        return tuple(map(providers_of, self._devices))

    def _count_fitting(self, node: str, limit: int) -> int:
        used: _ProviderUsage = Counter()
        return next((count for count in range(limit) if not self._consume(node, used)), limit)

    def _consume(self, node: str, used: _ProviderUsage, providers: DeviceProviders = ()) -> AllocationRequest | None:
        for candidate in self._by_node[node]:
            if providers and self._device_providers(candidate) != providers:
                continue
            amounts = {
                (provider, name): amount
                for provider, allocation in candidate["allocations"].items()
                for name, amount in allocation["resources"].items()
            }
            if all(used[key] + amount <= self._free_capacity(*key) for key, amount in amounts.items()):
                used.update(amounts)
                return candidate
        return None

    def _free_capacity(self, provider: str, resource_class: str) -> int:
        inventory = self._providers[provider]["resources"][resource_class]
        return int(inventory["capacity"] - inventory["used"])
