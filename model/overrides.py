"""What an adapter can ask beyond a native request. It is internal: callers and files cannot set it."""

from typing import Literal

import msgspec

from shardsched.model.numa.guest import DeviceProviders, Guest


class Within(msgspec.Struct, frozen=True, omit_defaults=True):
    """A node must be in one of these aggregates, or if `barred` in none. `step` names the rule in a funnel."""

    step: str
    aggregates: tuple[str, ...]
    barred: bool = False


class Terms(msgspec.Struct, frozen=True, omit_defaults=True):
    """The terms of a request whose fleet belongs to another system. They never hold a token or a URL.

    Under terms a request's `zone` only routes it, since `within` says what the zone means; `exclude` ignores case;
    and a node that is overfull in a class which the request does not use may still take it.
    """

    claim: Literal["hold", "none"] = "hold"
    """With "none", hosts are named and nothing is recorded."""

    digest: str = ""
    """Of the call as it arrived. A repeat has the same, although the lookups below may have changed since."""

    forced: bool = False
    """Skips the filters, the group's rules and being enabled, but not capacity, traits or `within`."""

    rebuild: bool = False
    """The instance is on the node already, so only the filters that judge its image apply."""

    cell: str | None = None
    """The only cell that will do, even if it is disabled."""

    dead_cells: tuple[str, ...] = ()
    """The cells of which nothing current is known."""

    preferred_cell: str | None = None
    nodes: tuple[str, ...] = ()
    """The names of the only nodes that will do."""

    lost_nodes: tuple[str, ...] = ()
    """The uuids of nodes on which the owner of the capacity has refused this request's claim."""

    within: tuple[Within, ...] = ()
    offers: dict[str, int] | None = None
    """By uuid, the only nodes that can supply `other_resources`, and to how many instances."""

    other_resources: dict[str, int] = {}
    other_traits: tuple[str, ...] = ()
    """What providers other than the node may supply. Routes see these two, and `offers` enforces them."""

    guest: Guest | None = None
    """The NUMA cells and PCI devices that the host itself will have to find."""

    device_offers: dict[str, tuple[DeviceProviders, ...]] | None = None
    """By uuid, the ways in which a node's providers can supply the guest's devices, if it is for them to."""

    group_hosts: dict[str, int] = {}
    """The members of the group that each host is known to hold, whatever the ledger says."""

    own_hosts: tuple[str, ...] = ()
    """Where the instance is now. Anti-affinity does not keep it from there."""

    present_host: str | None = None
    """For a move that keeps its flavor, the host that it leaves. That host's shard is tried before the route's."""

    hinted_hosts: dict[str, tuple[str, ...]] = {}
    """For each hint that names instances, the hosts that they are on."""

    image_id: str | None = None
    image_bytes: int = 0
