"""Replaying a trace in virtual time. Whatever arrives at one moment goes to the router as one call."""

import functools
import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np
from msgspec.structs import replace

from shardsched.engine.table.startup_time import BYTES_PER_MEGABIT
from shardsched.model.decision import Decision, Placed, Refused
from shardsched.model.inventory import DEFAULT_SHARD
from shardsched.model.request import Request
from shardsched.planning.sandbox import Sandbox
from shardsched.planning.simulation.image_pulls import Network
from shardsched.planning.simulation.results import Gauge, Outcome, Record
from shardsched.planning.simulation.startup_times import Starts
from shardsched.planning.simulation.trace import Arrival, Departure, Trace

SAMPLES: Final = 200


class Conditions(NamedTuple):
    """A refused request waits for `patience` seconds. With a `step`, the scheduler acts only that often."""

    seed: int = 0
    patience: float = 0.0
    registry_mbps: float = math.inf
    step: float = 0.0


@dataclass(eq=False, slots=True)
class _Asked:
    """A request, or a gang's members, from the moment when the last arrived. `shard` and `cause` are its refusal's."""

    arrivals: list[Arrival]
    at: float
    shard: str = DEFAULT_SHARD
    cause: str = "gang incomplete"

    @property
    def requests(self) -> list[Request]:
        return [arrival.request for arrival in self.arrivals]


def simulate(
    sandbox: Sandbox, name: str, trace: Trace, conditions: Conditions, advance: Callable[[int], None]
) -> Outcome:
    """`advance` is told of the trace's events as they are passed."""
    return _Replay(sandbox, trace, conditions).run(name, advance)


