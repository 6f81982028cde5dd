"""Writes the `openstack` commands that carry out a drain, for an operator who prefers to run them by hand."""

import shlex
from collections.abc import Iterable, Iterator

from shardsched.adapters.nova.migration.compute_api import MICROVERSION
from shardsched.adapters.nova.migration.start_order import PlannedMigration

_OPENSTACK = ("openstack", "--os-compute-api-version", MICROVERSION)


def drain_commands(hosts: Iterable[str], reason: str, migrations: Iterable[PlannedMigration]) -> Iterator[str]:
    """Yield shell commands that disable the hosts, and then migrate one server at a time."""
    for host in hosts:
        yield _command(
            "compute", "service", "set", "--disable", f"--disable-reason={reason}", "--", host, "nova-compute"
        )
    for planned in migrations:
        migrate = ("server", "migrate", f"--host={planned.destination}", "--wait")
        if planned.is_live:
            yield _command(*migrate, "--live-migration", planned.instance)
        else:
            confirm = _command("server", "migration", "confirm", planned.instance)
            yield f"{_command(*migrate, planned.instance)} && {confirm}"


def _command(*words: str) -> str:
    return shlex.join((*_OPENSTACK, *words))
