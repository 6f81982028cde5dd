"""Finding hosts for requests that get them together or not at all."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardsched.engine.filters.parts import could_ever_fit
from shardsched.engine.filters.together import NotGivenUp, first_steps_for
from shardsched.engine.framework.advisors import AdvisorResults
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.extension_points import MakeRoom
from shardsched.engine.framework.plugins import Filter
from shardsched.engine.numa.demand import demand_of
from shardsched.engine.table.columns import Mask, Vector
from shardsched.engine.table.host_table import HostTable
from shardsched.model.decision import Refused
from shardsched.model.fleet import Node, Plan
from shardsched.model.labels.topology_counts import required_affinity
from shardsched.model.plugins import Rules
from shardsched.model.queue.proposals import RequeueOn
from shardsched.model.request import Request, total

# Packing is greedy, so these bound the search for an order, and for a place to begin, under which all members fit.
_ORDERS_TRIED = 8
_BEGINNINGS_TRIED = 64


class Stuck(NamedTuple):
    """`requests` found no host. The rest is about the first of them, and `began_on` is where the bid's first went."""

    requests: list[Request]
    refusal: Refused
    lack: RequeueOn
    could_reserve: bool
    began_on: Node | None


class RoomForAll(Filter):
    """For the first of several instances that must share a host."""

    name = "group"

    def __init__(self, rules: Rules, amounts: Mapping[str, int]) -> None:
        super().__init__(rules)
        self.amounts = amounts

    def passes(self, hosts: HostTable, request: Request) -> Mask:
        return _slots(hosts, hosts.free, self.amounts) >= 1

    def reason(self, hosts: HostTable, request: Request, left: Mask) -> str:
        wanted = ", ".join(f"{amount} {name}" for name, amount in self.amounts.items())
        return f"affinity needs {wanted} on one host"