class _Replay:
    """Its times count from the trace's first event."""

    def __init__(self, sandbox: Sandbox, trace: Trace, conditions: Conditions) -> None:
        self._sandbox, self._conditions = sandbox, conditions
        self._events, self._origin = deque(trace.events), trace.events[0].at
        self._times = np.linspace(0, trace.events[-1].at - self._origin, SAMPLES + 1).tolist()
        self._unsampled = deque(self._times)
        shards = sandbox.shards()
        sizes = Gauge.sizes_of(sandbox.with_overhead(arrival.request) for arrival in trace.arrivals)
        self._gauges = {shard: Gauge(state.hosts, sizes) for shard, state in shards.items()}
        self._records = {shard: Record(len({it.host for it in state.hosts.nodes})) for shard, state in shards.items()}
        self._network = Network(conditions.registry_mbps * BYTES_PER_MEGABIT)
        self._starts = Starts(shards, self._network, conditions.seed)
        # When each instance leaves, with its placement's number, since its name may be used again after a departure.
        self._leaving: list[tuple[float, int, str]] = []
        self._running: dict[str, int] = {}
        self._waiting: list[_Asked] = []
        self._unsettled: set[str] = set()
        self._gangs: dict[str | None, list[Arrival]] = {}
        self._decisions = self._placements = 0

    def run(self, name: str, advance: Callable[[int], None]) -> Outcome:
        while self._events or self._waiting:
            now = self._next_moment()
            self._sample(before=now)
            self._network.advance(now)
            self._sandbox.elapsed = now
            count = len(self._events)
            self._act(now)
            advance(count - len(self._events))
        self._sample(before=math.inf)
        self._network.advance(math.inf)
        for members in self._gangs.values():
            self._give_up(_Asked(members, 0))
        shards = {shard: record for shard, record in sorted(self._records.items()) if record.hosts or record.refused_by}
        return Outcome(name, self._times, shards, Record.of_all(list(self._records.values())), self._decisions)

    def _next_moment(self) -> float:
        """A departure matters only to who waits and to the next sample, so otherwise it goes with the next arrival."""
        due = [self._events[0].at - self._origin] if self._events else []
        if self._waiting:
            due += [self._waiting[0].at + self._conditions.patience, self._network.next_arrival()]
            due += [self._leaving[0][0]] if self._leaving else []
        step = self._conditions.step
        return max(min(due), math.ceil(min(due) / step) * step) if step else min(due)

    def _act(self, now: float) -> None:
        arrived: list[_Asked] = []
        names: set[str] = set()
        gone = self._due(now)
        while self._events and self._events[0].at - self._origin <= now:
            if isinstance(event := self._events[0], Arrival):
                arrived += self._gathered(self._distinct(event))
                names.update(event.request.instances)
            elif not names.isdisjoint(event.instances):
                # It must wait until they are placed.
                break
            else:
                gone += self._departing(event)
            self._events.popleft()
        if gone:
            self._sandbox.ledger.release(gone)
            self._retry(now)
        outcomes = self._sandbox.schedule_all([asked.requests for asked in arrived])
        for asked, decisions in zip(arrived, outcomes, strict=True):
            if not self._settle(asked, decisions, now):
                self._waiting.append(asked)
                self._record(asked.shard).waiting += len(asked.arrivals)
        self._stop_waiting(lambda asked: asked.at + self._conditions.patience <= now, self._give_up)

    def _due(self, now: float) -> list[str]:
        gone = []
        while self._leaving and self._leaving[0][0] <= now:
            _, number, instance = heapq.heappop(self._leaving)
            if self._running.get(instance) == number:
                del self._running[instance]
                gone.append(instance)
        return gone

    def _distinct(self, arrival: Arrival) -> Arrival:
        """Under a name that is still in use, it would be taken for a repeat, and get no room of its own."""
        request = arrival.request
        if any(name in self._running or name in self._unsettled for name in request.instances):
            request = replace(request, instances=tuple(self._sandbox.new_name() for _ in request.instances))
            arrival = arrival._replace(request=request)
        self._unsettled.update(request.instances)
        return arrival

    def _gathered(self, arrival: Arrival) -> list[_Asked]:
        members, gang = [arrival], arrival.request.gang
        if gang:
            self._gangs.setdefault(key := arrival.request.gang_key, []).append(arrival)
            if len(self._gangs[key]) < gang.size:
                return []
            members = self._gangs.pop(key)
        return [_Asked(members, arrival.at - self._origin)]

    def _departing(self, departure: Departure) -> list[str]:
        """It may name instances that were there before the trace, or that still wait."""
        names = set(departure.instances)
        self._stop_waiting(lambda asked: any(names & {*it.instances} for it in asked.requests), self._give_up)
        for instance in names:
            self._running.pop(instance, None)
        return list(departure.instances)

    def _retry(self, now: float) -> None:
        """Higher priority goes first, then older."""
        ordered = sorted(self._waiting, key=lambda asked: -asked.arrivals[0].request.priority)
        outcomes = self._sandbox.schedule_what_fits([asked.requests for asked in ordered])
        placed = {ordered[index] for index, decisions in outcomes.items() if isinstance(decisions[0], Placed)}
        self._stop_waiting(placed.__contains__, lambda asked: None)
        for index, decisions in outcomes.items():
            if ordered[index] in placed:
                self._settle(ordered[index], decisions, now)
            else:
                self._decisions += 1

    def _stop_waiting(self, has_ended: Callable[[_Asked], bool], then: Callable[[_Asked], None]) -> None:
        still = []
        for asked in self._waiting:
            if has_ended(asked):
                self._record(asked.shard).waiting -= len(asked.arrivals)
                then(asked)
            else:
                still.append(asked)
        self._waiting = still

    def _give_up(self, asked: _Asked) -> None:
        self._record(asked.shard).refused_by[asked.cause] += len(asked.arrivals)
        self._unsettled.difference_update(*(request.instances for request in asked.requests))

    def _settle(self, asked: _Asked, decisions: Sequence[Decision], now: float) -> bool:
        """Says whether it was placed."""
        self._decisions += len(asked.arrivals)
        for arrival, decision in zip(asked.arrivals, decisions, strict=False):
            if not isinstance(decision, Placed):
                asked.shard = decision.shard or DEFAULT_SHARD
                asked.cause = _cause(decision) if isinstance(decision, Refused) else decision.error.value
                return False
            record = self._records[decision.shard]
            record.waits.append(now - (arrival.at - self._origin))
            for each in decision.placements:
                self._placements += 1
                self._unsettled.discard(each.instance)
                self._running[each.instance] = self._placements
                leave = functools.partial(self._leave, each.instance, self._placements, arrival.duration)
                if each.startup_seconds is None:
                    leave(now)
                    continue
                started = functools.partial(_started, record, now, leave)
                pulled = self._starts.begin(each.instance, arrival.request, each.host, started)
                record.bytes_pulled += pulled
                record.cold_starts += pulled > 0
        return True

    def _leave(self, instance: str, number: int, duration: float | None, started_at: float) -> None:
        if duration is not None:
            heapq.heappush(self._leaving, (started_at + duration, number, instance))

    def _sample(self, before: float) -> None:
        while self._unsampled and self._unsampled[0] < before:
            at = self._unsampled.popleft()
            if at > self._network.now and not self._waiting:
                self._network.advance(at)
                self._sandbox.ledger.release(self._due(at))
            self._sandbox.shards()
            for shard, gauge in self._gauges.items():
                self._records[shard].samples.append(gauge.sample(self._records[shard]))

    def _record(self, shard: str) -> Record:
        return self._records[shard if shard in self._records else DEFAULT_SHARD]


def _cause(refusal: Refused) -> str:
    return refusal.funnel[-1].step if refusal.funnel[1:] else "no hosts"


def _started(record: Record, placed_at: float, leave: Callable[[float], None], at: float) -> None:
    record.startups.append(at - placed_at)
    leave(at)
