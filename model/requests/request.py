"""A request for hosts, and the types of its fields."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from typing import Any, Final, Literal, TypeVar

import msgspec

from shardsched.model.input_struct import InputStruct
from shardsched.model.numa.topology import CpuPool, DevicesWanted, Memory
from shardsched.model.requests.overrides import NO_OVERRIDES, Overrides, Waiver
from shardsched.model.requests.resize import InstanceChange
from shardsched.model.requests.shape_cache import ShapeCache
from shardsched.model.selectors import RawSelector

T = TypeVar("T")
Policy = Literal["affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity"]

# The topology key that stands for the host's name rather than for a label.
HOST: Final = "host"


class Flavor(InputStruct, frozen=True):
    name: str | None = None
    extra_specs: dict[str, str] = {}


class Image(InputStruct, frozen=True):
    name: str | None = None
    properties: dict[str, str] = {}


class Traits(InputStruct, frozen=True):
    required: tuple[str, ...] = ()
    forbidden: tuple[str, ...] = ()


class Group(InputStruct, frozen=True):
    """A server group, as in Nova."""

    name: str
    policy: Policy | None = None
    max_per_host: int | None = None
    over: str = HOST  # The topology key: the policy applies to each host, or to each value of a label such as `rack`.

    @property
    def requires_one_host(self) -> bool:
        return self.policy == "affinity" and self.over == HOST

    @property
    def prefers_colocation(self) -> bool:
        return self.policy in ("affinity", "soft-affinity")

    @property
    def host_limit(self) -> int | None:
        """The number of members that one host may have, or None for no limit."""
        return self.max_per_host or (1 if self.policy == "anti-affinity" else None)

    @property
    def rule(self) -> str:
        """The policy as text. It must be the same for all members of a group."""
        policy = (self.policy or "no policy") + ("" if self.over == HOST else f" over {self.over}")
        return f"{policy} with max_per_host {self.host_limit}" if self.host_limit else policy


class Preference(InputStruct, frozen=True):
    """A preference for hosts whose labels match, with a `weight` from 1 to 100."""

    selector: RawSelector
    weight: int = 1


class Affinity(InputStruct, frozen=True):
    """An affinity or anti-affinity rule for the project's matching instances. With a `weight`, it is a preference."""

    selector: RawSelector
    over: str = HOST  # The topology key.
    weight: int | None = None


class Spread(InputStruct, frozen=True):
    """Spreads the request's server group, or the instances that match `selector`, evenly over topology domains."""

    over: str  # The topology key.
    max_skew: int = 1
    soft: bool = False
    selector: RawSelector | None = None
    min_domains: int = 1
    honor_taints: bool = False  # If true, a domain counts only if it has a host whose taints the request tolerates.


class Gang(InputStruct, frozen=True):
    """A set of `size` requests from one project that are placed together or not at all."""

    name: str
    size: int


class DisruptionBudget(InputStruct, frozen=True):
    """Limits preemptions and moves. Instances share a budget if they have the same project and budget `name`."""

    name: str
    max_unavailable: int | None = None
    min_available: int = 0


def cached_per_shape(read: Callable[["Request"], T]) -> Callable[["Request"], T]:
    """Cache a function that reads only a request's `shape` and `waivers`. Callers must not modify its results."""

    @functools.wraps(read)
    def cached(request: "Request") -> T:
        results: dict[object, T] = request.shape_results
        if read not in results:
            results[read] = read(request)
        return results[read]

    return cached


_results_by_shape: ShapeCache[dict[object, Any]] = ShapeCache()