class GangPlanner:
    """`engine_of` gives a profile's engine, and `counsel` is what advisors have said, by request id."""

    def __init__(
        self, hosts: HostTable, engine_of: Callable[[str | None], Engine], counsel: Mapping[str, AdvisorResults]
    ) -> None:
        self.hosts, self._engine_of, self._counsel = hosts, engine_of, counsel

    def engine(self, request: Request) -> Engine:
        return self._engine_of(request.profile)

    @property
    def preemptors(self) -> Sequence[MakeRoom]:
        """The shard's own, since any caller can name any profile."""
        return self._engine_of(None).lineup.preemptors

    def eligible(self, request: Request) -> Mask:
        """The nodes that it could go to, by their facts alone."""
        engine, demand = self.engine(request), demand_of(request)
        eligible = engine.eligible(request)
        return eligible & could_ever_fit(self.hosts, demand, engine.rules.pool_sizes) if demand else eligible

    def decide(self, request: Request, steps: Sequence[Filter] = ()) -> Plan | Refused:
        outcome = self.engine(request).search(request, 0, self._counsel.get(request.id), steps, is_new=True)
        return outcome if isinstance(outcome, Plan) else outcome.to_refusal(request)

    def withdraw(self, plans: Iterable[Plan]) -> None:
        for plan in plans:
            self.engine(plan.request).withdraw(plan)

    def room_for_all(self, requests: Sequence[Request], index: int) -> list[RoomForAll]:
        """The step, if any, that the request at `index` needs for the sake of the later ones."""
        request = requests[index]
        if not (request.group and request.group.binds_host) or self.hosts.group(request).by_host:
            return []
        fellows = [other for other in requests[index:] if other.group_key == request.group_key]
        return [RoomForAll(self.engine(request).rules, total(fellows))] if fellows[1:] else []

    def place(self, requests: Sequence[Request]) -> list[Plan] | Stuck:
        """Plans come in the order of deciding, and count in the table. Raises what `Engine.decide` does."""
        first = outcome = self._anywhere(requests)
        order = list(requests)
        for _ in range(min(len(order), _ORDERS_TRIED) - 1):
            if not isinstance(outcome, Stuck):
                break
            stuck = {request.id for request in outcome.requests}
            # Those that are hard to place choose first, unless they may be waiting for another member's company.
            others = [request for request in order if request.id not in stuck]
            anew = sorted(order, key=lambda it: (it.id in stuck) * (1 if draws_on(it, others) else -1))
            if anew == order:
                break
            order = anew
            outcome = self._anywhere(order)
        return first if isinstance(outcome, Stuck) else outcome

    def _anywhere(self, requests: Sequence[Request]) -> list[Plan] | Stuck:
        """Under affinity the first pick binds the rest, so a failure is tried again from another host or domain."""
        first = outcome = self._in_order(requests, [])
        if isinstance(first, Stuck) and first.began_on:
            rules, given_up = self.engine(requests[0]).rules, list[Node]()
            binds = first_steps_for(self.hosts, requests[0], rules, [])
            while binds and isinstance(outcome, Stuck) and outcome.began_on and len(given_up) < _BEGINNINGS_TRIED:
                given_up.append(outcome.began_on)
                outcome = self._in_order(requests, [NotGivenUp(rules, given_up)])
        return first if isinstance(outcome, Stuck) else outcome

    def _in_order(self, requests: Sequence[Request], first_steps: Sequence[Filter]) -> list[Plan] | Stuck:
        plans: list[Plan] = []
        stuck: Stuck | None = None
        try:
            for index, request in enumerate(requests):
                outcome = self.decide(request, [*(() if index else first_steps), *self.room_for_all(requests, index)])
                if isinstance(outcome, Plan):
                    plans.append(outcome)
                elif stuck:
                    stuck.requests.append(request)
                else:
                    stuck = Stuck([request], outcome, *self._lack(request), plans[0].picks[0].node if plans else None)
        except BaseException:
            self.withdraw(plans)
            raise
        if stuck:
            self.withdraw(plans)
        return stuck or plans

    def _lack(self, request: Request) -> tuple[RequeueOn, bool]:
        """What a refused request waits for, and whether holding room as it comes free might help it."""
        engine, hosts, wanted = self.engine(request), self.hosts, len(request.instances)
        eligible = self.eligible(request)
        if _slots(hosts, lambda name: capacity_of(hosts, name), request.resources)[eligible].sum() < wanted:
            return RequeueOn.FACTS, False
        slots = _slots(hosts, hosts.free, request.resources)[eligible]
        if slots.sum() < wanted:
            return RequeueOn.ROOM, True
        lineup = engine.lineup
        is_hidden = lineup.pre_filters or lineup.advisors or lineup.driver or not hosts.heard_from().all()
        keeps_together = bool(request.group and request.group.policy == "affinity")
        needs_room = keeps_together or not slots.all() or bool(has_parts(hosts)[eligible].any())
        return RequeueOn.TIME if is_hidden else RequeueOn.CHANGE, needs_room


def draws_on(request: Request, others: Sequence[Request]) -> bool:
    """Whether it has a required affinity that one of the others would meet, and it would not itself."""
    return any(
        not question.selector.matches(request.labels) and any(question.selector.matches(it.labels) for it in others)
        for question in required_affinity(request)
    )


def capacity_of(hosts: HostTable, resource_class: str) -> Vector:
    return hosts.column(
        (capacity_of, resource_class), lambda node: getattr(node.resources.get(resource_class), "capacity", 0)
    )


def _slots(hosts: HostTable, room: Callable[[str], Vector], amounts: Mapping[str, int]) -> Vector:
    """How many times the amounts go into each node's room. A request for devices alone has no amounts."""
    bounds = [room(name) // amount for name, amount in amounts.items() if amount]
    slots: Vector = np.maximum(np.min(bounds or [np.full(len(hosts), np.inf)], axis=0), 0)
    return slots


def has_parts(hosts: HostTable) -> Mask:
    """The nodes on which amounts alone do not say whether an instance fits."""
    return hosts.where(has_parts, lambda node: node.topology is not None)
