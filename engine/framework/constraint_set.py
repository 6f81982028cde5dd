"""The interface through which the engine runs the constraints. `constraints.registry` implements it."""

from collections.abc import Sequence
from typing import Protocol

from shardsched.engine.plugins.base import Filter, Weigher
from shardsched.engine.table.host_table import HostTable
from shardsched.model.fleet import Plan
from shardsched.model.plugins import Rules
from shardsched.model.request import Request


class ConstraintSet(Protocol):
    weighers: Sequence[type[Weigher]]

    def prepare(self, hosts: HostTable, request: Request) -> None: ...

    def filters(self, hosts: HostTable, request: Request, rules: Rules, optional: Sequence[Filter]) -> list[Filter]: ...

    def request_filters(self, hosts: HostTable, request: Request, rules: Rules) -> list[Filter]: ...

    def colocations(self, hosts: HostTable, request: Request) -> dict[str, str]: ...

    def add_to_plan(self, hosts: HostTable, plan: Plan) -> Plan: ...
