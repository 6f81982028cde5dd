"""Implements nova-scheduler's RPC methods. Only ids are read from a call's context, never its auth token."""

import logging
import re
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import oslo_messaging

from shardsched.adapters.nova.objects.request_spec import read_legacy_spec, read_spec
from shardsched.adapters.nova.refusals import Refusal
from shardsched.adapters.nova.rpc.errors import NoValidHost, raise_to_caller
from shardsched.adapters.nova.scheduling import selections, tenant_messages
from shardsched.adapters.nova.scheduling.destination_selector import DestinationSelector, NoHost, SelectCall
from shardsched.model.errors import SchedulerError

LOG = logging.getLogger(__name__)

_UUID = re.compile(r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_REQUEST_ID = re.compile(r"[\w.:-]{1,255}", re.ASCII)


class SchedulerEndpoint:
    target = oslo_messaging.Target(version="4.5")

    def __init__(
        self,
        selector: DestinationSelector,
        timeout: Callable[[], float],
        default_zone: str,
        aggregates_changed: Callable[[], None],
    ) -> None:
        self._selector, self._timeout, self._default_zone = selector, timeout, default_zone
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
        request_id = _read_id(context, "request_id") or f"req-{uuid.uuid4()}"
        global_id = _read_id(context, "global_request_id") or request_id
        try:
            spec = read_legacy_spec(request_spec, filter_properties) if spec_obj is None else read_spec(spec_obj)
            project, user = spec.project_id or context.get("project_id"), spec.user_id or context.get("user_id")
            instances = _parse_uuids(instance_uuids)
            wants_alternates = return_objects and return_alternates
            call = SelectCall(spec, instances, request_id, project, user, wants_alternates, deadline, global_id)
            choices = self._selector.select(call)
        except Exception as error:
            raise_to_caller(NoValidHost(_describe_failure(error, request_id)))
        LOG.debug("Request %s got %r", request_id, [ranked[0].node.name for ranked in choices])
        return selections.as_objects(choices, self._default_zone) if return_objects else selections.as_dicts(choices)

    def update_aggregates(self, _context: object, aggregates: object) -> None:
        self._aggregates_changed()

    def delete_aggregate(self, _context: object, aggregate: object) -> None:
        self._aggregates_changed()

    # These casts are ignored. `nova sync` reads the cell databases instead, even if a cell has a separate broker.

    def update_instance_info(self, _context: object, host_name: object, instance_info: object) -> None:
        pass

    def delete_instance_info(self, _context: object, host_name: object, instance_uuid: object) -> None:
        pass

    def sync_instance_info(self, _context: object, host_name: object, instance_uuids: object) -> None:
        pass


def _read_id(context: Mapping[str, Any], key: str) -> str | None:
    value = context.get(key)
    return value if isinstance(value, str) and _REQUEST_ID.fullmatch(value) else None


def _parse_uuids(value: object) -> list[str] | None:
    if not value:
        return None
    if isinstance(value, list | tuple) and all(isinstance(item, str) and _UUID.fullmatch(item) for item in value):
        return [item.lower() for item in value]
    raise Refusal("instance_uuids must be a list of uuids")


def _describe_failure(error: Exception, request_id: str) -> str:
    """Log the full cause, and return the part that a tenant may see."""
    if isinstance(error, NoHost):
        LOG.info("Request %s is refused: %s", request_id, " ".join(f"{error} {error.note}".split()))
        return f"{error.tenant_message} {error.note}".rstrip()
    if isinstance(error, Refusal | SchedulerError):
        LOG.warning("Request %s failed: %s", request_id, error)
        return tenant_messages.describe_error(error)
    LOG.error("Request %s failed", request_id, exc_info=error)
    return f"The scheduler failed with {type(error).__name__}; see its log."
