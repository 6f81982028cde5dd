"""Replays a trace of arrivals and departures in virtual time.

All requests that arrive at the same time go to the router in one call.
"""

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
from shardsched.model.hosts.inventory import DEFAULT_SHARD
from shardsched.model.requests.request import Request
from shardsched.planning.sandbox import Sandbox
from shardsched.planning.simulation.image_pulls import RegistryNetwork
from shardsched.planning.simulation.results import ShardResults, SimulationResult, UsageSampler
from shardsched.planning.simulation.startup_times import StartupSimulator
from shardsched.planning.simulation.trace import Arrival, Departure, Trace

# The trace is divided into this many equal intervals, and usage is sampled at their boundaries.
SAMPLES: Final = 200


class SimulationOptions(NamedTuple):
    seed: int = 0
    max_wait: float = 0.0  # How many seconds a refused request waits for capacity.
    registry_mbps: float = math.inf
    step_seconds: float = 0.0  # If not 0, requests are scheduled only at this interval, in seconds.


@dataclass(eq=False, slots=True)
class _PendingUnit:
    """A request, or a whole gang, that is not yet placed."""

    arrivals: list[Arrival]
    at: float  # When the last member arrived.
    shard: str = DEFAULT_SHARD  # The shard of the latest refusal.
    cause: str = "gang incomplete"  # The cause of the latest refusal.

    @property
    def requests(self) -> list[Request]:
        return [arrival.request for arrival in self.arrivals]


