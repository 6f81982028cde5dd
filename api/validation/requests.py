"""Validates requests, whether they come from a file or over RPC."""

import re
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from shardsched.api.validation.coerce import coerce
from shardsched.api.validation.topology import (
    check_adoption_fields,
    check_range,
    validate_and_derive_resources,
)
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.model import limits, selectors
from shardsched.model.errors import InvalidInput, Path, quoted
from shardsched.model.requests.overrides import NO_OVERRIDES
from shardsched.model.requests.request import Affinity, Preference, Request, Spread
from shardsched.model.requests.shape_cache import ShapeCache
from shardsched.model.text.names import check_count, check_name, new_id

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

# The (shape, instance count) pairs that were found valid. A shape is a request without its id and instance names.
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
    check_names(request.exclude, ("exclude",))
    check_count(len(request.images), limits.IMAGES_PER_REQUEST, "images per request", ("images",))
    check_names(request.images, ("images",))
    check_names(request.traits.required, ("traits", "required"))
    check_names(request.traits.forbidden, ("traits", "forbidden"))
    if conflicting_traits := set(request.traits.required).intersection(request.traits.forbidden):
        raise InvalidInput(f"{quoted(min(conflicting_traits))} is both required and forbidden", ("traits",))
    _check_queue_fields(request)
    CONSTRAINTS.validate(request)
    _check_size(request)
    _reject_unenforced_nova_keys(request)


def parse_names(raw: object, argument: str, maximum: int) -> tuple[str, ...]:
    """Validate the list of at most `maximum` names in the RPC argument named `argument`, and remove duplicates."""
    try:
        names = coerce(raw, tuple[str, ...])
    except InvalidInput as error:
        raise error.under_path(argument) from None
    check_count(len(names), maximum, "names per call", (argument,))
    check_names(names, (argument,))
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


def check_names(names: Iterable[str], path: Path) -> None:
    for index, name in enumerate(names):
        check_name(name, (*path, index))


def check_unique(names: Sequence[str], path: Path) -> None:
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
    check_names(instances, path)
    check_unique(instances, path)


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
