"""Types that describe whether a router could answer a request now, and if not, why."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Final, NamedTuple

import msgspec

# The `ReadinessProblem.kind` of a problem with the Placement service. The status and metrics show this kind separately.
PLACEMENT: Final = "placement"


class ReadinessProblem(msgspec.Struct, frozen=True, omit_defaults=True):
    """A reason why requests would fail. The readiness probe is public, so `message` must not contain a user name."""

    kind: str
    message: str
    is_partial: bool = False  # True if only some requests would fail.
    # True if requests fail immediately. False if the problem delays requests, which fail only if it lasts.
    fails_at_once: bool = False


class ReadinessCheck(NamedTuple):
    """A function that the router runs every `interval` seconds to find problems.

    If the function raises or hangs, the router reports that `subject` does not answer.
    """

    kind: str
    subject: str
    interval: float
    run: Callable[[], Sequence[ReadinessProblem]]


class RouterState(StrEnum):
    """Whether a router takes calls from the RPC queue that it shares with other routers and with nova-scheduler."""

    STARTING = "starting"
    SERVING = "serving"
    # Some requests would fail, so the router takes calls only while no other scheduler is running.
    LAST_RESORT = "last_resort"
    # The router is not ready, but it takes a call if no ready router does. Otherwise nova-scheduler would take the
    # call, and could choose a host in an isolated shard, whose hosts are reserved for the requests routed to it.
    PROTECTING_ISOLATION = "protecting_isolation"
    # The router has stopped taking calls, so that other schedulers answer them until its problems end.
    STEPPED_BACK = "stepped_back"
    STOPPING = "stopping"

    @property
    def takes_calls(self) -> bool:
        return self not in (RouterState.STARTING, RouterState.STEPPED_BACK, RouterState.STOPPING)


class Readiness(msgspec.Struct, frozen=True):
    state: RouterState = RouterState.SERVING
    problems: tuple[ReadinessProblem, ...] = ()

    def has_problem(self, kind: str) -> bool:
        """Return whether there is a problem of this kind."""
        return any(problem.kind == kind for problem in self.problems)
