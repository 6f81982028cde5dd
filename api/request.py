"""What an orchestrator asks for."""

import hashlib
from typing import Literal

import msgspec

from shardsched.api.terms import Terms

Policy = Literal["affinity", "anti-affinity", "soft-affinity", "soft-anti-affinity"]


class Record(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The base of every value that users write: unchangeable, and strict about field names."""


class Flavor(Record, frozen=True):
    name: str | None = None
    extra_specs: dict[str, str] = {}


class Image(Record, frozen=True):
    name: str | None = None
    properties: dict[str, str] = {}


class Traits(Record, frozen=True):
    required: tuple[str, ...] = ()
    forbidden: tuple[str, ...] = ()


class Group(Record, frozen=True):
    name: str
    policy: Policy
    max_per_host: int | None = None

    @property
    def host_limit(self) -> int | None:
        """How many members one host may hold, or None for any number."""
        return self.max_per_host or (1 if self.policy == "anti-affinity" else None)

    @property
    def rule(self) -> str:
        """The policy in words. All members of a group share one."""
        return f"{self.policy} with max_per_host {self.host_limit}" if self.host_limit else self.policy


class Gang(Record, frozen=True):
    """`size` requests of one project, placed together or not at all."""

    name: str
    size: int


class DisruptionBudget(Record, frozen=True):
    """Limits how many of a project's instances with a budget of this name may be preempted or moved."""

    name: str
    max_unavailable: int | None = None
    min_available: int = 0


class Request(Record, frozen=True):
    """Instances of one shape, placed together or not at all. `resources` is per instance."""

    instances: tuple[str, ...]
    resources: dict[str, int]
    id: str = ""
    flavor: Flavor = Flavor()
    image: Image = Image()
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
    terms: Terms | None = None

    @property
    def shape(self) -> bytes:
        """The request without its id and instances, as canonical JSON. It leaves out what is one call's own."""
        terms = self.terms and msgspec.structs.replace(self.terms, digest="", offers=None)
        return _canonical(msgspec.structs.replace(self, id="", instances=(), terms=terms))

    @property
    def fingerprint(self) -> str:
        """Equal for two requests exactly when one repeats the other."""
        if self.profile is not None:
            # It says how to choose, not what is asked for, and a route may give a repeat another.
            return msgspec.structs.replace(self, profile=None).fingerprint
        content = _canonical((self.id, self.terms.digest)) if self.terms else self.shape
        return _digest(content + _canonical(sorted(self.instances)))

    @property
    def group_key(self) -> str | None:
        """Names the group in every shard. Two projects' groups of one name are different groups."""
        if self.group is None:
            return None
        return (
            foreign_group_key(self.group.name) if self.terms else _digest(_canonical((self.project, self.group.name)))
        )

    @property
    def gang_key(self) -> str | None:
        return _digest(_canonical(("gang", self.project, self.gang.name))) if self.gang else None

    @property
    def budget_key(self) -> str | None:
        budget = self.disruption_budget
        return _digest(_canonical(("budget", self.project, budget.name))) if budget else None


def foreign_group_key(uuid: str) -> str:
    """The `group_key` of a request with terms. Its group is named by a uuid, which needs no project."""
    return _digest(_canonical(uuid))


_canonical = msgspec.json.Encoder(order="deterministic").encode


def _digest(text: bytes) -> str:
    return hashlib.blake2b(text, digest_size=16).hexdigest()
