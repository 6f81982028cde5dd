"""Running the filters for one shape of request."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardsched.engine.filters.architecture import Architecture
from shardsched.engine.filters.enabled import ComputeFilter
from shardsched.engine.filters.fit import EnoughFree, NotOverfull, UnitAllowed
from shardsched.engine.filters.groups import ServerGroupAffinityFilter, ServerGroupAntiAffinityFilter
from shardsched.engine.filters.labels import label_steps
from shardsched.engine.filters.neighbours import neighbour_steps
from shardsched.engine.filters.num_instances import AggregateNumInstancesFilter, NumInstancesFilter
from shardsched.engine.filters.parts import part_steps
from shardsched.engine.filters.silence import NotSilent
from shardsched.engine.filters.stated import Excluded, NamedHost, Traits, Zone
from shardsched.engine.filters.terms import CellAnswers, InAggregates, InCell, NamedNodes, NotLost
from shardsched.engine.framework.plugins import Filter
from shardsched.engine.framework.stopwatch import Stopwatch
from shardsched.engine.table.columns import Mask, Vector, read_only
from shardsched.engine.table.host_table import HostTable
from shardsched.model.decision import FunnelStep
from shardsched.model.errors import PluginFailed, quoted
from shardsched.model.plugins import Rules
from shardsched.model.request import Request

_ALWAYS_FIRST = (NamedHost, NamedNodes, InCell, CellAnswers, ComputeFilter, NotSilent, Excluded, NotLost, Zone)
_ALWAYS_AFTER_AGGREGATES = (Traits, Architecture)
# After the zone and the traits, but before the fit: if the group's host is full, the refusal should say so.
_ALWAYS_AFFINITY = (ServerGroupAffinityFilter,)
_ALWAYS_LAST = (NotOverfull, ServerGroupAntiAffinityFilter)
_COUNTING = (EnoughFree, NotOverfull, NumInstancesFilter, AggregateNumInstancesFilter)


class Funnel(NamedTuple):
    """`reason` says why the last step left no host, and is empty if some are left."""

    steps: tuple[FunnelStep, ...]
    reason: str


def steps_for(request: Request, rules: Rules, chosen: Sequence[Filter], hosts: HostTable) -> list[Filter]:
    """What the request states, with the shard's chosen filters: first where it may go at all, then where it fits."""
    optional = [step for step in chosen if type(step) not in (*_ALWAYS_FIRST, *_ALWAYS_AFFINITY, *_ALWAYS_LAST)]
    terms = request.terms
    drawing, barring = neighbour_steps(request, rules) if request.has_neighbours else ((), ())
    steps = [
        *(kind(rules) for kind in _ALWAYS_FIRST),
        *(InAggregates(rules, within) for within in (terms.within if terms else ())),
        *(kind(rules) for kind in _ALWAYS_AFTER_AGGREGATES),
        *label_steps(request, rules, hosts),
        *(step for step in optional if not step.reads_use),
        *(kind(rules) for kind in _ALWAYS_AFFINITY),
        *drawing,
        *part_steps(request, rules, hosts),
        *(
            kind(rules, resource_class, amount)
            for resource_class, amount in request.resources.items()
            if amount
            for kind in (UnitAllowed, EnoughFree)
            if not (kind is EnoughFree and request.change and request.change.has_enough(resource_class))
        ),
        *(kind(rules) for kind in _ALWAYS_LAST),
        *barring,
        *(step for step in optional if step.reads_use),
    ]
    if request.change and request.change.shrinks:
        return [step for step in steps if step.binds_shrink]
    if terms and terms.rebuild:
        return [step for step in steps if step.binds_rebuild]
    return [step for step in steps if step.binds_forced] if terms and terms.forced else steps


