"""One request's way from a RequestSpec to hosts that are its own: decide, hold, claim, confirm."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from shardsched.adapters.nova.objects.request_spec import RequestSpec
from shardsched.adapters.nova.request_spec.cloud import Refusal, Unsupported
from shardsched.adapters.nova.request_spec.translation import Translation
from shardsched.adapters.nova.rpc.selections import Choice, Choices, Limits
from shardsched.concurrency.coalescer import Coalescer
from shardsched.conf.settings import RouterSettings
from shardsched.db.claims.holds import Hold, Holds
from shardsched.model.decision import Decision, Failed, Placed, Refused
from shardsched.model.errors import ErrorCode, SchedulerError, Unreachable
from shardsched.model.labels.domain_rules import has_hard_rules
from shardsched.model.numa.guest import Guest
from shardsched.model.request import Request

_PASSING = (ErrorCode.SHARD_UNAVAILABLE, ErrorCode.OVERLOADED, ErrorCode.UNREACHABLE)
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5
_LOSSES_PER_REFRESH = 4
_MOST_REFRESHES = 3


@dataclass(frozen=True)
class Call:
    """What is kept of a call. `instances` is None for a caller that claims for itself. `deadline` is monotonic."""

    spec: RequestSpec
    instances: Sequence[str] | None
    request_id: str
    project: str | None
    user: str | None
    wants_alternates: bool
    deadline: float
    global_id: str | None = None


class Lost(Exception):
    """The chosen `nodes`, by uuid, turned out not to do, and nothing was claimed."""

    def __init__(self, nodes: Sequence[str]) -> None:
        self.nodes = nodes


class TrackedCall(Protocol):
    def schedule(self, request: Request, deadline: float) -> Decision: ...

    def fail(self, code: ErrorCode, message: str) -> None: ...

    def end(self) -> None: ...


class Scheduling(Protocol):
    settings: RouterSettings

    def track(self, placeholder: Request) -> TrackedCall: ...


class ClaimBackend(Protocol):
    """Whoever has the last word on the fleet: Nova and Placement, or our own ledger."""

    def translate(self, call: Call) -> Translation: ...

    def catch_up(self, deadline: float) -> str:
        """Returns once the ledger shows all that had happened before this call, with a note on what it cannot show."""

    def vet(self, call: Call, translation: Translation, held: Sequence[Hold]) -> Sequence[Hold]:
        """Leave out alternates that went out of service since the ledger heard. Raises Lost for a chosen host."""

    def claim(self, call: Call, translation: Translation, held: Sequence[Hold]) -> Sequence[Choice]:
        """Claim, and confirm the holds. Unreachable leaves the outcome unknown; any other error, nothing claimed."""


class NoHost(Exception):
    def __init__(self, refusal: Refused | Refusal, note: str = "") -> None:
        super().__init__(refusal.message if isinstance(refusal, Refused) else str(refusal))
        self.refusal, self.note = refusal, note


class _RouterFailure(SchedulerError):
    """Raised when the router's decision is a failure. The tracked request already has that decision."""


class _TransientRouterFailure(Unreachable, _RouterFailure):
    """A router failure that a retry may overcome."""


