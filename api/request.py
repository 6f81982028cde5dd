"""What an orchestrator asks for."""

import hashlib
from typing import Literal

import msgspec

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

    @property
    def shape(self) -> bytes:
        """The request without its id and instances, as canonical JSON."""
        return _canonical(msgspec.structs.replace(self, id="", instances=()))

    @property
    def fingerprint(self) -> str:
        """Equal for two requests exactly when one repeats the other."""
        return _digest(self.shape + _canonical(sorted(self.instances)))

    @property
    def group_key(self) -> str | None:
        """Names the group in every shard. Two projects' groups of one name are different groups."""
        return _digest(_canonical((self.project, self.group.name))) if self.group else None


_canonical = msgspec.json.Encoder(order="deterministic").encode


def _digest(text: bytes) -> str:
    return hashlib.blake2b(text, digest_size=16).hexdigest()
