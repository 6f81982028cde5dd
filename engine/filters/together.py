"""Steps for the first of several instances that must keep together, since its host or domain binds the rest."""

import functools
from collections.abc import Sequence

import numpy as np

from shardsched.engine.filters.fit import RoomTogether, room_for
from shardsched.engine.filters.neighbours import companions, fellows
from shardsched.engine.framework.plugins import Filter
from shardsched.engine.table.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.fleet import Node
from shardsched.model.plugins import Rules
from shardsched.model.request import HOST, Request


def first_steps_for(hosts: HostTable, request: Request, rules: Rules, limits: Sequence[Vector]) -> list[Filter]:
    steps: list[Filter] = [RoomTogether(rules, limits)] if request.group and request.group.binds_host else []
    return steps + [RoomInDomain(rules, limits, over, name) for over, name in _begun(hosts, request).items()]


class RoomInDomain(Filter):
    def __init__(self, rules: Rules, instance_limits: Sequence[Vector], over: str, name: str) -> None:
        super().__init__(rules)
        self._instance_limits, self._over, self._name = instance_limits, over, name

    @property
    def name(self) -> str:
        return self._name

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return self._room(hosts, request) >= len(request.instances)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        most, wanted = int(self._room(hosts, request)[left].max()), len(request.instances)
        return f"affinity needs all {wanted} instances in one {self._over}, and the most that fit is {most}"

    def _room(self, hosts: HostTable, request: Request) -> Vector:
        codes, room = hosts.domains.codes(self._over), room_for(hosts, request, self._instance_limits)
        return np.bincount(codes, room).astype(np.float64).take(codes)


class NotGivenUp(Filter):
    """Leaves out the hosts, or the domains, in which the request was begun and could not be finished."""

    name = "group"

    def __init__(self, rules: Rules, first_picks: Sequence[Node]) -> None:
        super().__init__(rules)
        self._first_picks = first_picks

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        binding = [HOST] if request.group and request.group.binds_host else list(_begun(hosts, request))
        columns = [hosts.domains.codes(over) for over in binding]
        left = np.ones(len(hosts), bool)
        for row in map(hosts.row_of, self._first_picks):
            left &= functools.reduce(np.logical_or, (codes != codes[row] for codes in columns))
        return left


def _begun(hosts: HostTable, request: Request) -> dict[str, str]:
    """The labels over which the request would be the first of a set, each with its step's name."""
    sets = [(company, "affinity") for company in companions(hosts, request)]
    if request.group and request.group.binds_domain and request.group.policy == "affinity":
        sets += [(company, "group") for company in fellows(hosts, request)]
    return {company.over: name for company, name in sets if company.may_begin(request)}