class FilterChain:
    """The filters that apply to a shape. What depends only on facts is worked out once, here."""

    def __init__(
        self, hosts: HostTable, request: Request, steps: Sequence[Filter], watch: Stopwatch | None = None
    ) -> None:
        self._hosts, self._watch = hosts, watch
        self._steps: list[Filter] = []
        self._changing: list[Filter] = []
        self._fixed: list[Filter] = []
        self.instance_limits: list[Vector] = []
        for step in steps:
            try:
                if step.applies_in(hosts, request):
                    self._steps.append(step)
                    (self._changing if step.reads_use_for(request) else self._fixed).append(step)
                    if (limit := step.instance_limit(hosts)) is not None:
                        self.instance_limits.append(np.broadcast_to(limit, len(hosts)))
            except Exception as error:
                raise PluginFailed.blaming(step.name, error) from error
        self._eligible = np.ones(len(hosts), bool)
        for step in self._fixed:
            self._eligible &= self._run(step, request)

    @property
    def eligible(self) -> Mask:
        return read_only(self._eligible)

    def passing(self, request: Request, extra: Sequence[Filter] = ()) -> Mask:
        fits = self._eligible.copy()
        for step in (*self._changing, *extra):
            fits &= self._run(step, request)
        return fits

    def funnel(self, request: Request, extra: Sequence[Filter] = ()) -> Funnel:
        """How many nodes each step leaves, up to the one that leaves none."""
        left = np.ones(len(self._hosts), bool)
        counts = [FunnelStep("shard", len(left))]
        if not len(left):
            named = f", so none is named {quoted(request.host)}" if request.host and not request.terms else ""
            return Funnel(tuple(counts), f"it has no hosts{named}")
        for step in (*self._steps, *extra):
            after = left & self._run(step, request)
            if len(counts) > 1 and counts[-1].step == step.name:
                counts.pop()
            counts.append(FunnelStep(step.name, int(np.count_nonzero(after))))
            if not counts[-1].left:
                return Funnel(tuple(counts), self._blame(step, request, left))
            left = after
        return Funnel(tuple(counts), "")

    def objection(self, request: Request, extra: Sequence[Filter], nodes: Mask) -> str:
        """The step that leaves none of the nodes."""
        for step in (*self._steps, *extra):
            if not (nodes := nodes & self._run(step, request)).any():
                return step.name
        return "the filters"

    def objections(self, request: Request, row: int) -> list[str]:
        """The steps that bar a node on its facts alone. Being disabled only bars new instances, so it is not one."""
        if self._eligible[row]:
            return []
        fixed = (step for step in self._fixed if not isinstance(step, ComputeFilter))
        return [step.name for step in fixed if not self._run(step, request)[row]]

    def room(self, request: Request) -> Vector | None:
        """How many instances each node can take, if the only steps that read use are those that count."""
        if not all(type(step) in _COUNTING for step in self._changing):
            return None
        bounds = [self._hosts.free(name) // amount for name, amount in request.resources.items() if amount]
        bounds += [np.ceil(limit - self._hosts.instances) for limit in self.instance_limits]
        return np.where(self.passing(request), np.min(bounds, axis=0), 0.0) if bounds else None

    def instance_limit(self, row: int) -> float:
        return min((float(limits[row]) for limits in self.instance_limits), default=math.inf)

    def claim_limit(self, row: int) -> float:
        """The instance limit as the ledger can check it, which counts claims."""
        return self.instance_limit(row) - self._hosts.unclaimed_instances(row) if self.instance_limits else math.inf

    def _run(self, step: Filter, request: Request) -> Mask:
        try:
            if self._watch and self._watch.running:
                mask = np.asarray(self._watch.time(step, step.passes, self._hosts, request))
            else:
                mask = np.asarray(step.passes(self._hosts, request))
            if mask.dtype is self._eligible.dtype and mask.shape == self._eligible.shape:
                return mask
            if mask.shape != (len(self._hosts),) or (mask.size and mask.dtype != np.bool_):
                raise TypeError(f"passes() must give {len(self._hosts)} booleans, not {mask.shape} of {mask.dtype}")
        except Exception as error:
            raise PluginFailed.blaming(step.name, error) from error
        return mask.astype(np.bool_, copy=False)

    def _blame(self, step: Filter, request: Request, left: Mask) -> str:
        count = np.count_nonzero(left)
        try:
            reason = step.reason(self._hosts, request, left)
        except Exception as error:
            raise PluginFailed.blaming(step.name, error) from error
        return f"{step.name} removed the last {'host' if count == 1 else f'{count} hosts'}: {reason}"
