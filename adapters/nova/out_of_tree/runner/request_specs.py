"""Builds Nova's RequestSpec object from the JSON that the conductor sent."""

from __future__ import annotations

import functools
import json
from typing import Any

from nova import context, objects
from nova.objects import base
from nova.virt import hardware
from oslo_utils import versionutils

_NAME, _VERSION = "nova_object.name", "nova_object.version"


def build_spec(text: str, request_id: str) -> Any:
    """Return the spec. Its context has the ids of the user, the project and the request, and no token."""
    primitive = json.loads(text, object_hook=_with_known_version)
    fields = primitive["nova_object.data"]
    request_context = context.RequestContext(
        fields.get("user_id"), fields.get("project_id"), is_admin=False, request_id=request_id
    )
    spec = objects.RequestSpec.obj_from_primitive(primitive, context=request_context)
    # nova-api normally computes this field, but the spec of `explain --flavor` does not come from nova-api.
    if "numa_topology" not in spec:
        spec.numa_topology = hardware.numa_get_constraints(spec.flavor, spec.image)
    return spec


def _with_known_version(value: dict[str, Any]) -> dict[str, Any]:
    """Lower an object's version to one that the installed Nova knows, so that objects from a newer conductor load.

    The conductor is newer during an upgrade. Nova ignores the fields that it does not know.
    """
    if _VERSION in value and (newest_known := _newest_version(value[_NAME])):
        value[_VERSION] = min(value[_VERSION], newest_known, key=versionutils.convert_version_to_tuple)
    return value


@functools.cache
def _newest_version(name: str) -> str | None:
    classes = base.NovaObjectRegistry.obj_classes().get(name)
    return classes[0].VERSION if classes else None
