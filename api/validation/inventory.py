"""Validates inventories, whether they come from a file or over RPC."""

import math
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from shardsched.api.validation.coerce import coerce, parse_json_value
from shardsched.api.validation.images import validate_and_normalize_images
from shardsched.api.validation.load import check_sample
from shardsched.api.validation.requests import check_names, check_unique, parse_stored_request
from shardsched.api.validation.topology import (
    check_range,
    check_topology,
)
from shardsched.constraints.hosts.taints import check_taints
from shardsched.model import limits
from shardsched.model.errors import InvalidInput, Path, quoted
from shardsched.model.hosts.daemon_sets import request_for
from shardsched.model.hosts.inventory import SHARD_KEY, ZONE_KEY, Aggregate, DaemonSet, Host, Inventory
from shardsched.model.resources import Resource
from shardsched.model.text.names import check_count, check_name

_SHARD_NAME = re.compile(r"[a-z0-9_-]+")


def parse_inventory(raw: object, *, from_yaml: bool = False) -> Inventory:
    """Validate an inventory. The ledger (the scheduler's database) checks later that the aggregates' hosts exist."""
    inventory = coerce(_expand_totals(raw), Inventory, from_yaml=from_yaml)
    check_unique([host.name for host in inventory.hosts], ("hosts",))
    check_unique([aggregate.name for aggregate in inventory.aggregates], ("aggregates",))
    for index, host in enumerate(inventory.hosts):
        _check_host(host, ("hosts", index))
    for index, aggregate in enumerate(inventory.aggregates):
        _check_aggregate(aggregate, ("aggregates", index))
    check_count(len(inventory.daemon_sets), limits.DAEMON_SETS, "daemon sets", ("daemon_sets",))
    check_unique([daemon_set.name for daemon_set in inventory.daemon_sets], ("daemon_sets",))
    for index, daemon_set in enumerate(inventory.daemon_sets):
        _check_daemon_set(daemon_set, ("daemon_sets", index))
    check_unique([sample.host for sample in inventory.load], ("load",))
    for index, sample in enumerate(inventory.load):
        check_sample(sample, ("load", index))
    return validate_and_normalize_images(inventory)


def check_shard_name(name: str, path: Path = ()) -> None:
    if not _SHARD_NAME.fullmatch(name):
        raise InvalidInput(f"{quoted(name)} is not a shard name: use lower-case letters, digits, - and _", path)
    check_count(len(name), limits.SHARD_NAME_LENGTH, "characters in a shard name", path)


def _expand_totals(raw: object) -> object:
    """Expand the short form `MEMORY_MB: 4096` to `MEMORY_MB: {total: 4096}`."""
    if not isinstance(raw, dict) or not isinstance(raw.get("hosts"), list | tuple):
        return raw
    check_count(len(raw["hosts"]), limits.HOSTS, "hosts", ("hosts",))

    def expand(host: Any) -> Any:
        if not isinstance(host, dict) or not isinstance(host.get("resources"), dict):
            return host
        entries = host["resources"].items()
        resources = {name: value if isinstance(value, dict) else {"total": value} for name, value in entries}
        return host | {"resources": resources}

    return raw | {"hosts": [expand(host) for host in raw["hosts"]]}


def _check_host(host: Host, path: Path) -> None:
    check_name(host.name, (*path, "name"))
    if not host.resources:
        raise InvalidInput(f"the host {quoted(host.name)} has no resources", (*path, "resources"))
    for name, resource in host.resources.items():
        check_name(name, (*path, "resources", name))
        _check_resource(resource, (*path, "resources", name))
    check_names(host.traits, (*path, "traits"))
    _check_text_map(host.labels, (*path, "labels"))
    if host.taints or host.conditions:
        check_taints(host, path)
    parse_json_value(host.attributes, (*path, "attributes"))
    check_topology(host, path)


def _check_resource(resource: Resource, path: Path) -> None:
    check_range(resource.total, 0, limits.AMOUNT, (*path, "total"))
    check_range(resource.reserved, 0, limits.AMOUNT, (*path, "reserved"))
    check_range(resource.min_unit, 1, limits.AMOUNT, (*path, "min_unit"))
    check_range(resource.step_size, 1, limits.AMOUNT, (*path, "step_size"))
    if resource.max_unit is not None:
        check_range(resource.max_unit, resource.min_unit, limits.AMOUNT, (*path, "max_unit"))
    if resource.reserved > resource.total:
        raise InvalidInput(f"{resource.reserved} is more than the total of {resource.total}", (*path, "reserved"))
    ratio = resource.allocation_ratio
    if not (math.isfinite(ratio) and ratio > 0 and resource.total * ratio <= limits.AMOUNT):
        cause = f"expected a number above 0 that keeps capacity within {limits.AMOUNT:,}, got {ratio}"
        raise InvalidInput(cause, (*path, "allocation_ratio"))


def _check_aggregate(aggregate: Aggregate, path: Path) -> None:
    check_name(aggregate.name, (*path, "name"))
    check_names(aggregate.hosts, (*path, "hosts"))
    _check_text_map(aggregate.metadata, (*path, "metadata"))
    if SHARD_KEY in aggregate.metadata:
        check_shard_name(aggregate.metadata[SHARD_KEY], (*path, "metadata", SHARD_KEY))
    if ZONE_KEY in aggregate.metadata:
        check_name(aggregate.metadata[ZONE_KEY], (*path, "metadata", ZONE_KEY))


def _check_daemon_set(daemon_set: DaemonSet, path: Path) -> None:
    if not re.fullmatch(r"[\w.-]{1,64}", daemon_set.name):
        cause = f"expected 1 to 64 letters, digits, dots, hyphens or underscores, got {quoted(daemon_set.name)}"
        raise InvalidInput(cause, (*path, "name"))
    try:
        # `inventory dump` prints the daemon sets that an earlier release stored, and its output must load again. So a
        # daemon set is validated as a stored request, which has fewer limits than a new request.
        parse_stored_request(msgspec.to_builtins(request_for(daemon_set, "host")))
    except InvalidInput as error:
        raise error.under_path(*path) from None


def _check_text_map(entries: Mapping[str, str], path: Path) -> None:
    for key, value in entries.items():
        check_name(key, (*path, key))
        parse_json_value(value, (*path, key))
