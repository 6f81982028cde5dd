"""The router's RPC methods. They take and return plain JSON, and return failures as data instead of raising them."""

import inspect
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial, wraps
from typing import Any, TypeVar

import msgspec

from shardsched.api.validation.coerce import coerce
from shardsched.api.validation.inventory import parse_inventory
from shardsched.api.validation.requests import names_in, parse_names, parse_request
from shardsched.api.validation.resize import parse_change_request, parse_id
from shardsched.api.validation.runtime_classes import check_runtime_classes, with_overhead
from shardsched.conf.rules import check_conf_metadata
from shardsched.conf.settings import RuleSettings
from shardsched.db.ledger import Ledger
from shardsched.model import limits
from shardsched.model.decision import Decision, Failed
from shardsched.model.errors import ErrorCode, InvalidInput, SchedulerError, quoted, suggestion
from shardsched.model.queue.tickets import Ticket
from shardsched.model.requests.request import Request
from shardsched.model.requests.resize import ChangeKind, ConfirmOrRevert
from shardsched.model.text.names import check_count, check_name
from shardsched.router import resize
from shardsched.router.call import CallContext, parse_tokens
from shardsched.router.cpusets import read_cpusets
from shardsched.router.router import Router
from shardsched.rpc import protocol

LOG = logging.getLogger(__name__)

T = TypeVar("T")
_Parser = Callable[[object], Request]
_Handler = Callable[[Sequence[Request]], list[T]]

_DEFAULT_PAGE_ROWS = 1000


def rpc_method(handler: Callable[..., object]) -> Callable[..., Any]:
    """Adapt a handler to oslo.messaging. The handler never sees the raw context, which may contain secrets."""
    parameters = list(inspect.signature(handler).parameters.values())[2:]
    accepted = [parameter.name for parameter in parameters]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]

    @wraps(handler)
    def method(endpoint: "Endpoint", context: object, /, **arguments: object) -> Any:
        try:
            for name in arguments.keys() - accepted:
                raise InvalidInput(f"{handler.__name__} has no argument {quoted(name)}{suggestion(name, accepted)}")
            for name in required - arguments.keys():
                raise InvalidInput(f"{handler.__name__} needs the argument {name!r}")
            # Each copy of a resent call has its own token. `abandoned` lists the earlier copies that got no answer.
            tokens = parse_tokens(context)
            deadline = time.monotonic() + endpoint._router.settings.timeout
            call = CallContext(tokens.call, deadline, endpoint._waits_for_database, resent=bool(tokens.abandoned))
            if tokens.abandoned:
                call.retry(lambda: endpoint._router.cancel(tokens.abandoned))
            answer = call.retry(lambda: handler(endpoint, call, **arguments))
        except SchedulerError as error:
            answer = Failed.of(error)
        except Exception as error:
            LOG.exception("%s failed; request ids: %s", handler.__name__, _request_ids(arguments) or "none given")
            answer = Failed(ErrorCode.INTERNAL_ERROR, f"the router failed with {type(error).__name__}; see its log")
        return msgspec.to_builtins(answer)

    return method


def _request_ids(arguments: dict[str, object]) -> str:
    requests = arguments.get("requests", [arguments.get("request")])
    items = requests if isinstance(requests, list) else []
    return ", ".join(repr(item["id"]) for item in items if isinstance(item, dict) and "id" in item)


