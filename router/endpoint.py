"""The RPC methods: plain JSON in and out, with every failure as data."""

import functools
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from shardsched.api.validation.coerce import coerce
from shardsched.api.validation.requests import parse_inventory, parse_names, parse_request
from shardsched.api.validation.resize import parse_change_request, parse_id
from shardsched.api.validation.runtime_classes import check_runtime_classes, with_overhead
from shardsched.conf.rules import check_overrides
from shardsched.conf.settings import RuleSettings
from shardsched.db.ledger import Ledger
from shardsched.model import limits
from shardsched.model.decision import Decision, Failed
from shardsched.model.errors import ErrorCode, InvalidInput, SchedulerError, quoted, suggestion
from shardsched.model.names import check_count, check_name
from shardsched.model.request import Request
from shardsched.model.resize import ChangeKind, ConfirmOrRevert
from shardsched.router import resize
from shardsched.router.call import Call, parse_tokens
from shardsched.router.cpusets import cpusets_of
from shardsched.router.queue.endpoint import a_ticket_each, parse_ids, parse_marker
from shardsched.router.router import Router
from shardsched.rpc import protocol

LOG = logging.getLogger(__name__)

_DEFAULT_PAGE_ROWS = 1000


def _method(handler: Callable[..., object]) -> Callable[..., Any]:
    """Give a handler oslo.messaging's calling convention. It sees no context, which may hold secrets."""
    parameters = list(inspect.signature(handler).parameters.values())[2:]
    known = [parameter.name for parameter in parameters]
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]

    @functools.wraps(handler)
    def method(endpoint: "Endpoint", context: object, /, **arguments: object) -> Any:
        try:
            for name in arguments.keys() - known:
                raise InvalidInput(f"{handler.__name__} has no argument {quoted(name)}{suggestion(name, known)}")
            for name in required - arguments.keys():
                raise InvalidInput(f"{handler.__name__} needs the argument {name!r}")
            tokens = parse_tokens(context)
            deadline = time.monotonic() + endpoint._router.settings.timeout
            call = Call(tokens.call, deadline, endpoint._patient, resent=bool(tokens.abandoned))
            if tokens.abandoned:
                call.retry(lambda: endpoint._router.cancel(tokens.abandoned))
            answer = call.retry(lambda: handler(endpoint, call, **arguments))
        except SchedulerError as error:
            answer = Failed.of(error)
        except Exception as error:
            LOG.exception("%s failed; request ids: %s", handler.__name__, _ids_in(arguments) or "none given")
            answer = Failed(ErrorCode.INTERNAL_ERROR, f"the router failed with {type(error).__name__}; see its log")
        return msgspec.to_builtins(answer)

    return method


def _ids_in(arguments: dict[str, object]) -> str:
    requests = arguments.get("requests", [arguments.get("request")])
    listed = requests if isinstance(requests, list) else []
    return ", ".join(repr(each["id"]) for each in listed if isinstance(each, dict) and "id" in each)


