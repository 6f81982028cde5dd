"""The internal fields that an adapter such as Nova's can add to a request. API callers and files cannot set them."""

from enum import StrEnum
from typing import Any, Final, Literal

import msgspec

from shardsched.model.numa.guest import Guest
from shardsched.model.providers import ProviderQuery, SharingProvider

# Which metadata keys list a host's projects: `filter_tenant_id` alone, or every key that starts with it.
TenantKeyMatch = Literal["exact", "prefix"]


class Waiver(StrEnum):
    """A reason to skip some rules. Each filter and constraint lists the waivers under which it is skipped."""

    # An administrator chose the host. Capacity, traits and node rules still apply.
    FORCED_HOST = "forced_host"
    # The instance is already on the node and only its image changes.
    REBUILD = "rebuild"
    # The instance is resized on its current host, and none of its amounts grows.
    SHRINK = "shrink"
    # The request's `zone` is used only for routing. For a request from Nova, a `NodeRule` enforces the zone instead.
    ZONE = "zone"
    # A node may be chosen even if it is over capacity in a resource class that the request does not use.
    OVERFULL = "overfull"
    # The project's quota is not checked.
    QUOTA = "quota"
    # The instance is allowed to break rules such as anti-affinity, so `audit` does not blame the scheduler if it does.
    AUDIT = "audit"
    # The members of a server group may have different policies.
    GROUP_POLICY = "group_policy"


class NodeRule(msgspec.Struct, frozen=True, omit_defaults=True):
    """An adapter's rule that a node's `field` must have one of `values`, or with `negate`, none of them."""

    # The rule's name in a refusal's funnel (the host count after each filter).
    step_name: str = msgspec.field(name="step")
    field: Literal["name", "uuid", "lowercase_host", "cell", "cell_status", "aggregate", "hypervisor"]
    values: tuple[str, ...]
    # The message when no node passes.
    reason: str
    negate: bool = False
    # If True, a spread rule ignores a topology domain, such as a rack, unless some node there passes this node rule.
    limits_spread_domains: bool = msgspec.field(default=False, name="narrows_spread")
    # True if the rule only blocks new instances, so that a node that fails it may keep its current instances.
    blocks_only_new_instances: bool = msgspec.field(default=False, name="is_temporary")


class ExternalImage(msgspec.Struct, frozen=True):
    """An image in another system's catalogue. `size` is in bytes, or 0 if unknown."""

    id: str | None
    size: int


class Overrides(msgspec.Struct, frozen=True, omit_defaults=True):
    """An adapter's additions to a request. They are stored with its claims, so they must have no secret or URL."""

    # "final" makes an ordinary claim. "hold" makes a temporary claim that the adapter must confirm. With "none", hosts
    # are chosen but not claimed.
    claim_mode: Literal["final", "hold", "none"] = msgspec.field(default="final", name="claim")
    # A digest of the original call, by which a repeat of that call is recognized. The fields below cannot identify a
    # repeat, because the adapter looks them up anew for each call and may get different values.
    idempotency_key: str = ""
    waivers: frozenset[Waiver] = frozenset()
    node_rules: tuple[NodeRule, ...] = ()
    # Resources and traits that providers other than the node may supply. A route can match on these two fields, but
    # it is `provider_queries` that makes sure the resources and traits are available.
    provider_resources: dict[str, int] = {}
    provider_traits: tuple[str, ...] = ()
    # A node's providers must satisfy one of these queries. Earlier queries are preferred.
    provider_queries: tuple[ProviderQuery, ...] = ()
    # The suffixes of the queries' request groups, and the sharing providers that those groups could use. Both are left
    # out of `Request.shape`, the form of the request that claims store and that caches use as their key.
    provider_suffixes: tuple[str, ...] = ()
    sharing_providers: tuple[SharingProvider, ...] = ()
    # The NUMA cells and PCI devices that the host itself will assign.
    guest: Guest | None = None
    # The number of server group members on each host, according to the caller. These members count even if the database
    # has no record of them.
    known_members: dict[str, int] = {}
    # The hosts that the instance is on now. Anti-affinity does not keep it away from them.
    current_hosts: tuple[str, ...] = ()
    # A move's source host, whose shard is tried before the route's shards. It is None for a resize, because the new
    # flavor decides the shard.
    source_host: str | None = None
    image: ExternalImage | None = None
    # Data for the adapter's own filters and weighers.
    plugin_data: dict[str, tuple[str, ...]] = {}
    # The request as the other system sent it, for filters and weighers that were written for nova-scheduler. It is left
    # out of `Request.shape`, so it is not stored.
    original_request: str = ""
    # True if the caller of `explain` reads only whether the request fits, so the host counts need not be exact.
    is_fit_check: bool = False
    # A shard that the request tries although its route does not include that shard, as when the request names a host
    # there. Routing sets this field, and it is not stored.
    unrouted_shard: str | None = None
    # The ways to match a host's `filter_tenant_id` keys. The host must accept the project under every one of them.
    tenant_key_matches: tuple[TenantKeyMatch, ...] = ("prefix",)

    def __reduce_ex__(self, _protocol: object) -> Any:
        # msgspec omits a field from JSON only if its value is the default object itself, so a copy of a request must
        # keep NO_OVERRIDES. Returning a name makes pickle and copy use the global of that name.
        return "NO_OVERRIDES" if self is NO_OVERRIDES else self.__reduce__()

    def __deepcopy__(self, _memo: object) -> "Overrides":
        return self


NO_OVERRIDES: Final = Overrides()
