"""Builds the shell commands that repair a consumer's allocations. The `openstack` commands need osc-placement."""

import shlex
from collections.abc import Iterable
from typing import Final

from shardsched.adapters.nova.audit.nova_records import ServerRecord
from shardsched.adapters.nova.placement.client import AmountsByProvider

# From microversion 1.28, `set` and `unset` fail if the allocations change concurrently. `delete` has no such check.
_ALLOCATION_COMMAND: Final = ("openstack", "--os-placement-api-version", "1.28", "resource", "provider", "allocation")


def delete_allocations(consumer: str) -> str:
    return shlex.join([*_ALLOCATION_COMMAND, "delete", consumer])


def remove_providers(consumer: str, providers: Iterable[str]) -> str:
    return shlex.join([*_ALLOCATION_COMMAND, "unset", *(f"--provider={uuid}" for uuid in sorted(providers)), consumer])


def set_allocations(server: ServerRecord, allocations: AmountsByProvider) -> str:
    options = [f"--project-id={server.project}", f"--user-id={server.user}"]
    for provider, amounts in sorted(allocations.items()):
        options.append(",".join([f"--allocation=rp={provider}", *(f"{key}={amounts[key]}" for key in sorted(amounts))]))
    return shlex.join([*_ALLOCATION_COMMAND, "set", *options, server.uuid])


def heal_allocations(server: ServerRecord) -> str:
    return shlex.join(["nova-manage", "placement", "heal_allocations", "--instance", server.uuid])
