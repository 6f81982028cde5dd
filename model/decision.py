"""What the scheduler answers to a request."""

import msgspec

from shardsched.model.errors import ErrorCode, SchedulerError


class DeviceShare(msgspec.Struct, frozen=True):
    """`milli` thousandths of one device, which is on that NUMA `node`."""

    id: str
    model: str
    node: int
    milli: int


class Placement(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """`alternates` are the next best hosts. They are not claimed.

    `nodes` is for adapters, and otherwise empty: the uuid of the chosen node, then that of each alternate.
    The fields from `cpusets` to `devices` are for a request with pools, a memory policy or devices.
    `needed_images` and `startup_seconds` are None unless the request has a known image.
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
    step: str
    left: int


class Placed(msgspec.Struct, frozen=True, tag_field="status", tag="placed"):
    shard: str
    placements: tuple[Placement, ...]


class Refused(msgspec.Struct, frozen=True, kw_only=True, tag_field="status", tag="refused"):
    """No host will do. The funnel has each step that removed hosts, and ends at the one that left none."""

    shard: str
    error: ErrorCode = ErrorCode.NO_VALID_HOST
    message: str
    funnel: tuple[FunnelStep, ...]


class Failed(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="status", tag="error"):
    error: ErrorCode
    message: str
    shard: str | None = None

    @classmethod
    def of(cls, error: SchedulerError, shard: str | None = None) -> "Failed":
        return cls(error.code, str(error), shard)


class InProgress(Failed, frozen=True):
    """The request's claims are provisional, so its fate is not known yet. A caller sees a plain Failed."""


Decision = Placed | Refused | Failed


class Share(msgspec.Struct, frozen=True):
    """One weigher's part in a host's score: `share` is `multiplier` times `raw` normalised to 0..1."""

    weigher: str
    raw: float
    multiplier: float
    share: float


class Candidate(msgspec.Struct, frozen=True):
    host: str
    score: float
    shares: tuple[Share, ...]


class ShardTrial(msgspec.Struct, frozen=True, tag_field="status", tag="tried"):
    """What one shard would do with a request.

    `funnel` has every step that applies, and `best` the best hosts, for the first instance. If some instance
    finds no host, the funnel is that instance's. `tied` counts the hosts that have the best score.
    """

    shard: str
    fits: bool
    message: str
    funnel: tuple[FunnelStep, ...] = ()
    best: tuple[Candidate, ...] = ()
    tied: int = 0
    profile: str | None = None


class Explanation(msgspec.Struct, frozen=True, tag_field="status", tag="explained"):
    """How a request would be decided now.

    `route` is the route that matched, if one did, and `shards` are the shards in the order of trying.
    The fields from `shard` on are those of the shard that would place the request, or else of the first
    that would refuse it. `others` are the other shards that were asked.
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