class Endpoint:
    """A `patient` one waits for a database that is away, until the call's deadline."""

    def __init__(
        self,
        router: Router,
        ledger: Ledger,
        rules: Callable[[], RuleSettings],
        *,
        patient: bool = False,
        on_submit: Callable[[], None] = lambda: None,
    ) -> None:
        self._rules = rules
        self._patient, self._on_submit = patient, on_submit
        self._router = router
        self._ledger = ledger

    @_method
    def schedule(self, call: Call, request: object) -> object:
        self._ledger.require_own("schedule")
        return self._router.schedule([self._parse_counted(request)], call.deadline, call.token, resent=call.resent)[0]

    @_method
    def schedule_many(self, call: Call, requests: object) -> object:
        self._ledger.require_own("schedule")
        decide = functools.partial(self._router.schedule, deadline=call.deadline, call=call.token, resent=call.resent)
        return _a_decision_each(call, requests, self._parse_counted, decide)

    @_method
    def explain(self, call: Call, request: object) -> object:
        return self._router.explain(self._parse(request))

    @_method
    def why(self, call: Call, id: object) -> object:  # noqa: A002
        name = coerce({"id": id}, _Named).id
        check_name(name, ("id",))
        return self._router.why(name)

    @_method
    def submit(self, call: Call, requests: object) -> object:
        self._ledger.require_own("submit")
        queue, settings = self._ledger.on_behalf_of(call.token).queue, self._router.settings.queue
        accept = functools.partial(queue.submit, gang_timeout=settings.gang_timeout, most_open=settings.max_waiting)
        tickets = a_ticket_each(call, requests, self._parse_counted, accept)
        self._on_submit()
        return tickets

    @_method
    def cancel(self, call: Call, ids: object) -> object:
        self._ledger.require_own("cancel")
        queue = self._ledger.on_behalf_of(call.token).queue
        return queue.cancel(parse_ids(ids), self._router.settings.queue.gang_timeout)

    @_method
    def outcome(self, call: Call, ids: object) -> object:
        self._ledger.require_own("outcome")
        return self._ledger.queue.outcomes(parse_ids(ids))

    @_method
    def pending(self, call: Call, marker: object = None, limit: object = None) -> object:
        self._ledger.require_own("pending")
        after, rows = _parse_page(marker, limit)
        return self._ledger.queue.pending(parse_marker(after), rows)

    @_method
    def adopt(self, call: Call, requests: object) -> object:
        return _a_decision_each(call, requests, self._parse_running, self._ledger.on_behalf_of(call.token).adopt)

    @_method
    def release(self, call: Call, instances: object) -> object:
        return self._ledger.on_behalf_of(call.token).release(parse_names(instances, "instances", limits.NAMES_PER_CALL))

    @_method
    def resize(
        self,
        call: Call,
        instance: object,
        resources: object,
        flavor: object = None,
        id: object = None,  # noqa: A002
    ) -> object:
        return self._change(call, "resize", instance=instance, resources=resources, flavor=flavor, id=id)

    @_method
    def move(
        self,
        call: Call,
        instance: object,
        host: object = None,
        resources: object = None,
        flavor: object = None,
        lease: object = None,
        id: object = None,  # noqa: A002
    ) -> object:
        size = {"resources": resources, "flavor": flavor}
        return self._change(call, "move", instance=instance, host=host, lease=lease, id=id, **size)

    @_method
    def reschedule(self, call: Call, instance: object, id: object = None) -> object:  # noqa: A002
        return self._change(call, "reschedule", instance=instance, id=id)

    @_method
    def confirm(self, call: Call, instances: object, id: object = None) -> object:  # noqa: A002
        return self._settle(call, "confirm", instances, id)

    @_method
    def revert(self, call: Call, instances: object, id: object = None) -> object:  # noqa: A002
        return self._settle(call, "revert", instances, id)

    @_method
    def report(self, call: Call, inventory: object) -> object:
        listed = parse_inventory(inventory)
        check_overrides(listed)
        check_runtime_classes(listed, self._router.settings.runtime_classes)
        reported = self._ledger.on_behalf_of(call.token).report(listed)
        for warning in reported.warnings:
            LOG.warning("%s", warning)
        return reported

    @_method
    def remove(self, call: Call, hosts: object = None, aggregates: object = None, daemon_sets: object = None) -> object:
        return self._ledger.on_behalf_of(call.token).remove(
            parse_names(() if hosts is None else hosts, "hosts", limits.NAMES_PER_CALL),
            parse_names(() if aggregates is None else aggregates, "aggregates", limits.NAMES_PER_CALL),
            parse_names(() if daemon_sets is None else daemon_sets, "daemon_sets", limits.DAEMON_SETS),
        )

    @_method
    def hosts(self, call: Call, marker: object = None, limit: object = None) -> object:
        return self._ledger.hosts(*_parse_page(marker, limit))

    @_method
    def allocations(self, call: Call, marker: object = None, limit: object = None) -> object:
        return self._ledger.allocations(*_parse_page(marker, limit))

    @_method
    def cpusets(self, call: Call, host: object) -> object:
        return cpusets_of(coerce({"host": host}, _OfHost).host, self._ledger, self._rules())

    @_method
    def ping(self, call: Call) -> object:
        return {"status": "ok", "version": protocol.VERSION}

    def _change(self, call: Call, kind: ChangeKind, **arguments: object) -> Decision:
        order = parse_change_request(kind, arguments)
        # Here, so that every attempt has the same id.
        return call.retry(lambda: resize.change(self._router, self._ledger, order, call))

    def _settle(self, call: Call, ending: ConfirmOrRevert, instances: object, named: object) -> list[Decision]:
        names, operation = parse_names(instances, "instances", limits.NAMES_PER_CALL), parse_id(named, ending)
        decisions = call.retry(lambda: resize.settle(self._router, self._ledger, ending, operation, names, call))
        # A name that is listed twice still has a decision in each place.
        by_name = dict(zip(names, decisions, strict=True))
        return [by_name[name] for name in coerce(instances, tuple[str, ...])]

    def _parse(self, raw: object, *, adopting: bool = False) -> Request:
        return with_overhead(parse_request(raw, adopting=adopting), self._router.settings.runtime_classes)

    def _parse_running(self, raw: object) -> Request:
        request = self._parse(raw, adopting=True)
        if request.host is None:
            raise InvalidInput("the field 'host' is missing; adopting needs the host where the instances run")
        if request.lease is not None:
            raise InvalidInput("an instance that is already running takes no lease", ("lease",))
        return request

    def _parse_counted(self, raw: object) -> Request:
        try:
            return self._parse(raw)
        except InvalidInput:
            self._router.metrics.malformed()
            raise


class _Named(msgspec.Struct):
    id: str


class _OfHost(msgspec.Struct):
    host: str


class _PageWanted(msgspec.Struct):
    marker: str | None = None
    limit: int | None = None


def _parse_page(marker: object, limit: object) -> tuple[str | None, int]:
    page = coerce({"marker": marker, "limit": limit}, _PageWanted)
    if page.marker:
        check_name(page.marker, ("marker",))
    rows = _DEFAULT_PAGE_ROWS if page.limit is None else page.limit
    if rows < 1:
        raise InvalidInput("a page needs at least one row", ("limit",))
    check_count(rows, limits.PAGE_ROWS, "rows a page", ("limit",))
    return page.marker, rows


def _a_decision_each(
    call: Call, raw: object, parse: Callable[[object], Request], decide: Callable[[Sequence[Request]], list[Decision]]
) -> list[Decision]:
    """A bad request fails alone. A failure of the whole call is every request's answer."""
    if not isinstance(raw, list | tuple):
        raise InvalidInput("expected a list of requests", ("requests",))

    def attempt(item: object) -> Request | Failed:
        try:
            return parse(item)
        except InvalidInput as error:
            return Failed.of(error)

    try:
        check_count(len(raw), limits.REQUESTS_PER_CALL, "requests a call", ("requests",))
        parsed = [attempt(item) for item in raw]
        decisions = iter(call.retry(lambda: decide([item for item in parsed if isinstance(item, Request)])))
    except SchedulerError as error:
        return [Failed.of(error)] * len(raw)
    return [item if isinstance(item, Failed) else next(decisions) for item in parsed]