class Simulation:
    """One run of a trace. Times are in seconds from the trace's first event."""

    def __init__(self, sandbox: Sandbox, trace: Trace, options: SimulationOptions) -> None:
        self._sandbox, self._options = sandbox, options
        self._events, self._first_event_at = deque(trace.events), trace.events[0].at
        self._sample_times = np.linspace(0, trace.events[-1].at - self._first_event_at, SAMPLES + 1).tolist()
        self._sample_times_left = deque(self._sample_times)
        shards = sandbox.shards()
        sizes = UsageSampler.sizes_of(sandbox.with_overhead(arrival.request) for arrival in trace.arrivals)
        self._samplers = {shard: UsageSampler(state.hosts, sizes) for shard, state in shards.items()}
        host_counts = {shard: len({node.host for node in state.hosts.nodes}) for shard, state in shards.items()}
        self._results = {shard: ShardResults(count) for shard, count in host_counts.items()}
        self._network = RegistryNetwork(options.registry_mbps * BYTES_PER_MEGABIT)
        self._startups = StartupSimulator(shards, self._network, options.seed)
        # A heap of (end time, placement number, instance name). Names can be reused, so without the number an old
        # entry could end a later instance that has the same name.
        self._end_times: list[tuple[float, int, str]] = []
        self._running: dict[str, int] = {}  # The placement number of each running instance.
        self._waiting: list[_PendingUnit] = []
        self._pending_names: set[str] = set()  # The instances that have arrived, but are not yet placed or refused.
        self._incomplete_gangs: dict[str | None, list[Arrival]] = {}
        self._decision_count = self._placement_count = 0

    def run(self, name: str, report_progress: Callable[[int], None]) -> SimulationResult:
        """Replay the trace. `report_progress` is called with the number of events processed."""
        while self._events or self._waiting:
            now = self._next_moment()
            self._sample(before=now)
            self._network.advance(now)
            self._sandbox.elapsed_seconds = now
            events_before = len(self._events)
            self._process_events(now)
            report_progress(events_before - len(self._events))
        self._sample(before=math.inf)
        self._network.advance(math.inf)
        for members in self._incomplete_gangs.values():
            self._give_up(_PendingUnit(members, at=0))
        shards = {
            shard: results for shard, results in sorted(self._results.items()) if results.hosts or results.refused_by
        }
        total = ShardResults.sum_of(list(self._results.values()))
        return SimulationResult(name, self._sample_times, shards, total, self._decision_count)

    def _next_moment(self) -> float:
        """Return the next time at which anything must be processed.

        The end of an instance or of an image pull counts only while a request waits for capacity.
        """
        due = [self._events[0].at - self._first_event_at] if self._events else []
        if self._waiting:
            due += [self._waiting[0].at + self._options.max_wait, self._network.next_completion()]
            due += [self._end_times[0][0]] if self._end_times else []
        step = self._options.step_seconds
        return max(min(due), math.ceil(min(due) / step) * step) if step else min(due)

    def _process_events(self, now: float) -> None:
        arrived: list[_PendingUnit] = []
        arrived_names: set[str] = set()
        finished = self._pop_finished(now)
        while self._events and self._events[0].at - self._first_event_at <= now:
            if isinstance(event := self._events[0], Arrival):
                arrived += self._units_completed_by(self._with_unused_names(event))
                arrived_names.update(event.request.instances)
            elif not arrived_names.isdisjoint(event.instances):
                # This departure names instances that have just arrived, so it must wait until they are placed.
                break
            else:
                finished += self._process_departure(event)
            self._events.popleft()
        if finished:
            self._sandbox.ledger.release(finished)
            self._retry_waiting(now)
        outcomes = self._sandbox.schedule_all([unit.requests for unit in arrived])
        for unit, decisions in zip(arrived, outcomes, strict=True):
            if not self._record_decisions(unit, decisions, now):
                self._waiting.append(unit)
                self._results_of(unit.shard).waiting += len(unit.arrivals)
        for unit in self._pop_waiting(lambda unit: unit.at + self._options.max_wait <= now):
            self._give_up(unit)

    def _pop_finished(self, now: float) -> list[str]:
        finished = []
        while self._end_times and self._end_times[0][0] <= now:
            _, number, instance = heapq.heappop(self._end_times)
            if self._running.get(instance) == number:
                del self._running[instance]
                finished.append(instance)
        return finished

    def _with_unused_names(self, arrival: Arrival) -> Arrival:
        """Rename instances whose names are still in use, so that the request is not treated as a repeat."""
        request = arrival.request
        if any(name in self._running or name in self._pending_names for name in request.instances):
            request = replace(request, instances=tuple(self._sandbox.new_name() for _ in request.instances))
            arrival = arrival._replace(request=request)
        self._pending_names.update(request.instances)
        return arrival

    def _units_completed_by(self, arrival: Arrival) -> list[_PendingUnit]:
        """Return the arrival's unit in a list, or an empty list if the arrival's gang still lacks members."""
        members = [arrival]
        if gang := arrival.request.gang:
            key = arrival.request.gang_key
            self._incomplete_gangs.setdefault(key, []).append(arrival)
            if len(self._incomplete_gangs[key]) < gang.size:
                return []
            members = self._incomplete_gangs.pop(key)
        return [_PendingUnit(members, arrival.at - self._first_event_at)]

    def _process_departure(self, departure: Departure) -> list[str]:
        """Give up on the departing instances that are still waiting, and return all of the names to release.

        The names may include instances that were placed before the trace began.
        """
        names = set(departure.instances)
        for unit in self._pop_waiting(lambda unit: any(names & {*request.instances} for request in unit.requests)):
            self._give_up(unit)
        for instance in names:
            self._running.pop(instance, None)
        return list(departure.instances)

    def _retry_waiting(self, now: float) -> None:
        """Retry the waiting requests, by priority and then by age."""
        ordered = sorted(self._waiting, key=lambda unit: -unit.arrivals[0].request.priority)
        outcomes = self._sandbox.schedule_what_fits([unit.requests for unit in ordered])
        placed = {ordered[index] for index, decisions in outcomes.items() if isinstance(decisions[0], Placed)}
        self._pop_waiting(lambda unit: unit in placed)
        for index, decisions in outcomes.items():
            if ordered[index] in placed:
                self._record_decisions(ordered[index], decisions, now)
            else:
                self._decision_count += 1

    def _pop_waiting(self, should_pop: Callable[[_PendingUnit], bool]) -> list[_PendingUnit]:
        popped, still_waiting = [], []
        for unit in self._waiting:
            if should_pop(unit):
                self._results_of(unit.shard).waiting -= len(unit.arrivals)
                popped.append(unit)
            else:
                still_waiting.append(unit)
        self._waiting = still_waiting
        return popped

    def _give_up(self, unit: _PendingUnit) -> None:
        self._results_of(unit.shard).refused_by[unit.cause] += len(unit.arrivals)
        self._pending_names.difference_update(*(request.instances for request in unit.requests))

    def _record_decisions(self, unit: _PendingUnit, decisions: Sequence[Decision], now: float) -> bool:
        """Record the unit's decisions, and return whether it was placed."""
        self._decision_count += len(unit.arrivals)
        for arrival, decision in zip(unit.arrivals, decisions, strict=False):
            if not isinstance(decision, Placed):
                unit.shard = decision.shard or DEFAULT_SHARD
                unit.cause = _refusal_cause(decision) if isinstance(decision, Refused) else decision.error.value
                return False
            results = self._results[decision.shard]
            results.waits.append(now - (arrival.at - self._first_event_at))
            for placement in decision.placements:
                name = placement.instance
                self._placement_count += 1
                self._pending_names.discard(name)
                self._running[name] = self._placement_count
                set_end_time = functools.partial(self._set_end_time, name, self._placement_count, arrival.duration)
                if placement.startup_seconds is None:
                    set_end_time(now)
                    continue
                on_started = functools.partial(_record_start, results, now, set_end_time)
                pulled = self._startups.begin(name, arrival.request, placement.host, on_started)
                results.bytes_pulled += pulled
                results.cold_starts += pulled > 0
        return True

    def _set_end_time(self, instance: str, number: int, duration: float | None, started_at: float) -> None:
        if duration is not None:
            heapq.heappush(self._end_times, (started_at + duration, number, instance))

    def _sample(self, before: float) -> None:
        """Take the samples that are due before this time."""
        while self._sample_times_left and self._sample_times_left[0] < before:
            at = self._sample_times_left.popleft()
            if at > self._network.now and not self._waiting:
                self._network.advance(at)
                self._sandbox.ledger.release(self._pop_finished(at))
            self._sandbox.shards()  # This refreshes the host tables that the samplers read.
            for shard, sampler in self._samplers.items():
                self._results[shard].samples.append(sampler.sample(self._results[shard]))

    def _results_of(self, shard: str) -> ShardResults:
        return self._results[shard if shard in self._results else DEFAULT_SHARD]


def _refusal_cause(refusal: Refused) -> str:
    """Return the name of the filter step that removed the last hosts. The funnel lists the steps in order."""
    return refusal.funnel[-1].step if len(refusal.funnel) > 1 else "no hosts"


def _record_start(
    results: ShardResults, placed_at: float, set_end_time: Callable[[float], None], started_at: float
) -> None:
    results.startups.append(started_at - placed_at)
    set_end_time(started_at)
