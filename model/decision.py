"""The scheduler's answers to a request: placed, refused or failed, and the explanation of a dry run."""

import msgspec

from shardsched.model.errors import ErrorCode, SchedulerError


class DeviceShare(msgspec.Struct, frozen=True):
    """A share of one device: `milli` thousandths of it. `node` is the device's NUMA node."""

    id: str
    model: str
    node: int
    milli: int


class Placement(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """The host that was chosen for one instance.

    `alternates` are the next best hosts, and are not claimed.
    The fields from `cpusets` to `devices` are set for a request with CPU pools, a memory policy or devices.
    `needed_images` (the images that the host must pull) and `startup_seconds` are None unless the inventory has the
    size of one of the request's images.
    `nodes` has the uuids of the chosen node and then of the alternates. It is set only for a request that comes from an
    adapter, such as Nova's.
    """

    instance: str
    host: str
    alternates: tuple[str, ...]
    cpusets: dict[str, str] = {}
    cpu_shares: dict[str, int] = {}
    memory_nodes: str = ""
    huge_pages: dict[str, int] = {}
    devices: tuple[DeviceShare, ...] = ()
    needed_images: tuple[str, ...] | None = None
    startup_seconds: float | None = None
    nodes: tuple[str, ...] = ()


class FunnelStep(msgspec.Struct, frozen=True):
    """One step of a funnel (the host count after each filter): the filter's name and the number of hosts `left`."""

    step: str
    left: int


class Placed(msgspec.Struct, frozen=True, tag_field="status", tag="placed"):
    """The answer when every instance of the request got a host."""

    shard: str
    placements: tuple[Placement, ...]


class Refused(msgspec.Struct, frozen=True, kw_only=True, tag_field="status", tag="refused"):
    """The answer when no host fits. The funnel lists each step that removed hosts, and ends with no host left."""

    shard: str
    error: ErrorCode = ErrorCode.NO_VALID_HOST
    message: str
    funnel: tuple[FunnelStep, ...]


class Failed(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="status", tag="error"):
    """The answer when a request could not be decided."""

    error: ErrorCode
    message: str
    shard: str | None = None

    @classmethod
    def of(cls, error: SchedulerError, shard: str | None = None) -> "Failed":
        return cls(error.code, str(error), shard)


class InProgress(Failed, frozen=True):
    """The answer when a request is sent again while its claims are still waiting for the permit and bind plugins.

    The request's outcome is not known yet. Callers receive this answer as a plain Failed.
    """


Decision = Placed | Refused | Failed


class WeigherShare(msgspec.Struct, frozen=True):
    """One weigher's contribution to a host's score: `share` = `multiplier` * (`raw` normalized to 0..1)."""

    weigher: str
    raw: float
    multiplier: float
    share: float


class Candidate(msgspec.Struct, frozen=True):
    """A host that passed the filters, with its score and each weigher's contribution to that score."""

    host: str
    score: float
    shares: tuple[WeigherShare, ...]


class FailedRule(msgspec.Struct, frozen=True):
    rule: str  # The filter's name as a funnel shows it, or else `route` or `quota`.
    reason: str


class NodeTrial(msgspec.Struct, frozen=True):
    """The result of a dry run of a request's first instance on one node. It fits if `failed_rules` is empty."""

    host: str
    node: str
    shard: str
    failed_rules: tuple[FailedRule, ...]
    rank: int | None = None  # The node's rank by score, if it was scored. The best is 1, and tied nodes share a rank.
    candidate: Candidate | None = None
    # Problems that break no rule but may still make a build fail, such as a host not mapped to its Nova cell.
    warnings: tuple[str, ...] = ()


class ShardTrial(msgspec.Struct, frozen=True, tag_field="status", tag="tried"):
    """The result of a dry run of a request in one shard."""

    shard: str
    fits: bool
    message: str
    funnel: tuple[FunnelStep, ...] = ()  # For the instance that found no host, or else for the first instance.
    best: tuple[Candidate, ...] = ()  # The best hosts for the first instance.
    tied: int = 0  # The number of hosts that share the best score.
    profile: str | None = None
    # Why each filter removed hosts, by filter name. If a filter left no hosts, its reason is in `message` instead.
    reasons: dict[str, str] = {}
    nodes: tuple[NodeTrial, ...] = ()  # The nodes of the host that the caller asked about.


class Explanation(msgspec.Struct, frozen=True, tag_field="status", tag="explained"):
    """How a request would be decided now.

    `route` is the matching route, if any, and `shards` are in the order in which they are tried.
    `shard` is the shard that would place the request, or else the first shard that refused it. The fields from `fits`
    to `tied`, and also `profile` and `reasons`, describe that shard. `others` describes the other shards that
    were asked. `nodes` describes the host that the caller asked about, whatever its shard.
    """

    route: str | None
    route_reason: str
    shards: tuple[str, ...]
    shard: str
    fits: bool
    message: str
    funnel: tuple[FunnelStep, ...]
    best: tuple[Candidate, ...]
    tied: int
    others: tuple[ShardTrial, ...]
    profile: str | None = None
    reasons: dict[str, str] = {}
    nodes: tuple[NodeTrial, ...] = ()
