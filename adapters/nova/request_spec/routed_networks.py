"""Routed networks: a segment reaches only some hosts, and Neutron keeps those in an aggregate."""

from typing import Any
from urllib.parse import quote

from shardsched.adapters.nova.objects.request_spec import NetworkRequest
from shardsched.adapters.nova.request_spec.cloud import Networks, Refusal, Unsupported
from shardsched.model.errors import quoted

# These stand in a request for "no network" and "whichever the project gets".
_NO_NETWORK = (None, "", "none", "auto")


def segment_aggregates(wanted: NetworkRequest, networks: Networks | None) -> tuple[str, ...]:
    """The aggregates whose hosts reach the port or network. None at all means that it is not routed."""
    if not wanted.port_id and wanted.network_id in _NO_NETWORK:
        return ()
    if networks is None:
        raise Unsupported("query_placement_for_routed_network_aggregates is set, but there is no way to ask Neutron")
    uuids: list[str] = []
    for segment in _segments(wanted, networks):
        found = networks.placement(f"/resource_providers/{quote(segment, safe='')}/aggregates")
        if not found or not found["aggregates"]:
            raise Refusal(f"a segment of the routed network or port {quoted(_id_of(wanted))} has no aggregate")
        uuids += found["aggregates"]
    return tuple(sorted(set(uuids)))


def _segments(wanted: NetworkRequest, networks: Networks) -> set[str]:
    def get(path: str, name: str, key: str) -> Any:
        if (body := networks.neutron(f"/v2.0/{path}{quote(name, safe='')}")) is None:
            raise Refusal(f"Neutron does not know the network or port {quoted(_id_of(wanted))}")
        return body[key]

    network = wanted.network_id or ""
    if wanted.port_id:
        port = get("ports/", wanted.port_id, "port")
        network = port["network_id"]
        # A port that has an address is bound to the segment of that address.
        if port["fixed_ips"]:
            return {get("subnets/", port["fixed_ips"][0]["subnet_id"], "subnet").get("segment_id")} - {None}
    return {subnet.get("segment_id") for subnet in get("subnets?network_id=", network, "subnets")} - {None}


def _id_of(wanted: NetworkRequest) -> str | None:
    return wanted.port_id or wanted.network_id
