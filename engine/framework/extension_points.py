"""The extension points other than filter and score. A plugin takes part in each one whose method it has.

Those down to Reserve run on the worker's deciding thread, one decision at a time, and must be quick.
Those from Advisor on run on other threads, several at once, and may block.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from shardsched.engine.table.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.decision import Decision, Refused
from shardsched.model.fleet import Node
from shardsched.model.queue.tickets import ProjectUse, Waiter
from shardsched.model.request import Request

if TYPE_CHECKING:
    from shardsched.engine.queue.victims import Occupant, Vacancy


@dataclass(frozen=True)
class Reject:
    """Refuses the request in this shard. The caller is told the plugin's name and the reason."""

    reason: str


@dataclass(frozen=True)
class Wait:
    """Ask again shortly, and refuse the request if the answer is still this `seconds` after the first."""

    seconds: float
    reason: str = "it was not permitted"

    def __post_init__(self) -> None:
        if not self.seconds >= 0:
            raise ValueError(f"a wait must be 0 seconds or more, not {self.seconds}")


@dataclass(frozen=True, eq=False)
class Binding:
    """One try at placing a request: the node of each instance. Every step of that try gets the same object."""

    request: Request
    nodes: Mapping[str, Node]


@dataclass(frozen=True)
class Advice:
    """By host: why each of `rejected` will not do, and what to add to the score of others."""

    rejected: Mapping[str, str] = field(default_factory=dict)
    scores: Mapping[str, float] = field(default_factory=dict)


@runtime_checkable
class QueueOrder(Protocol):
    def queue_key(self, request: Request) -> Any:
        """Of the requests that wait together, the one with the lowest key is decided first."""


@runtime_checkable
class TakeTurns(Protocol):
    def take_turns(self, waiters: Sequence[Waiter], use: ProjectUse) -> Iterable[Waiter]:
        """On the `[queue] order`: rearranges what `queue_key` has sorted, knowing what each project holds."""


@runtime_checkable
class PreFilter(Protocol):
    def pre_filter(self, hosts: HostTable, request: Request) -> Mask | Reject | None:
        """Runs once before a request's filters. A mask leaves only those nodes."""


@runtime_checkable
class PostFilter(Protocol):
    def post_filter(self, hosts: HostTable, request: Request, refusal: Refused) -> str | None:
        """Runs when no host is left. Text, such as a remedy, is added to the refusal's message."""


@runtime_checkable
class MakeRoom(Protocol):
    def make_room(self, vacancy: "Vacancy") -> "tuple[int, Sequence[Occupant]] | None":
        """The post-filter of a queued request: a node's row, and which of its occupants to preempt."""


@runtime_checkable
class PreScore(Protocol):
    def pre_score(self, hosts: HostTable, request: Request, passed: Mask) -> None:
        """Runs for each instance, between the filters and the weighers."""


@runtime_checkable
class Normalise(Protocol):
    def normalise(self, raw: Vector, passed: Mask) -> Vector:
        """On a weigher: turns what it weighed into scores, from 0 to 1 for the nodes that passed."""


@runtime_checkable
class Driver(Protocol):
    def propose(self, hosts: HostTable, request: Request, allowed: Callable[[], Mask]) -> Iterable[str]:
        """A host's name for each instance, in order. Fewer refuse the request.

        `allowed` gives the nodes that pass the filters. In a generator, it and `hosts` count the earlier proposals.
        """


@runtime_checkable
class Reserve(Protocol):
    def reserve(self, binding: Binding) -> Reject | None:
        """Runs once hosts are picked, before the next request is decided."""

    def unreserve(self, binding: Binding) -> None:
        """Runs once if `reserve` was called and the request is then not placed by this try."""


@runtime_checkable
class Advisor(Protocol):
    def advise(self, request: Request, nodes: Sequence[Node]) -> Advice:
        """A filter and weigher that may be slow. `nodes` have passed every other filter."""


@runtime_checkable
class Permit(Protocol):
    def permit(self, binding: Binding) -> Reject | Wait | None:
        """Runs while the ledger holds the room. None allows."""


@runtime_checkable
class PreBind(Protocol):
    def pre_bind(self, binding: Binding) -> Reject | None:
        """Runs once every permit has allowed."""


@runtime_checkable
class Bind(Protocol):
    def bind(self, binding: Binding) -> Reject | None:
        """Runs last. When every plugin's has returned None, the request is placed."""


@runtime_checkable
class Observer(Protocol):
    def observe(self, request: Request, decision: Decision) -> None:
        """Is told of each answer afterwards, on copies. Collectors in the plugin's `metrics` appear in /metrics."""


# Those that a plugin listed in `plugins` can take part in.
OF_PLUGINS = (QueueOrder, PreFilter, PostFilter, MakeRoom, PreScore, Reserve, Advisor, Permit, PreBind, Bind, Observer)
