"""nova-scheduler's RPC methods. Of a call's context only ids are kept, and of its spec only what is read."""

import logging
import re
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import oslo_messaging

from shardsched.adapters.nova.objects.request_spec import read_legacy_spec, read_spec
from shardsched.adapters.nova.request_spec.cloud import Refusal
from shardsched.adapters.nova.rpc import selections
from shardsched.adapters.nova.rpc.errors import NoValidHost, answer_with
from shardsched.adapters.nova.scheduling import tenant_messages
from shardsched.adapters.nova.scheduling.destination_selector import Call, DestinationSelector, NoHost
from shardsched.model.decision import Refused
from shardsched.model.errors import SchedulerError

LOG = logging.getLogger(__name__)

_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_REQUEST_ID = re.compile(r"[\w.:-]{1,255}", re.ASCII)


class SchedulerEndpoint:
    target = oslo_messaging.Target(version="4.5")

    def __init__(
        self,
        booking: DestinationSelector,
        timeout: Callable[[], float],
        default_zone: str,
        aggregates_changed: Callable[[], None],
    ) -> None:
        self._booking, self._timeout, self._default_zone = booking, timeout, default_zone
        self._aggregates_changed = aggregates_changed

    def select_destinations(
        self,
        context: Mapping[str, Any],
        request_spec: object = None,
        filter_properties: object = None,
        spec_obj: object = None,
        instance_uuids: Any = None,
        return_objects: bool = False,
        return_alternates: bool = False,
    ) -> object:
        deadline = time.monotonic() + self._timeout()
        request_id = _id_in(context, "request_id") or f"req-{uuid.uuid4()}"
        try:
            spec = read_legacy_spec(request_spec, filter_properties) if spec_obj is None else read_spec(spec_obj)
            call = Call(
                spec,
                _uuids(instance_uuids),
                request_id,
                project=spec.project_id or context.get("project_id"),
                user=spec.user_id or context.get("user_id"),
                wants_alternates=return_objects and return_alternates,
                deadline=deadline,
                global_id=_id_in(context, "global_request_id") or request_id,
            )
            choices = self._booking.book(call)
        except Exception as error:
            answer_with(NoValidHost(_reason(error, request_id)))
        LOG.debug("Request %s got %r", request_id, [ranked[0].node.name for ranked in choices])
        return selections.as_objects(choices, self._default_zone) if return_objects else selections.as_dicts(choices)

    def update_aggregates(self, _context: object, aggregates: object) -> None:
        self._aggregates_changed()

    def delete_aggregate(self, _context: object, aggregate: object) -> None:
        self._aggregates_changed()

    # The mirror reads each host's instances in the cells, which also works where a cell has a broker of its own.

    def update_instance_info(self, _context: object, host_name: object, instance_info: object) -> None:
        pass

    def delete_instance_info(self, _context: object, host_name: object, instance_uuid: object) -> None:
        pass

    def sync_instance_info(self, _context: object, host_name: object, instance_uuids: object) -> None:
        pass


def _id_in(context: Mapping[str, Any], key: str) -> str | None:
    given = context.get(key)
    return given if isinstance(given, str) and _REQUEST_ID.fullmatch(given) else None


def _uuids(given: object) -> list[str] | None:
    if not given:
        return None
    if not isinstance(given, list | tuple) or not all(
        isinstance(each, str) and _UUID.fullmatch(each) for each in given
    ):
        raise Refusal("instance_uuids must be a list of uuids")
    return [each.lower() for each in given]


def _reason(error: Exception, request_id: str) -> str:
    """The log gets the whole cause, and the tenant what a tenant may know."""
    if isinstance(error, NoHost):
        LOG.info("Request %s is refused: %s", request_id, " ".join(f"{error} {error.note}".split()))
        refusal = error.refusal
        reason = (
            tenant_messages.of_refusal(refusal) if isinstance(refusal, Refused) else tenant_messages.of_failure(refusal)
        )
        return f"{reason} {error.note}".rstrip()
    if isinstance(error, Refusal | SchedulerError):
        LOG.warning("Request %s failed: %s", request_id, error)
        return tenant_messages.of_failure(error)
    LOG.error("Request %s failed", request_id, exc_info=error)
    return f"The scheduler failed with {type(error).__name__}; see its log."