class Request(InputStruct, frozen=True, dict=True):
    """A request for identical instances that each need `resources`. Either all of them are placed, or none is.

    Do not modify a request's dicts.
    """

    instances: tuple[str, ...]
    resources: dict[str, int]
    id: str = ""
    flavor: Flavor = Flavor()
    image: Image = Image()
    images: tuple[str, ...] = ()  # The names of further images that the instance needs besides `image`.
    project: str | None = None
    zone: str | None = None
    traits: Traits = Traits()
    hints: dict[str, str | tuple[str, ...]] = {}
    host: str | None = None
    exclude: tuple[str, ...] = ()  # The hosts that must not be chosen.
    group: Group | None = None
    profile: str | None = None
    priority: int = 0
    gang: Gang | None = None
    disruption_budget: DisruptionBudget | None = None
    labels: dict[str, str] = {}
    host_selector: RawSelector | tuple[RawSelector, ...] | None = None
    host_preferences: tuple[Preference, ...] = ()
    tolerations: tuple[str, ...] = ()
    affinity: tuple[Affinity, ...] = ()
    anti_affinity: tuple[Affinity, ...] = ()
    spread: tuple[Spread, ...] = ()
    cpu_pools: tuple[CpuPool, ...] = ()
    memory: Memory | None = None
    devices: tuple[DevicesWanted, ...] = ()
    runtime_class: str | None = None
    lease: int | None = None  # Seconds after which the claims expire, unless they are confirmed.
    own_resources: dict[str, int] | None = None
    """Internal. The resources without the runtime class's overhead. Set when that overhead is added to `resources`."""

    overrides: Overrides = NO_OVERRIDES  # Internal. The fields that an adapter adds.
    change: InstanceChange | None = None  # Internal. Set for a resize, move or reschedule of a placed instance.

    @property
    def needs_assignment(self) -> bool:
        """True if the scheduler must choose specific CPUs, memory nodes or devices for the request."""
        return bool(self.cpu_pools or self.memory or self.devices)

    @property
    def is_from_adapter(self) -> bool:
        """True if an adapter made the request for another system, which has its own records and its own tenants."""
        return self.overrides.claim_mode != "final"  # "final" is the mode of an ordinary claim.

    @property
    def may_have_claims(self) -> bool:
        """True if the instances may already have claims. An adapter's request may be a move without saying so."""
        return self.change is not None or self.is_from_adapter

    @property
    def waivers(self) -> frozenset[Waiver]:
        """The request's reasons to skip some rules, such as a forced host."""
        waivers = self.overrides.waivers
        return waivers | {Waiver.SHRINK} if self.change and self.change.only_shrinks else waivers

    def with_overrides(self, **changes: Any) -> "Request":
        return msgspec.structs.replace(self, overrides=msgspec.structs.replace(self.overrides, **changes))

    def with_unrouted_shard(self, shard: str | None) -> "Request":
        """Return the request with a new `unrouted_shard`. None clears that field.

        An unrouted shard is one that the request tries although the request's route does not include it.
        """
        if shard == self.overrides.unrouted_shard:
            return self
        overrides = msgspec.structs.replace(self.overrides, unrouted_shard=shard)
        # `shape` omits the overrides only if they are the object NO_OVERRIDES itself, and not merely equal to it.
        return msgspec.structs.replace(self, overrides=NO_OVERRIDES if overrides == NO_OVERRIDES else overrides)

    @functools.cached_property
    def shape(self) -> bytes:
        """The request as canonical JSON, without its id, its instances and other data that is specific to one call.

        Requests with the same shape share cached work, and each claim stores its request's shape.
        """
        common = self.with_unrouted_shard(None)
        if self.is_from_adapter:
            common = common.with_overrides(
                idempotency_key="", original_request="", provider_suffixes=(), sharing_providers=()
            )
        return canonical_json(msgspec.structs.replace(common, id="", instances=(), change=None))

    @functools.cached_property
    def shape_results(self) -> dict[object, Any]:
        """The results of the functions that `cached_per_shape` decorates, shared with requests of the same shape."""
        key = self.shape, self.waivers
        if (results := _results_by_shape.get(key)) is None:
            _results_by_shape.put(key, results := {})
        return results

    @property
    def fingerprint(self) -> str:
        """A digest that two requests share if, and only if, one is a repeat of the other."""
        if self.profile is not None:
            # The profile is ignored. It affects only the choice of host, and routing may choose a different profile
            # when the request is sent again.
            return msgspec.structs.replace(self, profile=None).fingerprint
        if self.own_resources is not None:
            # The runtime class's overhead is ignored. It may have been reconfigured since the request was first sent.
            return msgspec.structs.replace(self, resources=self.own_resources, own_resources=None).fingerprint
        content = canonical_json((self.id, self.overrides.idempotency_key)) if self.is_from_adapter else self.shape
        return _digest(content + canonical_json(sorted(self.instances)))

    @property
    def group_key(self) -> str | None:
        """The server group's database key. Groups with the same name in different projects have different keys."""
        return _group_key(self) if self.group else None

    @property
    def gang_key(self) -> str | None:
        return digest_of(("gang", self.project, self.gang.name)) if self.gang else None

    @property
    def budget_key(self) -> str | None:
        budget = self.disruption_budget
        return digest_of(("budget", self.project, budget.name)) if budget else None


@cached_per_shape
def _group_key(request: Request) -> str:
    assert request.group
    name = request.group.name
    return external_group_key(name) if request.is_from_adapter else digest_of((request.project, name))


def total_resources(requests: Iterable[Request]) -> dict[str, int]:
    amounts: dict[str, int] = {}
    for request in requests:
        for name, amount in request.resources.items():
            amounts[name] = amounts.get(name, 0) + amount * len(request.instances)
    return amounts


def external_group_key(uuid: str) -> str:
    """Return the `group_key` for an adapter's request. A uuid names the server group, so no project is needed."""
    return digest_of(uuid)


canonical_json = msgspec.json.Encoder(order="deterministic").encode


def digest_of(value: object) -> str:
    """Return a digest of a value. Digests are stored, so the algorithm must never change."""
    return _digest(canonical_json(value))


def _digest(text: bytes) -> str:
    return hashlib.blake2b(text, digest_size=16).hexdigest()
