"""Types that describe whether a router could answer a request now, and if not, why."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Final, NamedTuple

import msgspec

# The status and the metrics show problems of this kind separately from the others.
PLACEMENT: Final = "placement"


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    """A reason why requests would fail. The message is shown without authentication, so it names no account."""

    kind: str
    message: str
    is_partial: bool = False  # True if only some requests would fail.
    fails_at_once: bool = False  # False if a request is retried, so that a short outage only delays it.


class ReadinessCheck(NamedTuple):
    """A function that the router runs every `interval` seconds to find problems.

    If the function raises or hangs, the router reports that `subject` does not answer.
    """

    kind: str
    subject: str
    interval: float
    run: Callable[[], Sequence[Problem]]


class RouterState(StrEnum):
    """Whether a router takes calls from the queue that it shares with other schedulers."""

    STARTING = "starting"
    SERVING = "serving"
    # The router takes calls only while no other scheduler is running.
    LAST_RESORT = "last_resort"
    # The router takes the calls that no ready router takes, because nova-scheduler would place their instances on an
    # isolated shard's hosts.
    PROTECTING_ISOLATION = "protecting_isolation"
    STEPPED_BACK = "stepped_back"
    STOPPING = "stopping"

    @property
    def takes_calls(self) -> bool:
        return self not in (RouterState.STARTING, RouterState.STEPPED_BACK, RouterState.STOPPING)


class Readiness(msgspec.Struct, frozen=True):
    state: RouterState = RouterState.SERVING
    problems: tuple[Problem, ...] = ()

    @property
    def is_ready(self) -> bool:
        return self.state is RouterState.SERVING and not self.problems

    def has(self, kind: str) -> bool:
        return any(problem.kind == kind for problem in self.problems)
