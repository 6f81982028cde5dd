"""Filters for the scheduler hints that place an instance near other instances or away from them.

The hints `same_host` and `different_host` name instances. The translation of the RequestSpec has already looked up
those instances' hosts, and put the host names in the request's `overrides.plugin_data`.

In the filters, `reads_use = False` says that the result does not depend on the hosts' usage, so it can be cached.
"""

import ipaddress

import numpy as np

from shardsched.engine import Filter, HostTable, Mask
from shardsched.model.hosts.fleet import Node
from shardsched.model.requests.request import Request
from shardsched.model.text.phrases import abbreviate


class SameHostFilter(Filter):
    reads_use = False
    requires_specific_hosts = True  # This makes a refusal also say why other filters reject the hint's hosts.

    def applies(self, request: Request) -> bool:
        return "same_host" in request.overrides.plugin_data

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return hosts.named(request.overrides.plugin_data["same_host"])

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return _describe_hint(request, "same_host")


class DifferentHostFilter(Filter):
    reads_use = False

    def applies(self, request: Request) -> bool:
        return "different_host" in request.overrides.plugin_data

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return ~hosts.named(request.overrides.plugin_data["different_host"])

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        return _describe_hint(request, "different_host")


class SimpleCIDRAffinityFilter(Filter):
    """Passes the hosts whose address is in the network that the hints `build_near_host_ip` and `cidr` describe."""

    reads_use = False

    def applies(self, request: Request) -> bool:
        return bool(request.hints.get("build_near_host_ip"))

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        if (network := _network(request)) is None:
            return np.zeros(len(hosts), bool)
        if network.version == 4:
            # The first argument is the key under which the host table caches the column.
            addresses = hosts.column(_ipv4_number, _ipv4_number)
            return (int(network.network_address) <= addresses) & (addresses <= int(network.broadcast_address))
        # An IPv6 address is too wide for a column of numbers.
        key = type(self), network
        return hosts.where(key, lambda node: (address := _address(node)) is not None and address in network)

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        if (network := _network(request)) is None:
            return "the hints build_near_host_ip and cidr are not a valid network"
        return f"none has an address in {network}"

    def reason_for_host(self, hosts: HostTable, request: Request, row: int) -> str:
        if (network := _network(request)) is None:
            return super().reason_for_host(hosts, request, row)
        return f"its address {_address(hosts.nodes[row])} is not in {network}"


def _describe_hint(request: Request, hint: str) -> str:
    hosts = abbreviate(sorted(set(request.overrides.plugin_data[hint]))) or "no host"
    return f"the instances that the hint {hint} names are on {hosts}"


def _network(request: Request) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    address, cidr_suffix = request.hints["build_near_host_ip"], request.hints.get("cidr", "/24")
    try:
        return ipaddress.ip_network(f"{address}{cidr_suffix}", strict=False)
    except ValueError:
        return None


def _address(node: Node) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(str(node.attributes.get("host_ip")))
    except ValueError:
        return None


def _ipv4_number(node: Node) -> float:
    address = _address(node)
    return int(address) if address and address.version == 4 else -1
