"""Finds the aggregates of a routed network.

For each segment of the network, Neutron keeps an aggregate of the hosts that can reach that segment.
"""

from typing import Any
from urllib.parse import quote

from shardsched.adapters.nova.objects.request_spec import NetworkRequest
from shardsched.adapters.nova.refusals import Refusal, Unsupported
from shardsched.adapters.nova.request_spec.cloud import NetworkServices
from shardsched.model.errors import quoted

# In a network request, these values mean "no network" or "allocate one automatically".
_NO_NETWORK = (None, "", "none", "auto")


def segment_aggregates(request: NetworkRequest, services: NetworkServices | None) -> tuple[str, ...]:
    """Return the aggregates whose hosts reach the port or network. The result is empty if the network is not routed."""
    if not request.port_id and request.network_id in _NO_NETWORK:
        return ()
    if services is None:
        reason = "query_placement_for_routed_network_aggregates is set, but Neutron is not configured"
        raise Unsupported(reason, "the scheduler cannot look up the server's networks")
    uuids: set[str] = set()
    subject = f"network or port {quoted(request.port_id or request.network_id)}"
    for segment in _segments(request, services, subject):
        body = services.placement(f"/resource_providers/{quote(segment, safe='')}/aggregates")
        if not body or not body["aggregates"]:
            reason = f"a segment of the routed {subject} has no aggregate"
            raise Refusal(reason, f"no host is known to reach the {subject}")
        uuids.update(body["aggregates"])
    return tuple(sorted(uuids))


def _segments(request: NetworkRequest, services: NetworkServices, subject: str) -> set[str]:
    def get(path_prefix: str, resource_id: str, key: str) -> Any:
        if (body := services.neutron(f"/v2.0/{path_prefix}{quote(resource_id, safe='')}")) is None:
            raise Refusal.shown_to_tenant(f"Neutron does not know the {subject}")
        return body[key]

    network = request.network_id or ""
    if request.port_id:
        port = get("ports/", request.port_id, "port")
        network = port["network_id"]
        # A port that has an address is bound to the segment of that address.
        if port["fixed_ips"]:
            return {get("subnets/", port["fixed_ips"][0]["subnet_id"], "subnet").get("segment_id")} - {None}
    return {subnet.get("segment_id") for subnet in get("subnets?network_id=", network, "subnets")} - {None}
