"""Validates requests and inventories, whether they come from a file or over RPC."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from shardsched.api.validation.coerce import coerce, parse_json_value
from shardsched.api.validation.images import validate_and_normalize_images
from shardsched.api.validation.load import check_sample
from shardsched.api.validation.topology import (
    check_adoption_fields,
    check_range,
    check_topology,
    validate_and_derive_resources,
)
from shardsched.constraints.hosts.taints import check_taints
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.model import limits, selectors
from shardsched.model.errors import InvalidInput, Path, quoted
from shardsched.model.hosts.daemon_sets import request_for
from shardsched.model.hosts.inventory import SHARD_KEY, ZONE_KEY, Aggregate, DaemonSet, Host, Inventory
from shardsched.model.requests.overrides import NO_OVERRIDES
from shardsched.model.requests.request import Affinity, Preference, Request, Spread
from shardsched.model.requests.shape_cache import ShapeCache
from shardsched.model.resources import Resource
from shardsched.model.text.names import check_count, check_name, new_id

_SHARD_NAME = re.compile(r"[a-z0-9_-]+")

# Nova acts on these hints. Outside Nova they would have no effect, so they are rejected with this advice.
_NOVA_HINTS = {
    "group": "use the request's `group`",
    "same_host": "use an affinity `group`, or `host`",
    "different_host": "use an anti-affinity `group`, or `exclude`",
    "build_near_host_ip": "use `zone` or `traits`",
    "cidr": "use `zone` or `traits`",
    "query": "use `traits`, or the flavor's `extra_specs`",
}
_NOVA_SPEC = re.compile(r"(resources|trait)[\w-]*:(.+)")

# The shapes that were found valid, each with its number of instances. A shape is a request without its id and names.
_valid_shapes: ShapeCache[bool] = ShapeCache()


def parse_request(raw: object, *, from_yaml: bool = False, already_running: bool = False) -> Request:
    """Validate one new request, and give it an id if it has none. Pass `already_running` for an `adopt` call."""
    request = parse_stored_request(raw, from_yaml=from_yaml, already_running=already_running)
    check_resource_classes(request.resources)
    if request.host_selector or request.host_preferences or request.affinity or request.anti_affinity or request.spread:
        count = _count_requirements(request)
        check_count(count, limits.SELECTOR_REQUIREMENTS, "requirements in all of a request's selectors", ())
    return request


def parse_stored_request(raw: object, *, from_yaml: bool = False, already_running: bool = False) -> Request:
    """Validate a request that an earlier release may have stored.

    Unlike `parse_request`, this does not limit the number of resource classes or of selector requirements, because
    earlier releases had no such limits.
    """
    if isinstance(raw, dict) and raw.get("resources") is None and (raw.get("cpu_pools") or raw.get("devices")):
        raw = raw | {"resources": {}}
    request = coerce(raw, Request, from_yaml=from_yaml)
    # These three fields of Request are internal, so a caller may not set them.
    if request.overrides is not NO_OVERRIDES:
        raise InvalidInput("unknown field 'overrides'", ("overrides",))
    if request.own_resources is not None:
        raise InvalidInput("unknown field 'own_resources'", ("own_resources",))
    if request.change is not None:
        raise InvalidInput("unknown field 'change'", ("change",))
    check_lease(request.lease)
    if not request.id:
        request = msgspec.structs.replace(request, id=new_id("req"))
    _check_instances(request.instances)
    if request.needs_assignment:
        request = validate_and_derive_resources(request)
        check_adoption_fields(request, already_running=already_running)
    check_name(request.id, ("id",))
    if not _has_known_valid_shape(request):
        _check_shape(request)
        _valid_shapes.put((request.shape, len(request.instances)), True)
    return request


def _has_known_valid_shape(request: Request) -> bool:
    try:
        return (request.shape, len(request.instances)) in _valid_shapes
    except UnicodeEncodeError:
        # `_check_shape` reports which text is not valid Unicode.
        return False


def _check_shape(request: Request) -> None:
    """Validate everything but the request's id and the names of its instances."""
    _check_amounts(request)
    for path, name in (
        (("project",), request.project),
        (("zone",), request.zone),
        (("host",), request.host),
        (("profile",), request.profile),
        (("runtime_class",), request.runtime_class),
        (("flavor", "name"), request.flavor.name),
        (("image", "name"), request.image.name),
    ):
        if name is not None:
            check_name(name, path)
    _check_names(request.exclude, ("exclude",))
    check_count(len(request.images), limits.IMAGES_PER_REQUEST, "images per request", ("images",))
    _check_names(request.images, ("images",))
    _check_names(request.traits.required, ("traits", "required"))
    _check_names(request.traits.forbidden, ("traits", "forbidden"))
    if conflicting_traits := set(request.traits.required).intersection(request.traits.forbidden):
        raise InvalidInput(f"{quoted(min(conflicting_traits))} is both required and forbidden", ("traits",))
    _check_queue_fields(request)
    CONSTRAINTS.validate(request)
    _check_size(request)
    _reject_unenforced_nova_keys(request)


