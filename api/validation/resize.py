"""The arguments of `resize`, `move` and `reschedule`, checked."""

import secrets
from collections import Counter
from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from shardsched.api.validation.coerce import coerce, plain_json
from shardsched.api.validation.requests import check_amount, check_lease, parse_request
from shardsched.model.errors import InvalidInput
from shardsched.model.names import check_name
from shardsched.model.numa.resize import resized
from shardsched.model.request import Flavor, InputStruct, Request, digest_of
from shardsched.model.resize import ChangeKind, growth


class ChangeRequest(InputStruct, frozen=True):
    """`resources` has the classes that change, with 0 for one that goes."""

    kind: ChangeKind
    instance: str
    id: str = ""
    resources: dict[str, int] = {}
    flavor: Flavor | None = None
    host: str | None = None
    lease: int | None = None

    @property
    def digest(self) -> str:
        """Equal for two orders that differ only in their ids."""
        return digest_of(replace(self, id=""))

    def applied_to(self, request: Request) -> Request:
        """The request in its new size. Raises InvalidInput if `schedule` would not take that."""
        own = request.own_resources or request.resources
        asked = replace(
            resized(request, own, self.resources), id=self.id, instances=(self.instance,), own_resources=None
        )
        resources = asked.resources
        sized = parse_request(msgspec.to_builtins(replace(asked, flavor=self.flavor or request.flavor)))
        if request.own_resources is None:
            return sized
        # It keeps the overhead that it was given, whatever its runtime class has become.
        total = Counter(resources)
        total.update(growth(own, request.resources))
        return replace(sized, resources=dict(total), own_resources=resources)


def parse_change_request(kind: ChangeKind, arguments: Mapping[str, object]) -> ChangeRequest:
    """An argument that is None counts as left out."""
    order = coerce(
        {"kind": kind} | {name: value for name, value in arguments.items() if value is not None}, ChangeRequest
    )
    check_name(order.instance, ("instance",))
    if order.host is not None:
        check_name(order.host, ("host",))
    for name, amount in order.resources.items():
        check_amount(name, amount)
    plain_json(msgspec.to_builtins(order.flavor), ("flavor",))
    check_lease(order.lease)
    if kind == "resize" and not (order.resources or order.flavor):
        raise InvalidInput("name at least one class and its new amount", ("resources",))
    return replace(order, id=parse_id(order.id, kind))


def parse_id(raw: object, operation: str) -> str:
    """The id by which a repeat of an operation is known. One is made up if need be."""
    if raw is None or raw == "":
        return new_id(operation)
    if not isinstance(raw, str):
        raise InvalidInput("expected text", ("id",))
    check_name(raw, ("id",))
    return raw


def new_id(operation: str) -> str:
    return f"{operation}-{secrets.token_hex(16)}"
