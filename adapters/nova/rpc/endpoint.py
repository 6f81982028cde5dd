"""Implements nova-scheduler's RPC methods."""

import logging
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import oslo_messaging

from shardsched.adapters.nova.notifications.notifier import SchedulerNotifier
from shardsched.adapters.nova.notifications.payloads import with_instance_uuid
from shardsched.adapters.nova.objects.context import RequestContext
from shardsched.adapters.nova.objects.request_spec import read_legacy_spec, read_spec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.rpc.abandoned_calls import AbandonedCalls, RouterStopping
from shardsched.adapters.nova.rpc.errors import NoValidHost, raise_to_caller
from shardsched.adapters.nova.scheduling import selections, tenant_messages
from shardsched.adapters.nova.scheduling.destination_selector import DestinationSelector, NoHost, SelectCall
from shardsched.conf.settings import RouterSettings
from shardsched.model.errors import SchedulerError, Unreachable
from shardsched.rpc.callers import Caller, current_caller

LOG = logging.getLogger(__name__)

_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")


class SchedulerEndpoint:
    """The RPC endpoint that Nova calls in place of nova-scheduler's SchedulerManager."""

    target = oslo_messaging.Target(version="4.5")

    def __init__(
        self,
        selector: DestinationSelector,
        settings: Callable[[], RouterSettings],
        default_zone: str,
        aggregates_changed: Callable[[], None],
        abandoned_calls: AbandonedCalls | None = None,
        notifier: SchedulerNotifier | None = None,
    ) -> None:
        self._selector, self._settings, self._default_zone = selector, settings, default_zone
        self._aggregates_changed, self._abandoned_calls, self._notifier = aggregates_changed, abandoned_calls, notifier

    def select_destinations(
        self,
        context: Mapping[str, Any],
        request_spec: object = None,
        filter_properties: object = None,
        spec_obj: Any = None,
        instance_uuids: Any = None,
        return_objects: bool = False,
        return_alternates: bool = False,
    ) -> object:
        call_context, settings = RequestContext(context), self._settings()
        deadline, request_id = time.monotonic() + settings.timeout, call_context.request_id
        with call_context.ids_in_log_lines():
            try:
                spec = read_legacy_spec(request_spec, filter_properties) if spec_obj is None else read_spec(spec_obj)
                project, user = spec.project_id or context.get("project_id"), spec.user_id or context.get("user_id")
                instances = _parse_uuids(instance_uuids)
                wants_alternates = return_objects and return_alternates
                global_id = call_context.global_request_id or request_id
                call = SelectCall(spec, instances, request_id, project, user, wants_alternates, deadline, global_id)
                if not self._should_schedule(call, call_context):
                    return None
                # `_should_schedule` may have waited for the caller to reconnect, so start the timeout again.
                call = replace(call, deadline=time.monotonic() + settings.timeout)
                choices = self._select(call, call_context, spec_obj)
            except Exception as error:
                cause = _describe_failure(error, request_id, in_detail=settings.detailed_faults)
                raise_to_caller(NoValidHost(f"{cause} (Request {request_id})"))
            LOG.debug("Request %s got %r", request_id, [instance_choices[0].node.name for instance_choices in choices])
        return selections.as_objects(choices, self._default_zone) if return_objects else selections.as_dicts(choices)

    def update_aggregates(self, _context: object, aggregates: object) -> None:
        self._aggregates_changed()

    def delete_aggregate(self, _context: object, aggregate: object) -> None:
        self._aggregates_changed()

    # These casts are ignored. The service `shardsched nova sync` reads the instances from the cells' databases instead,
    # which also works for a cell that has a separate broker.

    def update_instance_info(self, _context: object, host_name: object, instance_info: object) -> None:
        pass

    def delete_instance_info(self, _context: object, host_name: object, instance_uuid: object) -> None:
        pass

    def sync_instance_info(self, _context: object, host_name: object, instance_uuids: object) -> None:
        pass

    def _should_schedule(self, call: SelectCall, context: RequestContext) -> bool:
        """Return True if the caller still waits for an answer, and raise SchedulerError if it has given up.

        If the router stops before it can tell, put the call back in the broker's queue and return False.
        """
        if not ((caller := current_caller.get()) and self._abandoned_calls):
            return True
        try:
            proof = self._abandoned_calls.find_proof_of_abandonment(caller, context, call.instances or ())
        except RouterStopping:
            self._requeue(call, caller)
            return False
        if proof:
            self._drop(call, f"the call waited in the queue and was dropped, because {proof}")
        return True

    def _requeue(self, call: SelectCall, caller: Caller) -> None:
        cause = "the router stopped while it waited for the caller to reconnect"
        try:
            caller.requeue_call()
        except Unreachable as error:
            self._drop(call, f"{cause}, and could not put the call back in the queue: {error}")
        LOG.info("Request %s is back in the queue, because %s", call.request_id, cause)

    def _drop(self, call: SelectCall, reason: str) -> NoReturn:
        self._selector.record_dropped(call, reason)
        raise SchedulerError(reason)

    def _select(self, call: SelectCall, context: RequestContext, spec_obj: Any) -> selections.NodeSelections:
        if not (self._notifier and spec_obj):
            return self._selector.select(call)
        self._notifier.notify("start", context, spec_obj)
        choices = self._selector.select(call)
        # As in nova-scheduler, the "end" notification names the last server of a multi-create.
        last_spec = with_instance_uuid(spec_obj, call.instances[-1]) if call.instances else spec_obj
        self._notifier.notify("end", context, last_spec)
        return choices


def _parse_uuids(value: object) -> list[str] | None:
    if not value:
        return None
    if isinstance(value, list | tuple) and all(isinstance(item, str) and _UUID.fullmatch(item) for item in value):
        return [item.lower() for item in value]
    raise Refusal("instance_uuids must be a list of uuids")


def _describe_failure(error: Exception, request_id: str, *, in_detail: bool) -> str:
    """Log the full cause, and return the part that a tenant may see."""
    if isinstance(error, NoHost):
        LOG.info("Request %s is refused: %s", request_id, " ".join(f"{error} {error.note}".split()))
        note = error.note  # If it is set, it says that the hosts of unreachable cells were left out.
        if note and not in_detail:
            note = "Some hosts cannot be reached at the moment."
        return f"{error.tenant_message} {note}".rstrip()
    if isinstance(error, Refusal | SchedulerError):
        LOG.warning("Request %s failed: %s", request_id, error)
    else:
        LOG.error("Request %s failed", request_id, exc_info=error)
    return tenant_messages.describe_error(error, in_detail=in_detail)