def parse_inventory(raw: object, *, from_yaml: bool = False) -> Inventory:
    """Validate an inventory. The ledger (the scheduler's database) checks later that the aggregates' hosts exist."""
    inventory = coerce(_expand_totals(raw), Inventory, from_yaml=from_yaml)
    _check_unique([host.name for host in inventory.hosts], ("hosts",))
    _check_unique([aggregate.name for aggregate in inventory.aggregates], ("aggregates",))
    for index, host in enumerate(inventory.hosts):
        _check_host(host, ("hosts", index))
    for index, aggregate in enumerate(inventory.aggregates):
        _check_aggregate(aggregate, ("aggregates", index))
    check_count(len(inventory.daemon_sets), limits.DAEMON_SETS, "daemon sets", ("daemon_sets",))
    _check_unique([daemon_set.name for daemon_set in inventory.daemon_sets], ("daemon_sets",))
    for index, daemon_set in enumerate(inventory.daemon_sets):
        _check_daemon_set(daemon_set, ("daemon_sets", index))
    _check_unique([sample.host for sample in inventory.load], ("load",))
    for index, sample in enumerate(inventory.load):
        check_sample(sample, ("load", index))
    return validate_and_normalize_images(inventory)


def parse_names(raw: object, argument: str, maximum: int) -> tuple[str, ...]:
    """Validate the list of at most `maximum` names in the RPC argument named `argument`, and remove duplicates."""
    try:
        names = coerce(raw, tuple[str, ...])
    except InvalidInput as error:
        raise error.under_path(argument) from None
    check_count(len(names), maximum, "names per call", (argument,))
    _check_names(names, (argument,))
    return tuple(dict.fromkeys(names))


def names_in(request: Request) -> list[str | None]:
    """Return every name in the request, so that callers can look for stray spaces. A name that is not set is None."""
    named_parts = (request.flavor, request.image, request.group, request.gang, request.disruption_budget)
    names = [part.name for part in named_parts if part]
    names += request.id, request.project, request.zone, request.host, request.profile
    names += *request.instances, *request.resources, *request.exclude, *request.images
    names += *request.traits.required, *request.traits.forbidden, *request.labels, *request.labels.values()
    names += *request.flavor.extra_specs, *request.image.properties, *request.hints
    return names


def check_amount(name: str, amount: int) -> None:
    check_name(name, ("resources", name))
    check_range(amount, 0, limits.AMOUNT, ("resources", name))


def check_resource_classes(resources: Mapping[str, int]) -> None:
    check_count(len(resources), limits.RESOURCE_CLASSES, "resource classes", ("resources",))


def check_lease(seconds: int | None) -> None:
    if seconds is not None and not 1 <= seconds <= limits.LEASE_SECONDS:
        raise InvalidInput(f"expected 1 to {limits.LEASE_SECONDS:,} seconds, got {quoted(seconds)}", ("lease",))


def check_shard_name(name: str, path: Path = ()) -> None:
    if not _SHARD_NAME.fullmatch(name):
        raise InvalidInput(f"{quoted(name)} is not a shard name: use lower-case letters, digits, - and _", path)
    check_count(len(name), limits.SHARD_NAME_LENGTH, "characters in a shard name", path)