class Endpoint:
    """The public RPC methods. With `waits_for_database`, a call retries an unreachable database until its deadline."""

    def __init__(
        self,
        router: Router,
        ledger: Ledger,
        rules: Callable[[], RuleSettings],
        *,
        waits_for_database: bool = False,
        on_submit: Callable[[], None] = lambda: None,
    ) -> None:
        self._router, self._ledger, self._rules = router, ledger, rules
        self._waits_for_database, self._on_submit = waits_for_database, on_submit

    @rpc_method
    def schedule(self, call: CallContext, request: object) -> object:
        self._ledger.require_not_nova_mode("schedule")
        parsed = self._parse_and_count_errors(request)
        return self._router.schedule([parsed], call.deadline, call.token, resent=call.resent)[0]

    @rpc_method
    def schedule_many(self, call: CallContext, requests: object) -> object:
        self._ledger.require_not_nova_mode("schedule")
        decide = partial(self._router.schedule, deadline=call.deadline, call_token=call.token, resent=call.resent)
        return _decide_each(call, requests, self._parse_and_count_errors, decide)

    @rpc_method
    def explain(self, call: CallContext, request: object) -> object:
        return self._router.explain(self._parse(request))

    @rpc_method
    def explain_host(self, call: CallContext, request: object, host: object) -> object:
        name = coerce({"host": host}, _HostArgument).host
        check_name(name, ("host",))
        return self._router.explain(self._parse(request), name)

    @rpc_method
    def why(self, call: CallContext, id: object) -> object:  # noqa: A002
        name = coerce({"id": id}, _IdArgument).id
        check_name(name, ("id",))
        return self._router.why(name)

    @rpc_method
    def submit(self, call: CallContext, requests: object) -> object:
        self._ledger.require_not_nova_mode("submit")
        queue, settings = self._ledger.on_behalf_of(call.token).queue, self._router.settings.queue
        accept = partial(queue.submit, gang_timeout=settings.gang_timeout, max_open=settings.max_waiting)
        items = _require_list(requests)
        results = _handle_each(call, items, self._parse_and_count_errors, accept)
        self._on_submit()
        return [
            Ticket.from_failure(result, _printable_id(item)) if isinstance(result, Failed) else result
            for item, result in zip(items, results, strict=True)
        ]

    @rpc_method
    def cancel(self, call: CallContext, ids: object) -> object:
        self._ledger.require_not_nova_mode("cancel")
        queue = self._ledger.on_behalf_of(call.token).queue
        return queue.cancel(_parse_ids(ids), self._router.settings.queue.gang_timeout)

    @rpc_method
    def outcome(self, call: CallContext, ids: object) -> object:
        self._ledger.require_not_nova_mode("outcome")
        return self._ledger.queue.outcomes(_parse_ids(ids))

    @rpc_method
    def pending(self, call: CallContext, marker: object = None, limit: object = None) -> object:
        self._ledger.require_not_nova_mode("pending")
        after, rows = _parse_page(marker, limit)
        return self._ledger.queue.pending(_parse_ticket_marker(after), rows)

    @rpc_method
    def adopt(self, call: CallContext, requests: object) -> object:
        return _decide_each(call, requests, self._parse_adopted, self._ledger.on_behalf_of(call.token).adopt)

    @rpc_method
    def release(self, call: CallContext, instances: object) -> object:
        return self._ledger.on_behalf_of(call.token).release(parse_names(instances, "instances", limits.NAMES_PER_CALL))

    @rpc_method
    def resize(
        self,
        call: CallContext,
        instance: object,
        resources: object,
        flavor: object = None,
        id: object = None,  # noqa: A002
    ) -> object:
        return self._resize_or_move(call, "resize", instance=instance, resources=resources, flavor=flavor, id=id)

    @rpc_method
    def move(
        self,
        call: CallContext,
        instance: object,
        host: object = None,
        resources: object = None,
        flavor: object = None,
        lease: object = None,
        id: object = None,  # noqa: A002
    ) -> object:
        size = {"resources": resources, "flavor": flavor}
        return self._resize_or_move(call, "move", instance=instance, host=host, lease=lease, id=id, **size)

    @rpc_method
    def reschedule(self, call: CallContext, instance: object, id: object = None) -> object:  # noqa: A002
        return self._resize_or_move(call, "reschedule", instance=instance, id=id)

    @rpc_method
    def confirm(self, call: CallContext, instances: object, id: object = None) -> object:  # noqa: A002
        return self._confirm_or_revert(call, "confirm", instances, id)

    @rpc_method
    def revert(self, call: CallContext, instances: object, id: object = None) -> object:  # noqa: A002
        return self._confirm_or_revert(call, "revert", instances, id)

    @rpc_method
    def report(self, call: CallContext, inventory: object) -> object:
        parsed = parse_inventory(inventory)
        check_conf_metadata(parsed)
        check_runtime_classes(parsed, self._router.settings.runtime_classes)
        reported = self._ledger.on_behalf_of(call.token).apply_inventory_report(
            parsed, None, self._router.settings.load
        )
        for warning in reported.warnings:
            LOG.warning("%s", warning)
        return reported

    @rpc_method
    def remove(
        self, call: CallContext, hosts: object = None, aggregates: object = None, daemon_sets: object = None
    ) -> object:
        return self._ledger.on_behalf_of(call.token).remove(
            parse_names(() if hosts is None else hosts, "hosts", limits.NAMES_PER_CALL),
            parse_names(() if aggregates is None else aggregates, "aggregates", limits.NAMES_PER_CALL),
            parse_names(() if daemon_sets is None else daemon_sets, "daemon_sets", limits.DAEMON_SETS),
        )

    @rpc_method
    def hosts(self, call: CallContext, marker: object = None, limit: object = None) -> object:
        return self._ledger.hosts(*_parse_page(marker, limit))

    @rpc_method
    def allocations(self, call: CallContext, marker: object = None, limit: object = None) -> object:
        return self._ledger.allocations(*_parse_page(marker, limit))

    @rpc_method
    def cpusets(self, call: CallContext, host: object) -> object:
        return read_cpusets(coerce({"host": host}, _HostArgument).host, self._ledger, self._rules())

    @rpc_method
    def ping(self, call: CallContext) -> object:
        return {"status": "ok", "version": protocol.VERSION}

    def _resize_or_move(self, call: CallContext, kind: ChangeKind, **arguments: object) -> Decision:
        # Parse before the retries, because parsing may generate the operation's id, and every retry needs the same id.
        operation = parse_change_request(kind, arguments)
        flavor_names = (operation.flavor.name, *operation.flavor.extra_specs) if operation.flavor else ()
        names = (operation.id, operation.instance, operation.host, *operation.resources, *flavor_names)
        self._log_padded_names(operation.id, names)
        return call.retry(lambda: resize.resize_or_move(self._router, self._ledger, operation, call))

    def _confirm_or_revert(
        self, call: CallContext, action: ConfirmOrRevert, instances: object, raw_id: object
    ) -> list[Decision]:
        names, operation_id = parse_names(instances, "instances", limits.NAMES_PER_CALL), parse_id(raw_id, action)
        ledger = self._ledger.on_behalf_of(call.token)
        entries = call.retry(lambda: ledger.confirm_or_revert(action, operation_id, names))
        decisions = [entry.decision for entry in entries]
        self._router.metrics.record_changes(action, decisions)
        self._router.recorder.add(entries)
        # An instance that is listed twice gets its decision at both positions.
        by_name = dict(zip(names, decisions, strict=True))
        return [by_name[name] for name in coerce(instances, tuple[str, ...])]

    def _parse(self, raw: object, *, already_running: bool = False) -> Request:
        request = parse_request(raw, already_running=already_running)
        self._log_padded_names(request.id, names_in(request))
        return with_overhead(request, self._router.settings.runtime_classes)

    def _log_padded_names(self, request_id: str, names: Iterable[str | None]) -> None:
        """A hook that BrokerEndpoint overrides to log the names that begin or end with white space.

        This class serves the CLI, which prints its own warning about such names, so nothing is logged here.
        """

    def _parse_adopted(self, raw: object) -> Request:
        request = self._parse(raw, already_running=True)
        if request.host is None:
            raise InvalidInput("the field 'host' is missing; adopting needs the host where the instances run")
        if request.lease is not None:
            raise InvalidInput("an instance that is already running cannot have a lease", ("lease",))
        return request

    def _parse_and_count_errors(self, raw: object) -> Request:
        try:
            return self._parse(raw)
        except InvalidInput:
            self._router.metrics.record_invalid_request()
            raise


