"""Runs the filters for one request shape. Requests have the same shape if they differ only in `id` and `instances`.

A "step" is one filter in the chain. The argument `extra` lists more filters, which run last and only in that call.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from shardsched.engine.columns import Mask, Vector, read_only
from shardsched.engine.plugins.base import Filter
from shardsched.engine.plugins.stopwatch import Stopwatch
from shardsched.engine.table.host_table import HostTable
from shardsched.model.decision import FailedRule, FunnelStep
from shardsched.model.errors import PluginFailed, escape_surrogates, quoted
from shardsched.model.requests.request import Request

T = TypeVar("T")


class Funnel(NamedTuple):
    """How many hosts each filter left, as a refusal or an explanation shows it."""

    steps: tuple[FunnelStep, ...]  # The number of hosts left after each filter.
    reason: str  # Why no host is left. Empty if some hosts are left.


class FilterChain:
    """The filters for one request shape. Filters that read only host attributes run once, in the constructor."""

    def __init__(self, hosts: HostTable, request: Request, steps: list[Filter], stopwatch: Stopwatch | None) -> None:
        self._hosts, self._stopwatch = hosts, stopwatch
        self._steps: list[Filter] = []
        self._capacity_filters: list[Filter] = []  # Their result is cached until the table's `fit_version` changes.
        self._usage_filters: list[Filter] = []  # These run for each decision.
        self._attribute_filters: list[Filter] = []
        self.instance_limits: list[Vector] = []
        for step in steps:
            try:
                if step.applies_to_hosts(hosts, request):
                    self._steps.append(step)
                    if (limit := step.instance_limit(hosts)) is not None:
                        self.instance_limits.append(np.broadcast_to(limit, len(hosts)))
                    if not step.reads_use_for(request):
                        self._attribute_filters.append(step)
                    elif step.is_count_based and limit is None:
                        self._capacity_filters.append(step)
                    else:
                        self._usage_filters.append(step)
            except Exception as error:
                raise PluginFailed.from_error(step.name, error) from error
        self._eligible = np.ones(len(hosts), bool)  # A node is eligible if it passes every attribute filter.
        for step in self._attribute_filters:
            self._eligible &= self._run(step, request)
            if not self._eligible.any():
                # The remaining filters cannot change the result, and a request may have thousands of them.
                break
        self._is_any_eligible = bool(self._eligible.any())
        self.eligible_nodes = read_only(self._eligible)
        # The eligible nodes that pass the capacity filters, and the table's `fit_version` when they were found.
        self._nodes_with_room, self._fit_version = self.eligible_nodes, -1
        self._count_with_room = int(np.count_nonzero(self._eligible))

    def passing_nodes(self, request: Request, extra: Sequence[Filter] = ()) -> Mask:
        """Return the nodes that pass every step. The caller must not modify the result."""
        if not self._is_any_eligible:
            return self.eligible_nodes
        if self._fit_version != (version := self._hosts.fit_version.number):
            self._nodes_with_room = read_only(self._apply(self._capacity_filters, self._eligible, request))
            self._fit_version, self._count_with_room = version, int(np.count_nonzero(self._nodes_with_room))
        if not (self._usage_filters or extra):
            return self._nodes_with_room
        return self._apply([*self._usage_filters, *extra], self._nodes_with_room, request)

    def count(self, nodes: Mask) -> int:
        """Count the nodes. This needs no scan if they are a cached result of `passing_nodes`."""
        return self._count_with_room if nodes is self._nodes_with_room else int(np.count_nonzero(nodes))

    def funnel(self, request: Request, extra: Sequence[Filter] = ()) -> Funnel:
        """Count the nodes that each step leaves, up to the first step that leaves none."""
        remaining = np.ones(len(self._hosts), bool)
        counts = [FunnelStep("shard", len(remaining))]
        if not len(remaining):
            named = f", so none is named {quoted(request.host)}" if request.host else ""
            return Funnel(tuple(counts), f"it has no hosts{named}")
        # A rule such as affinity leaves only certain hosts. If a later step removes those hosts, the refusal also gives
        # the rule's reason, because the later step's reason would be misleading by itself.
        restricting_steps: list[tuple[Filter, Mask]] = []
        for step in (*self._steps, *extra):
            after = remaining & self._run(step, request)
            # Consecutive steps with the same name are shown as one.
            if len(counts) > 1 and counts[-1].step == step.name:
                counts.pop()
            counts.append(FunnelStep(step.name, int(np.count_nonzero(after))))
            if not counts[-1].left:
                reasons = [self._describe_failure(step, request, remaining)]
                for earlier_step, removed in restricting_steps:
                    reasons.append(self._call_reason(earlier_step, earlier_step.reason, request, removed))
                return Funnel(tuple(counts), "; ".join(reasons))
            if step.requires_specific_hosts and (removed := remaining & ~after).any():
                restricting_steps.append((step, removed))
            remaining = after
        return Funnel(tuple(counts), "")

    def removal_reasons(self, request: Request, extra: Sequence[Filter]) -> dict[str, str]:
        """Return, by step name, why each step removes nodes. A step that leaves no node is described by `funnel`."""
        remaining = np.ones(len(self._hosts), bool)
        reasons: dict[str, str] = {}
        for step in (*self._steps, *extra):
            if not (after := remaining & self._run(step, request)).any():
                break
            if (removed := remaining & ~after).any():
                reason = self._call_reason(step, step.reason, request, removed)
                reasons[step.name] = f"{reasons[step.name]}; {reason}" if step.name in reasons else reason
            remaining = after
        return reasons

    def failed_rules(self, request: Request, extra: Sequence[Filter], rows: Sequence[int]) -> list[list[FailedRule]]:
        """Return, for each of these nodes, every step that rejects it."""
        failed: list[list[FailedRule]] = [[] for _ in rows]
        for step in (*self._steps, *extra):
            passed = self._run(step, request)
            for row, rules in zip(rows, failed, strict=True):
                # As in a funnel, consecutive steps with the same name count as one rule. The first of them that fails
                # gives the reason.
                if not passed[row] and not (rules and rules[-1].rule == step.name):
                    rules.append(FailedRule(step.name, self._call_reason(step, step.reason_for_host, request, row)))
        return failed

    def failing_filter(self, request: Request, extra: Sequence[Filter], nodes: Mask) -> str:
        """Return the name of the step that removes the last of these nodes."""
        for step in (*self._steps, *extra):
            if not (nodes := nodes & self._run(step, request)).any():
                return step.name
        return "the filters"

    def failed_attribute_filters(self, request: Request, row: int) -> list[str]:
        """Return the attribute filters that reject a node. Leave out the filters that block only new instances."""
        if self._eligible[row]:
            return []
        steps = (step for step in self._attribute_filters if not step.blocks_only_new_instances)
        return [step.name for step in steps if not self._run(step, request)[row]]

    def instance_capacity(self, request: Request) -> Vector | None:
        """Return how many instances fit on each node.

        Return None if the number depends on a filter that reads anything besides free amounts and instance limits.
        """
        if not all(step.is_count_based for step in self._usage_filters):
            return None
        if not self._is_any_eligible:
            return np.zeros(len(self._hosts))
        bounds = [self._hosts.free(name) // amount for name, amount in request.resources.items() if amount]
        bounds += [np.ceil(limit - self._hosts.instances) for limit in self.instance_limits]
        return np.where(self.passing_nodes(request), np.min(bounds, axis=0), 0.0) if bounds else None

    def instance_limit(self, row: int) -> float:
        return min((float(limits[row]) for limits in self.instance_limits), default=math.inf)

    def claim_limit(self, row: int) -> float | None:
        """Return the most instances that the database may record on the node, or None if no filter sets a limit.

        Nova may report instances on the node that have no claim in the database. The result is the node's instance
        limit minus those instances.
        """
        if not self.instance_limits or (limit := self.instance_limit(row)) == math.inf:
            return None
        return limit - self._hosts.unclaimed_instances(row)

    def _apply(self, steps: Sequence[Filter], nodes: Mask, request: Request) -> Mask:
        for step in steps:
            nodes = nodes & self._run(step, request)
        return nodes

    def _run(self, step: Filter, request: Request) -> Mask:
        self._hosts.check_time()
        try:
            if self._stopwatch and self._stopwatch.is_sampling:
                mask = np.asarray(self._stopwatch.time(step, step.passes, self._hosts, request))
            else:
                mask = np.asarray(step.passes(self._hosts, request))
            if mask.dtype is self._eligible.dtype and mask.shape == self._eligible.shape:
                return mask
            if mask.shape != (len(self._hosts),) or (mask.size and mask.dtype != np.bool_):
                actual = f"an array of {mask.dtype} with the shape {mask.shape}"
                raise TypeError(f"passes() must give {len(self._hosts)} booleans, not {actual}")
        except Exception as error:
            raise PluginFailed.from_error(step.name, error) from error
        return mask.astype(np.bool_, copy=False)

    def _describe_failure(self, step: Filter, request: Request, remaining: Mask) -> str:
        count = np.count_nonzero(remaining)
        reason = self._call_reason(step, step.reason, request, remaining)
        if step.requires_specific_hosts:
            reason += self._describe_required_host(step, request)
        return f"{step.name} removed the last {'host' if count == 1 else f'{count} hosts'}: {reason}"

    def _describe_required_host(self, step: Filter, request: Request) -> str:
        """Take the first host that this step passes, and say which other filter rejects it and why."""
        rows = self._run(step, request).nonzero()[0][:1].tolist()
        if not rows or not (rules := self.failed_rules(request, (), rows)[0]):
            return ""
        return f"; {self._hosts.nodes[rows[0]].host} fails {rules[0].rule}: {rules[0].reason}"

    def _call_reason(
        self, step: Filter, reason: Callable[[HostTable, Request, T], str], request: Request, nodes: T
    ) -> str:
        try:
            return escape_surrogates(str(reason(self._hosts, request, nodes)))
        except Exception as error:
            raise PluginFailed.from_error(step.name, error) from error
