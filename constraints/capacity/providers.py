"""Limits a request to the nodes whose nested or sharing resource providers in Placement can supply the request."""

from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np

from shardsched.constraints.base import Constraint
from shardsched.engine.columns import Mask
from shardsched.engine.plugins.base import Filter
from shardsched.engine.table.host_table import HostTable
from shardsched.model.plugins import Rules
from shardsched.model.request import Request

_UUID_OF = attrgetter("uuid")


class ProviderSlots(Constraint):
    waived_by = frozenset()

    def applies(self, request: Request) -> bool:
        return request.overrides.provider_slots is not None

    def request_filters(self, hosts: HostTable, request: Request, rules: Rules) -> Sequence[Filter]:
        return [ProviderSlotsFilter(hosts, request.overrides.provider_slots or {})]


class ProviderSlotsFilter(Filter):
    name = "providers"

    def __init__(self, hosts: HostTable, slots_by_uuid: Mapping[str, int]) -> None:
        # A node has one slot for each instance that its providers can supply, according to the adapter.
        # Each instance added to the node since the search began uses one slot.
        rows_by_uuid = hosts.rows_by(_UUID_OF)
        slots = {row: count for uuid, count in slots_by_uuid.items() for row in rows_by_uuid.get(uuid, ())}
        self._max_instances = np.array(hosts.instances)
        self._max_instances[list(slots)] += list(slots.values())

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.instances < self._max_instances

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        overrides = request.overrides
        needs = [f"{amount} {name}" for name, amount in overrides.provider_resources.items()]
        return f"none has providers that can supply {', '.join([*needs, *overrides.provider_traits]) or 'the request'}"