class _IdArgument(msgspec.Struct):
    id: str


class _HostArgument(msgspec.Struct):
    host: str


class _PageArguments(msgspec.Struct):
    marker: str | None = None
    limit: int | None = None


def _parse_page(marker: object, limit: object) -> tuple[str | None, int]:
    page = coerce({"marker": marker, "limit": limit}, _PageArguments)
    if page.marker:
        check_name(page.marker, ("marker",))
    rows = _DEFAULT_PAGE_ROWS if page.limit is None else page.limit
    if rows < 1:
        raise InvalidInput("a page needs at least one row", ("limit",))
    check_count(rows, limits.PAGE_ROWS, "rows per page", ("limit",))
    return page.marker, rows


def _parse_ids(raw: object) -> tuple[str, ...]:
    """Validate a list of ids. Duplicates are kept, so that each answer is at the position of its id."""
    parse_names(raw, "ids", limits.PAGE_ROWS)
    return coerce(raw, tuple[str, ...])


def _parse_ticket_marker(marker: str | None) -> int:
    if marker and not (marker.isascii() and marker.isdigit() and len(marker) < 19):
        raise InvalidInput(f"{quoted(marker)} is not a marker that `pending` returned", ("marker",))
    return int(marker or 0)


def _require_list(raw: object) -> Sequence[object]:
    if not isinstance(raw, list | tuple):
        raise InvalidInput("expected a list of requests", ("requests",))
    return raw


def _handle_each(call: CallContext, items: Sequence[object], parse: _Parser, handle: _Handler[T]) -> list[T | Failed]:
    """Pass the valid requests to `handle` together. Return a result for each item, with Failed for an invalid item."""
    check_count(len(items), limits.REQUESTS_PER_CALL, "requests per call", ("requests",))

    def try_parse(item: object) -> Request | Failed:
        try:
            return parse(item)
        except InvalidInput as error:
            return Failed.of(error)

    parsed = [try_parse(item) for item in items]
    results = iter(call.retry(lambda: handle([item for item in parsed if isinstance(item, Request)])))
    return [item if isinstance(item, Failed) else next(results) for item in parsed]


def _decide_each(call: CallContext, raw: object, parse: _Parser, decide: _Handler[Decision]) -> list[Decision]:
    """Return a decision for each request. If the whole call fails, every request gets that failure."""
    items = _require_list(raw)
    try:
        return _handle_each(call, items, parse, decide)
    except SchedulerError as error:
        return [Failed.of(error)] * len(items)


def _printable_id(item: object) -> str:
    request_id = item.get("id") if isinstance(item, dict) else None
    return request_id if isinstance(request_id, str) and request_id.isprintable() else ""
