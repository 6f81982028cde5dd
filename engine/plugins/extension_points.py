"""The extension points other than filter and score. A plugin joins an extension point by defining its method.

A "gang" is a set of queued requests that are placed together or not at all.

Advisor, Permit, PreBind, Bind and Observer run concurrently on other threads, and may block. TakeTurns runs in the
router and orders the queue. All other points run under the worker's lock, one decision at a time, and must be fast.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from shardsched.engine.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.decision import Decision, Refused
from shardsched.model.hosts.fleet import Node
from shardsched.model.queue.tickets import ProjectUse, Waiter
from shardsched.model.requests.request import Request

if TYPE_CHECKING:
    from shardsched.engine.queue.occupancy import Occupant
    from shardsched.engine.queue.victims import Vacancy


@dataclass(frozen=True)
class Reject:
    """Refuses the request in this shard. The caller is told the plugin's name and the reason."""

    reason: str


@dataclass(frozen=True)
class Wait:
    """Asks the worker to call the plugin again shortly. The request is refused if it waits longer than `seconds`."""

    seconds: float
    reason: str = "it was not permitted"

    def __post_init__(self) -> None:
        if not self.seconds >= 0:
            raise ValueError(f"a wait must be 0 seconds or more, not {self.seconds}")


@dataclass(frozen=True, eq=False)
class Binding:
    """One attempt to place a request, with each instance's node. Every plugin call in the attempt gets this object."""

    request: Request
    nodes: Mapping[str, Node]


@dataclass(frozen=True)
class Advice:
    """An advisor's answer: a reason for each `rejected` host, and `scores` to add to the hosts' scores."""

    rejected: Mapping[str, str] = field(default_factory=dict)
    scores: Mapping[str, float] = field(default_factory=dict)


@runtime_checkable
class QueueOrder(Protocol):
    def queue_key(self, request: Request) -> Any:
        """Return a sort key. The waiting request with the lowest key is decided first."""


@runtime_checkable
class TakeTurns(Protocol):
    def take_turns(self, waiters: Sequence[Waiter], use: ProjectUse) -> Iterable[Waiter]:
        """Reorder the queued requests and gangs according to each project's usage.

        `waiters` is already sorted by `queue_key`. This is called only on the plugin that `[queue] order` names.
        """


@runtime_checkable
class PreFilter(Protocol):
    def pre_filter(self, hosts: HostTable, request: Request) -> Mask | Reject | None:
        """Run once before a request's filters. A returned mask limits the request to those nodes."""


@runtime_checkable
class PostFilter(Protocol):
    def post_filter(self, hosts: HostTable, request: Request, refusal: Refused) -> str | None:
        """Run when no host is left. Returned text, such as a remedy, is added to the refusal's message."""


@runtime_checkable
class MakeRoom(Protocol):
    def make_room(self, vacancy: "Vacancy") -> "tuple[int, Sequence[Occupant]] | None":
        """Choose instances to preempt for a queued request that found no host. `vacancy` describes that request.

        Return the node's row in the host table and the instances to preempt there, or None.
        """


@runtime_checkable
class PreScore(Protocol):
    def pre_score(self, hosts: HostTable, request: Request, passed: Mask) -> None:
        """Run for each instance, after the filters and before the weighers."""


@runtime_checkable
class Normalise(Protocol):
    def normalise(self, raw: Vector, passed: Mask) -> Vector:
        """Convert a weigher's raw values into scores, from 0 to 1 for the nodes that passed."""


@runtime_checkable
class Driver(Protocol):
    def propose(self, hosts: HostTable, request: Request, allowed: Callable[[], Mask]) -> Iterable[str]:
        """Choose the hosts. This replaces the weighers. Return a host name for each instance, in order.

        Returning fewer names refuses the request. `allowed()` returns the nodes that pass the filters. That mask and
        `hosts` are updated after each name, as if that instance were already placed.
        """


@runtime_checkable
class Reserve(Protocol):
    def reserve(self, binding: Binding) -> Reject | None:
        """Run after the hosts are chosen, and before the next request is decided."""

    def unreserve(self, binding: Binding) -> None:
        """Undo `reserve`. This runs once if the attempt fails to place the request after `reserve` was called."""


@runtime_checkable
class Advisor(Protocol):
    def advise(self, request: Request, nodes: Sequence[Node]) -> Advice:
        """Filter and score the `nodes`, which have passed every other filter. This may be slow."""


@runtime_checkable
class Permit(Protocol):
    def permit(self, binding: Binding) -> Reject | Wait | None:
        """Run after the resources are claimed, while the claims are provisional. Return None to allow the request."""


@runtime_checkable
class PreBind(Protocol):
    def pre_bind(self, binding: Binding) -> Reject | None:
        """Run after every permit plugin has allowed the request."""


@runtime_checkable
class Bind(Protocol):
    def bind(self, binding: Binding) -> Reject | None:
        """Run last. The request is placed when every plugin has returned None."""


@runtime_checkable
class Observer(Protocol):
    def observe(self, request: Request, decision: Decision) -> None:
        """Receive a copy of each request after it is decided.

        If the plugin has a `metrics` attribute, /metrics includes the Prometheus collectors that it lists.
        """


# The extension points that are available to the plugins in the `plugins` option.
_SCHEDULING_POINTS = (QueueOrder, PreFilter, PostFilter, MakeRoom, PreScore, Advisor)
PLUGIN_POINTS = (*_SCHEDULING_POINTS, Reserve, Permit, PreBind, Bind, Observer)
