"""The typed Python client for the scheduling API."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import msgspec

from shardsched.model import limits
from shardsched.model.decision import Decision, Explanation, Failed
from shardsched.model.errors import InvalidInput, raise_if_failed
from shardsched.model.hosts.inventory import Inventory
from shardsched.model.queue.tickets import Ticket
from shardsched.model.reports.call_results import (
    Allocation,
    HostCpus,
    HostRow,
    Page,
    Released,
    Removed,
    Reported,
    all_rows,
)
from shardsched.model.reports.history import HistoryRecord
from shardsched.model.requests.request import Flavor, Request
from shardsched.model.text.names import new_id
from shardsched.rpc import protocol

if TYPE_CHECKING:
    from oslo_messaging import Transport

T = TypeVar("T")
RequestLike = Request | Mapping[str, Any]
FlavorLike = Flavor | Mapping[str, Any]


class RouterChannel(Protocol):
    """Carries a client's calls to a router, either over the broker or within one process."""

    def call(self, method: str, arguments: Mapping[str, Any], timeout: float | None = None) -> Any: ...

    def close(self) -> None: ...


class Client:
    """Calls the scheduler's RPC API. A client can be shared between threads, but not across a fork.

    `schedule`, `explain`, `resize`, `move` and `reschedule` return a failure as `Failed`. Methods that take a list
    report an item's failure in that item's result, and raise SchedulerError if the whole call fails. All other methods
    raise SchedulerError on failure.

    A call is sent again if its router dies or the broker restarts. If no answer arrives within `timeout`, the call
    raises Unreachable. The call may still have taken effect, but repeating it is safe.
    """

    def __init__(
        self,
        transport: "str | Transport",
        *,
        topic: str = protocol.TOPIC,
        exchange: str | None = None,
        timeout: float = 60,
    ) -> None:
        """`transport` is a URL such as `rabbit://guest:guest@127.0.0.1/`, or an oslo.messaging transport.

        `exchange` defaults to `nova` with a URL, and otherwise to the transport's `control_exchange`.
        """
        from shardsched.rpc.router_client import RouterClient

        self._channel: RouterChannel = RouterClient(transport, topic, exchange, timeout)

    @classmethod
    def _from_channel(cls, channel: RouterChannel) -> Self:
        """Create a client that reaches its router without a broker."""
        client = cls.__new__(cls)
        client._channel = channel
        return client

    def schedule(self, request: RequestLike) -> Decision:
        decision: Decision = self._call_with_request("schedule", Decision, request)
        return decision

    def schedule_many(self, requests: Sequence[RequestLike]) -> list[Decision]:
        """Return a decision for each request, as if they were scheduled one by one in order.

        The list may have any length, because the client splits a long list into several calls.
        """
        return self._call_in_chunks("schedule_many", list[Decision], "requests", requests)

    def explain(self, request: RequestLike) -> Explanation | Failed:
        explanation: Explanation | Failed = self._call_with_request("explain", Explanation | Failed, request)
        return explanation

    def explain_host(self, request: RequestLike, host: str) -> Explanation | Failed:
        """Explain the request for one host. The answer's `nodes` field lists every rule that the host fails."""
        explanation: Explanation | Failed = self._call_with_request(
            "explain_host", Explanation | Failed, request, host=host
        )
        return explanation

    def why(self, id: str) -> list[HistoryRecord]:  # noqa: A002
        """Return the recent decision history of a request id or an instance name, oldest first."""
        return self._call("why", list[HistoryRecord], id=id)

    def submit(self, requests: Sequence[RequestLike]) -> list[Ticket]:
        """Queue requests until they fit, and return a ticket (a status record) for each request.

        Unless a ticket's status is `error`, its request is stored in the database and survives a restart.
        """
        return self._call_in_chunks("submit", list[Ticket], "requests", requests)

    def outcome(self, ids: Sequence[str]) -> list[Ticket]:
        """Return the tickets of submitted requests. Each of `ids` is a request id or an instance name."""
        return self._call_in_chunks("outcome", list[Ticket], "ids", ids)

    def cancel(self, ids: Sequence[str]) -> list[Ticket]:
        """Cancel submitted requests. A request that was already placed stays placed, and its ticket shows that."""
        return self._call_in_chunks("cancel", list[Ticket], "ids", ids)

    def pending(self) -> Iterator[Ticket]:
        """Yield every request in the queue, oldest first."""
        return self._pages("pending", Page[Ticket])

    def adopt(self, requests: Sequence[RequestLike]) -> list[Decision]:
        """Record claims for instances that are already running. Each request's `host` says where they run."""
        return self._call_in_chunks("adopt", list[Decision], "requests", requests)

    def release(self, instances: Sequence[str]) -> Released:
        return self._call("release", Released, instances=instances)

    def resize(
        self,
        instance: str,
        resources: Mapping[str, int],
        *,
        flavor: FlavorLike | None = None,
        id: str | None = None,  # noqa: A002
    ) -> Decision:
        """Resize an instance on its current host. `resources` has the new amount of each resource class that changes.

        `id` is an idempotency key: a second call with the same `id` is a retry of the first.
        """
        return self._call_with_operation_id("resize", id, instance=instance, resources=resources, flavor=flavor)

    def move(
        self,
        instance: str,
        *,
        host: str | None = None,
        resources: Mapping[str, int] | None = None,
        flavor: FlavorLike | None = None,
        lease: int | None = None,
        id: str | None = None,  # noqa: A002
    ) -> Decision:
        """Claim a destination host. The move is pending until it is confirmed or reverted, or `lease` seconds pass."""
        return self._call_with_operation_id(
            "move", id, instance=instance, host=host, resources=resources, flavor=flavor, lease=lease
        )

    def reschedule(self, instance: str, *, id: str | None = None) -> Decision:  # noqa: A002
        """After a failed build, move the instance's claim to an alternate host, or else to a newly chosen host."""
        return self._call_with_operation_id("reschedule", id, instance=instance)

    def confirm(self, instances: Sequence[str], *, id: str | None = None) -> list[Decision]:  # noqa: A002
        """Complete pending moves, and stop leased claims from expiring. Return a decision with each instance's host."""
        return self._call("confirm", list[Decision], instances=instances, id=id or new_id("confirm"))

    def revert(self, instances: Sequence[str], *, id: str | None = None) -> list[Decision]:  # noqa: A002
        """Cancel moves. Return a decision for each instance, with the host where it stays."""
        return self._call("revert", list[Decision], instances=instances, id=id or new_id("revert"))

    def report(self, inventory: Inventory | Mapping[str, Any]) -> Reported:
        """Add or update the inventory's hosts, aggregates, images and daemon sets, and record its load samples."""
        return self._call("report", Reported, inventory=msgspec.to_builtins(inventory))

    def remove(
        self, hosts: Sequence[str] = (), aggregates: Sequence[str] = (), daemon_sets: Sequence[str] = ()
    ) -> Removed:
        return self._call("remove", Removed, hosts=hosts, aggregates=aggregates, daemon_sets=daemon_sets)

    def hosts(self) -> Iterator[HostRow]:
        """Yield every host in name order."""
        return self._pages("hosts", Page[HostRow])

    def allocations(self) -> Iterator[Allocation]:
        """Yield every instance's allocation in name order."""
        return self._pages("allocations", Page[Allocation])

    def cpusets(self, host: str) -> HostCpus:
        """Return a host's CPU sets. The host's agent uses them to confine unpinned instances to the shared CPUs."""
        return self._call("cpusets", HostCpus, host=host)

    def ping(self, timeout: float = 10) -> None:
        """Raise Unreachable unless a router answers in time."""
        raise_if_failed(self._channel.call("ping", {}, timeout))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _call_with_request(self, method: str, answer_type: Any, request: RequestLike, **arguments: str) -> Any:
        answer = self._channel.call(method, {"request": msgspec.to_builtins(request), **arguments})
        return msgspec.convert(answer, answer_type)

    def _call_with_operation_id(self, method: str, operation_id: str | None, **arguments: Any) -> Decision:
        # The id is generated here, so that the router recognizes a resent call as a repeat.
        answer = self._channel.call(method, msgspec.to_builtins(arguments) | {"id": operation_id or new_id(method)})
        decision: Decision = msgspec.convert(answer, Decision)
        return decision

    def _call(self, method: str, answer_type: type[T], **arguments: Any) -> T:
        raise_if_failed(answer := self._channel.call(method, arguments))
        return msgspec.convert(answer, answer_type)

    def _call_in_chunks(self, method: str, list_type: type[list[T]], argument: str, items: Iterable[object]) -> list[T]:
        """Send `items` as the argument named `argument`, in as many calls as they need, and join the answers."""
        if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
            raise InvalidInput(f"expected a list, got {'text' if isinstance(items, str) else 'one item'}", (argument,))
        return [answer for chunk in _chunks(items) for answer in self._call(method, list_type, **{argument: chunk})]

    def _pages(self, method: str, page_type: type[Page[T]]) -> Iterator[T]:
        return all_rows(lambda marker: self._call(method, page_type, marker=marker))


def _chunks(items: Iterable[object]) -> Iterator[list[Any]]:
    """Convert the items to plain JSON values, and split them by count and by size into one list for each call."""
    chunk: list[Any] = []
    chunk_bytes = 0
    for item in map(msgspec.to_builtins, items):
        item_bytes = len(json.dumps(item))
        if chunk and (len(chunk) == limits.REQUESTS_PER_CALL or chunk_bytes + item_bytes > limits.BATCH_BYTES):
            yield chunk
            chunk, chunk_bytes = [], 0
        chunk.append(item)
        chunk_bytes += item_bytes
    if chunk:
        yield chunk
