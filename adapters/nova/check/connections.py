"""Checks the connections to Nova's databases, Placement and Neutron for the command `config check`."""

from collections.abc import Callable
from contextlib import closing

from shardsched.adapters.nova.auth import keystone
from shardsched.adapters.nova.databases.nova_databases import NovaDatabases
from shardsched.adapters.nova.placement.client import PlacementClient
from shardsched.conf.parsing.problems import Problem
from shardsched.conf.settings import NovaSettings
from shardsched.model.errors import SchedulerError, Unreachable


def check_connections(settings: NovaSettings) -> list[Problem]:
    """Run read-only checks, and return the problems found.

    An unreachable service is only a warning, because the command may run on a machine without access to the cloud.
    """
    problems: list[Problem] = []

    def check_databases() -> None:
        with closing(NovaDatabases(settings)) as databases:
            warnings = [*databases.check_schemas(), *databases.check_cells()]
        problems.extend(Problem("Nova", None, warning, is_error=False) for warning in warnings)

    checks: list[Callable[[], object]] = [check_databases, lambda: PlacementClient(settings.placement).check()]
    if settings.requests.query_placement_for_routed_network_aggregates:
        checks.append(
            lambda: keystone.check_endpoint("neutron", keystone.connect("neutron", "network", settings.neutron))
        )
    for check in checks:
        try:
            check()
        except SchedulerError as error:
            problems.append(Problem("Nova", None, str(error), is_error=not isinstance(error, Unreachable)))
    return problems