def _check_names(names: Iterable[str], path: Path) -> None:
    for index, name in enumerate(names):
        check_name(name, (*path, index))


def _check_unique(names: Sequence[str], path: Path) -> None:
    seen = set()
    for index, name in enumerate(names):
        if name in seen:
            raise InvalidInput(f"{quoted(name)} is listed twice", (*path, index))
        seen.add(name)


def _check_instances(instances: Sequence[str]) -> None:
    path = ("instances",)
    if not instances:
        raise InvalidInput("name at least one instance", path)
    check_count(len(instances), limits.INSTANCES_PER_REQUEST, "instances per request", path)
    _check_names(instances, path)
    _check_unique(instances, path)


def _check_amounts(request: Request) -> None:
    for name, amount in request.resources.items():
        check_amount(name, amount)
    if not (request.devices or any(request.resources.values())):
        raise InvalidInput("request a positive amount of at least one resource, such as VCPU", ("resources",))


def _count_requirements(request: Request) -> int:
    rules: tuple[Preference | Affinity | Spread, ...]
    rules = (*request.host_preferences, *request.affinity, *request.anti_affinity, *request.spread)
    parsed = [selectors.parse(rule.selector) for rule in rules if rule.selector is not None]
    return sum(len(selector.requirements) for selector in (*parsed, *selectors.alternatives(request.host_selector)))


def _check_queue_fields(request: Request) -> None:
    if abs(request.priority) > limits.PRIORITY:
        cause = f"expected a whole number from {-limits.PRIORITY:,} to {limits.PRIORITY:,}"
        raise InvalidInput(f"{cause}, got {quoted(request.priority)}", ("priority",))
    if gang := request.gang:
        check_name(gang.name, ("gang", "name"))
        if not 1 <= gang.size <= limits.GANG_MEMBERS:
            cause = f"expected 1 to {limits.GANG_MEMBERS:,} requests, got {quoted(gang.size)}"
            raise InvalidInput(cause, ("gang", "size"))
    if budget := request.disruption_budget:
        check_name(budget.name, ("disruption_budget", "name"))
        check_range(budget.min_available, 0, limits.AMOUNT, ("disruption_budget", "min_available"))
        check_range(budget.max_unavailable or 0, 0, limits.AMOUNT, ("disruption_budget", "max_unavailable"))
        if budget.max_unavailable is None and not budget.min_available:
            cause = "the budget limits nothing; give max_unavailable or min_available"
            raise InvalidInput(cause, ("disruption_budget",))


def _check_size(request: Request) -> None:
    try:
        size = len(request.shape)  # `shape` is the request as JSON, without its id and its instance names.
    except UnicodeEncodeError:
        raise InvalidInput("an extra spec, image property or hint is not valid Unicode") from None
    check_count(size, limits.REQUEST_BYTES, "bytes per request, excluding instance names", ())
    stored_bytes = size * len(request.instances)
    check_count(stored_bytes, limits.STORED_BYTES_PER_REQUEST, "stored bytes (request size times instance count)", ())


def _reject_unenforced_nova_keys(request: Request) -> None:
    for key in request.hints:
        if key in _NOVA_HINTS:
            raise InvalidInput(f"this Nova scheduler hint is not enforced here; {_NOVA_HINTS[key]}", ("hints", key))
    for key, value in request.flavor.extra_specs.items():
        if (spec := _NOVA_SPEC.fullmatch(key)) and not _is_also_in_request(request, spec[1], spec[2], value):
            field = "resources" if spec[1] == "resources" else "traits"
            cause = f"this Nova extra spec is not enforced here; state it in the request's `{field}`"
            raise InvalidInput(cause, ("flavor", "extra_specs", key))


def _is_also_in_request(request: Request, spec_prefix: str, name: str, value: str) -> bool:
    """Return whether the request's own fields ask for the same as a `resources:NAME` or `trait:NAME` extra spec."""
    if spec_prefix == "resources":
        return str(request.resources.get(name, 0)) == value
    return name in {"required": request.traits.required, "forbidden": request.traits.forbidden}.get(value, ())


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
    _check_names(host.traits, (*path, "traits"))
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
    _check_names(aggregate.hosts, (*path, "hosts"))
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