class DestinationSelector:
    def __init__(self, router: Scheduling, holds: Holds, keeper: ClaimBackend) -> None:
        self._router, self._holds, self._keeper = router, holds, keeper
        self._find = Coalescer(holds.find)

    def book(self, call: Call) -> Choices:
        """Raises NoHost or SchedulerError. `why` and the metrics get what Nova is told."""
        named = tuple(call.instances or filter(None, [call.spec.instance_uuid]))
        tracked = self._router.track(Request(named, {}, call.request_id, project=call.project))
        try:
            return self._book(call, tracked)
        except NoHost as error:
            # A Refused is the router's last decision, which is recorded as it is, with its funnel.
            if not isinstance(error.refusal, Refused):
                is_unsupported = isinstance(error.refusal, Unsupported)
                tracked.fail(ErrorCode.INVALID_REQUEST if is_unsupported else ErrorCode.NO_VALID_HOST, str(error))
            raise
        except _RouterFailure:
            raise
        except SchedulerError as error:
            tracked.fail(error.code, str(error))
            raise
        except Exception as error:
            tracked.fail(ErrorCode.INTERNAL_ERROR, f"the router failed with {type(error).__name__}; see its log")
            raise
        finally:
            tracked.end()

    def _book(self, call: Call, tracked: TrackedCall) -> Choices:
        lost: set[str] = set()
        losses, refreshes, note = 0, 0, ""
        pauses = _Pauses(call.deadline)
        while True:
            try:
                outcome = self._attempt(call, lost, tracked)
            except Lost as loss:
                pauses.wait(SchedulerError("the chosen hosts kept filling up or going out of service"))
                lost.update(loss.nodes)
                if (losses := losses + 1) % _LOSSES_PER_REFRESH == 0:
                    self._keeper.catch_up(call.deadline)
                continue
            except Unreachable as error:
                pauses.wait(error)
                continue
            if not isinstance(outcome, Refused | Refusal):
                return outcome
            # A lost node may still have room for fewer of the instances, which only a fresher ledger can show.
            if isinstance(outcome, Unsupported) or (refreshes and not lost) or refreshes == _MOST_REFRESHES:
                raise NoHost(outcome, note)
            refreshes, note = refreshes + 1, self._keeper.catch_up(call.deadline)
            lost.clear()

    def _attempt(self, call: Call, lost: set[str], tracked: TrackedCall) -> Choices | Refused | Refusal:
        try:
            translation = self._keeper.translate(call)
        except Refusal as refusal:
            return refusal
        if lost:
            translation = translation.without(lost)
        decision = tracked.schedule(translation.request, call.deadline)
        if isinstance(decision, Failed):
            raise (_TransientRouterFailure if decision.error in _PASSING else _RouterFailure)(decision.message)
        if isinstance(decision, Refused):
            return decision
        if translation.terms.claim == "none":
            held = self._keeper.vet(call, translation, self._named(decision))
            allocations = translation.allocations([each.node.uuid for each in held])
            chosen: Sequence[Choice] = list(map(Choice, (each.node for each in held), allocations))
        else:
            if (found := self._find(translation.request)) is None:
                raise Lost(())
            held, chosen = self._claim(call, translation, found)
        # Nova claims an alternate without asking again, and its late check knows nothing of these rules.
        offers_more = call.wants_alternates and not has_hard_rules(translation.request)
        # Nor can it be told which of an alternate's providers have their devices near the guest's cells.
        offers_more = offers_more and not (translation.terms.device_offers and call.spec.numa_topology.cells)
        choices = [
            [choice, *(_alternates(translation, each) if offers_more else ())]
            for choice, each in zip(chosen, held, strict=True)
        ]
        guest = held[0].guest or translation.terms.guest
        return self._with_limits(choices, guest) if guest and guest.cells and guest.limited else choices

    def _with_limits(self, choices: Choices, guest: Guest) -> Choices:
        reports = self._holds.reports(list({choice.node.id for ranked in choices for choice in ranked}))
        limits = {key: Limits(it.cpu_ratio, it.ram_ratio, guest.networks) for key, it in reports.items() if it.cells}
        return [[choice._replace(limits=limits.get(choice.node.id)) for choice in ranked] for ranked in choices]

    def _named(self, decision: Placed) -> tuple[Hold, ...]:
        uuids = {uuid for placement in decision.placements for uuid in placement.nodes}
        nodes = {node.uuid: node for node in self._holds.nodes(uuids=list(uuids))}
        if gone := uuids - nodes.keys():
            raise Lost(list(gone))
        return tuple(
            Hold(
                placement.instance, nodes[placement.nodes[0]], tuple(nodes[uuid] for uuid in placement.nodes[1:]), False
            )
            for placement in decision.placements
        )

    def _claim(
        self, call: Call, translation: Translation, held: Sequence[Hold]
    ) -> tuple[Sequence[Hold], Sequence[Choice]]:
        try:
            held = self._keeper.vet(call, translation, held)
            return held, self._keeper.claim(call, translation, held)
        except Unreachable:
            # The hold stays, so that another try gets the same hosts. Placement's allocations settle it otherwise.
            raise
        except (Lost, SchedulerError):
            self._holds.drop([translation.request])
            raise


def _alternates(translation: Translation, held: Hold) -> list[Choice]:
    offers = translation.terms.offers
    nodes = [node for node in held.alternates if offers is None or node.uuid in offers]
    return [Choice(node, translation.allocations([node.uuid])[0]) for node in nodes]


class _Pauses:
    """Nova never asks again, so a passing trouble is waited out."""

    def __init__(self, deadline: float) -> None:
        self._deadline, self._next = deadline, 0.0

    def wait(self, trouble: SchedulerError) -> None:
        """Raises the trouble when time is up."""
        if time.monotonic() + 2 * self._next >= self._deadline:
            raise trouble
        time.sleep(random.uniform(0, self._next))
        self._next = min(2 * self._next or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
