"""Validates the arguments of `resize`, `move` and `reschedule`."""

from collections import Counter
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from shardsched.api.validation.coerce import coerce, parse_json_value
from shardsched.api.validation.requests import check_amount, check_lease, check_resource_classes, parse_stored_request
from shardsched.model.errors import InvalidInput
from shardsched.model.input_struct import InputStruct
from shardsched.model.requests.request import Flavor, Request, digest_of
from shardsched.model.requests.resize import ChangeKind, growth
from shardsched.model.requests.resize_pools import with_new_size
from shardsched.model.text.names import check_name, new_id


class ChangeRequest(InputStruct, frozen=True):
    """The arguments of one `resize`, `move` or `reschedule` call."""

    kind: ChangeKind
    instance: str
    id: str = ""
    resources: dict[str, int] = {}  # Only the amounts that change. An amount of 0 removes the resource class.
    flavor: Flavor | None = None
    host: str | None = None
    lease: int | None = None

    @property
    def digest(self) -> str:
        """A hash of all arguments except `id`."""
        return digest_of(replace(self, id=""))

    def applied_to(self, request: Request) -> Request:
        """Return the instance's stored request with the new size and flavor.

        Raises InvalidInput if `schedule` would reject the result.
        """
        # `own_resources` is `resources` without the overhead of a runtime class, or None if no overhead was added.
        without_overhead = request.own_resources or request.resources
        resized = with_new_size(request, without_overhead, self.resources)
        resized = replace(resized, id=self.id, instances=(self.instance,), own_resources=None)
        # A request stored by an earlier version of shardsched may have more resource classes than the limit allows.
        # The limit is therefore checked only if the number of classes grows.
        if len(resized.resources) > len(without_overhead):
            check_resource_classes(resized.resources)
        parsed = parse_stored_request(msgspec.to_builtins(replace(resized, flavor=self.flavor or request.flavor)))
        if request.own_resources is None:
            return parsed
        # The instance keeps its original overhead, even if its runtime class has been reconfigured.
        overhead = growth(without_overhead, request.resources)
        total = Counter(resized.resources)
        total.update(overhead)
        return replace(parsed, resources=dict(total), own_resources=resized.resources)


def parse_change_request(kind: ChangeKind, arguments: Mapping[str, object]) -> ChangeRequest:
    """Validate the arguments. An argument that is None counts as omitted."""
    non_null_arguments = {name: value for name, value in arguments.items() if value is not None}
    change = coerce({"kind": kind} | non_null_arguments, ChangeRequest)
    check_name(change.instance, ("instance",))
    if change.host is not None:
        check_name(change.host, ("host",))
    for name, amount in change.resources.items():
        check_amount(name, amount)
    parse_json_value(msgspec.to_builtins(change.flavor), ("flavor",))  # This rejects text that is not valid Unicode.
    check_lease(change.lease)
    if kind == "resize" and not (change.resources or change.flavor):
        raise InvalidInput("name at least one resource class and its new amount", ("resources",))
    return replace(change, id=parse_id(change.id, kind))


def parse_id(raw: object, action: str) -> str:
    """Validate an operation's idempotency key, or generate one if it is empty."""
    if raw is None or raw == "":
        return new_id(action)
    if not isinstance(raw, str):
        raise InvalidInput("expected text", ("id",))
    check_name(raw, ("id",))
    return raw
