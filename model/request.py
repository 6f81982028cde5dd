"""What an orchestrator asks for."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from typing import Final, Literal, TypeVar

import msgspec

from shardsched.model.labels.selectors import RawSelector
from shardsched.model.numa.topology import CpuPool, DevicesWanted, Memory
from shardsched.model.overrides import Terms
from shardsched.model.resize import Change

T = TypeVar("T")
Policy = Literal["affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity"]

# As the label that a rule is `over`, it stands for the host's name.
HOST: Final = "host"


class InputStruct(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The base of every value that users write: unchangeable, and strict about field names."""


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
    name: str
    policy: Policy | None = None
    max_per_host: int | None = None
    over: str = HOST

    @property
    def binds_domain(self) -> bool:
        """Whether it has a hard policy over a label, such as a rack."""
        return self.over != HOST and self.policy in ("affinity", "anti-affinity")

    @property
    def binds_host(self) -> bool:
        """Whether all members must be on one host."""
        return self.policy == "affinity" and self.over == HOST

    @property
    def draws_together(self) -> bool:
        return self.policy in ("affinity", "soft-affinity")

    @property
    def host_limit(self) -> int | None:
        """How many members one host may hold, or None for any number."""
        return self.max_per_host or (1 if self.policy == "anti-affinity" else None)

    @property
    def rule(self) -> str:
        """The policy in words. All members of a group share one."""
        policy = (self.policy or "no policy") + ("" if self.over == HOST else f" over {self.over}")
        return f"{policy} with max_per_host {self.host_limit}" if self.host_limit else policy


class Preference(InputStruct, frozen=True):
    """Hosts whose labels match are preferred, by a `weight` from 1 to 100."""

    selector: RawSelector
    weight: int = 1


class Affinity(InputStruct, frozen=True):
    """About the project's instances whose labels match, in the same domain. A `weight` makes it a preference."""

    selector: RawSelector
    over: str = HOST
    weight: int | None = None


class Spread(InputStruct, frozen=True):
    """Keeps the request's group, or with a `selector` the project's matching instances, even over domains."""

    over: str
    max_skew: int = 1
    soft: bool = False
    selector: RawSelector | None = None
    min_domains: int = 1


class Gang(InputStruct, frozen=True):
    """`size` requests of one project, placed together or not at all."""

    name: str
    size: int


class DisruptionBudget(InputStruct, frozen=True):
    """Limits how many of a project's instances with a budget of this name may be preempted or moved."""

    name: str
    max_unavailable: int | None = None
    min_available: int = 0


def cached_per_request(read: Callable[["Request"], T]) -> Callable[["Request"], T]:
    """For what filters and the claim ask of the same request again and again."""
    name = f"{read.__module__}.{read.__qualname__}"

    @functools.wraps(read)
    def remembered(request: "Request") -> T:
        known: dict[str, T] = request.__dict__
        if name not in known:
            known[name] = read(request)
        return known[name]

    return remembered


class Request(InputStruct, frozen=True, dict=True):
    """Instances of one shape, placed together or not at all. `resources` is per instance. Do not change its maps."""

    instances: tuple[str, ...]
    resources: dict[str, int]
    id: str = ""
    flavor: Flavor = Flavor()
    image: Image = Image()
    images: tuple[str, ...] = ()
    project: str | None = None
    zone: str | None = None
    traits: Traits = Traits()
    hints: dict[str, str | tuple[str, ...]] = {}
    host: str | None = None
    exclude: tuple[str, ...] = ()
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
    lease: int | None = None
    own_resources: dict[str, int] | None = None
    """Internal: what was asked for, once `resources` includes the overhead of the runtime class."""

    terms: Terms | None = None
    change: Change | None = None

    @property
    def wants_parts(self) -> bool:
        """Whether it is given particular CPUs, memory nodes or devices."""
        return bool(self.cpu_pools or self.memory or self.devices)

    @property
    def has_neighbours(self) -> bool:
        """Whether it can see, or be seen by, other instances, beyond a group's rules over hosts."""
        return bool(
            self.labels
            or self.affinity
            or self.anti_affinity
            or self.spread
            or (self.group and self.group.over != HOST)
        )

    @functools.cached_property
    def shape(self) -> bytes:
        """The request without its id and instances, as canonical JSON. It leaves out what is one call's own."""
        terms = self.terms and msgspec.structs.replace(self.terms, digest="", offers=None, device_offers=None)
        return canonical(msgspec.structs.replace(self, id="", instances=(), terms=terms, change=None))

    @property
    def fingerprint(self) -> str:
        """Equal for two requests exactly when one repeats the other."""
        if self.profile is not None:
            # It says how to choose, not what is asked for, and a route may give a repeat another.
            return msgspec.structs.replace(self, profile=None).fingerprint
        if self.own_resources is not None:
            # The overhead may have been configured anew since the first copy.
            return msgspec.structs.replace(self, resources=self.own_resources, own_resources=None).fingerprint
        content = canonical((self.id, self.terms.digest)) if self.terms else self.shape
        return _digest(content + canonical(sorted(self.instances)))

    @functools.cached_property
    def group_key(self) -> str | None:
        """Names the group in every shard. Two projects' groups of one name are different groups."""
        if self.group is None:
            return None
        return foreign_group_key(self.group.name) if self.terms else digest_of((self.project, self.group.name))

    @property
    def gang_key(self) -> str | None:
        return digest_of(("gang", self.project, self.gang.name)) if self.gang else None

    @property
    def budget_key(self) -> str | None:
        budget = self.disruption_budget
        return digest_of(("budget", self.project, budget.name)) if budget else None


def total(requests: Iterable[Request]) -> dict[str, int]:
    """What all their instances ask for."""
    amounts: dict[str, int] = {}
    for request in requests:
        for name, amount in request.resources.items():
            amounts[name] = amounts.get(name, 0) + amount * len(request.instances)
    return amounts


def foreign_group_key(uuid: str) -> str:
    """The `group_key` of a request with terms. Its group is named by a uuid, which needs no project."""
    return digest_of(uuid)


canonical = msgspec.json.Encoder(order="deterministic").encode


def digest_of(value: object) -> str:
    """Some are stored, so it must never change."""
    return _digest(canonical(value))


def _digest(text: bytes) -> str:
    return hashlib.blake2b(text, digest_size=16).hexdigest()
