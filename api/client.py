"""The typed client."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import msgspec

from shardsched.api.validation.resize import new_id
from shardsched.model import limits
from shardsched.model.decision import Decision, Explanation, Failed
from shardsched.model.errors import Conflict, ErrorCode, InvalidInput, SchedulerError, Unreachable
from shardsched.model.history import Account
from shardsched.model.inventory import Inventory
from shardsched.model.listings import Allocation, HostCpus, HostRow, Page, Released, Removed, Reported, all_rows
from shardsched.model.queue.tickets import Ticket
from shardsched.model.request import Flavor, Request
from shardsched.rpc import protocol

if TYPE_CHECKING:
    from oslo_messaging import Transport

T = TypeVar("T")
RequestLike = Request | Mapping[str, Any]
FlavorLike = Flavor | Mapping[str, Any]

_RAISED = {kind.code: kind for kind in (InvalidInput, Conflict, Unreachable)}


class Channel(Protocol):
    def call(self, method: str, arguments: Mapping[str, Any], timeout: float | None = None) -> Any: ...

    def close(self) -> None: ...


class Client:
    """Calls a router. It is safe to share between threads, but not across a fork.

    `schedule`, `explain`, `resize`, `move` and `reschedule` return a failure as `Failed`. Methods that answer for each
    item of a list do too, but raise a SchedulerError if the call as a whole fails, as all the others do.

    A call is sent again if its router dies or the broker restarts. It raises Unreachable when no answer has come
    within `timeout`; it may then have taken effect, and is safe to repeat.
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

        self._channel: Channel = RouterClient(transport, topic, exchange, timeout)

    @classmethod
    def _over(cls, channel: Channel) -> Self:
        """A client of a router that is reached some other way than through a broker."""
        client = cls.__new__(cls)
        client._channel = channel
        return client

    def schedule(self, request: RequestLike) -> Decision:
        decision: Decision = self._decide("schedule", Decision, request)
        return decision

    def schedule_many(self, requests: Sequence[RequestLike]) -> list[Decision]:
        """A decision each, as if they were asked one by one in order. Any number may be given."""
        return self._in_calls("schedule_many", list[Decision], "requests", requests)

    def explain(self, request: RequestLike) -> Explanation | Failed:
        explanation: Explanation | Failed = self._decide("explain", Explanation | Failed, request)
        return explanation

    def why(self, id: str) -> list[Account]:  # noqa: A002
        """How the latest requests with that id, or for that instance, were decided, oldest first."""
        return self._ask("why", list[Account], id=id)

    def submit(self, requests: Sequence[RequestLike]) -> list[Ticket]:
        """Queue requests until there is room. A ticket each, which is durable unless its status is `error`."""
        return self._in_calls("submit", list[Ticket], "requests", requests)

    def outcome(self, ids: Sequence[str]) -> list[Ticket]:
        """How each submitted request stands, by its id or by one of its instances."""
        return self._in_calls("outcome", list[Ticket], "ids", ids)

    def cancel(self, ids: Sequence[str]) -> list[Ticket]:
        """Withdraw submitted requests. One that was placed first stays so, and its ticket says that."""
        return self._in_calls("cancel", list[Ticket], "ids", ids)

    def pending(self) -> Iterator[Ticket]:
        """Every request in the queue, oldest first, fetched a page at a time."""
        return self._pages("pending", Page[Ticket])

    def adopt(self, requests: Sequence[RequestLike]) -> list[Decision]:
        """Record instances on the `host` where they already run."""
        return self._in_calls("adopt", list[Decision], "requests", requests)

    def release(self, instances: Sequence[str]) -> Released:
        return self._ask("release", Released, instances=instances)

    def resize(
        self,
        instance: str,
        resources: Mapping[str, int],
        *,
        flavor: FlavorLike | None = None,
        id: str | None = None,  # noqa: A002
    ) -> Decision:
        """Set the amounts of these classes, where the instance is. Calls with one `id` are repeats."""
        return self._change("resize", id, instance=instance, resources=resources, flavor=flavor)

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
        """Hold a destination, which the answer names, until `confirm` or `revert`, or for `lease` seconds."""
        return self._change("move", id, instance=instance, host=host, resources=resources, flavor=flavor, lease=lease)

    def reschedule(self, instance: str, *, id: str | None = None) -> Decision:  # noqa: A002
        """Swap the claim of an instance whose build failed to an alternate, or else to a new host."""
        return self._change("reschedule", id, instance=instance)

    def confirm(self, instances: Sequence[str], *, id: str | None = None) -> list[Decision]:  # noqa: A002
        """Make moves and leases final. A decision each, which says where the instance now is."""
        return self._ask("confirm", list[Decision], instances=instances, id=id or new_id("confirm"))

    def revert(self, instances: Sequence[str], *, id: str | None = None) -> list[Decision]:  # noqa: A002
        """Give up moves. A decision each, which says where the instance stays."""
        return self._ask("revert", list[Decision], instances=instances, id=id or new_id("revert"))

    def report(self, inventory: Inventory | Mapping[str, Any]) -> Reported:
        return self._ask("report", Reported, inventory=msgspec.to_builtins(inventory))

    def remove(
        self, hosts: Sequence[str] = (), aggregates: Sequence[str] = (), daemon_sets: Sequence[str] = ()
    ) -> Removed:
        return self._ask("remove", Removed, hosts=hosts, aggregates=aggregates, daemon_sets=daemon_sets)

    def hosts(self) -> Iterator[HostRow]:
        """Every host in name order, fetched a page at a time."""
        return self._pages("hosts", Page[HostRow])

    def allocations(self) -> Iterator[Allocation]:
        """Every instance in name order, fetched a page at a time."""
        return self._pages("allocations", Page[Allocation])

    def cpusets(self, host: str) -> HostCpus:
        """For a host's agent, which must keep shared pools and plain instances on the shared set as it changes."""
        return self._ask("cpusets", HostCpus, host=host)

    def ping(self, timeout: float = 10) -> None:
        """Raise Unreachable unless a router answers in time."""
        _raise_if_failed(self._channel.call("ping", {}, timeout))

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _decide(self, method: str, kind: Any, request: RequestLike) -> Any:
        return msgspec.convert(self._channel.call(method, {"request": msgspec.to_builtins(request)}), kind)

    def _change(self, method: str, operation: str | None, **arguments: Any) -> Decision:
        # The id is made here, so that a copy which is sent again is known for a repeat.
        answer = self._channel.call(method, msgspec.to_builtins(arguments) | {"id": operation or new_id(method)})
        decision: Decision = msgspec.convert(answer, Decision)
        return decision

    def _ask(self, method: str, kind: type[T], **arguments: Any) -> T:
        _raise_if_failed(answer := self._channel.call(method, arguments))
        return msgspec.convert(answer, kind)

    def _in_calls(self, method: str, kind: type[list[T]], argument: str, items: Iterable[object]) -> list[T]:
        if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
            raise InvalidInput(f"expected a list, got {'text' if isinstance(items, str) else 'one item'}", (argument,))
        answers: list[T] = []
        left = iter(items)
        while some := list(itertools.islice(left, limits.REQUESTS_PER_CALL)):
            answers += self._ask(method, kind, **{argument: msgspec.to_builtins(some)})
        return answers

    def _pages(self, method: str, kind: type[Page[T]]) -> Iterator[T]:
        return all_rows(lambda marker: self._ask(method, kind, marker=marker))


def _raise_if_failed(answer: object) -> None:
    if isinstance(answer, dict) and answer.get("status") == "error":
        code = ErrorCode(answer["error"])
        error = _RAISED.get(code, SchedulerError)(answer["message"])
        error.code = code
        raise error
