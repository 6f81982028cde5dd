"""Runs the out-of-tree filters and weighers when a shardsched worker calls for them.

The worker calls `load` once. Then, to filter and weigh the hosts for an instance, it calls `begin`, then `filter` once
for each batch of hosts, and then `weigh` if there are weighers.
"""

from __future__ import annotations

import collections
import copy
import logging
import math
import os
from typing import Any

import nova.conf
import nova.weights
from nova import objects
from nova.scheduler import weights

from . import loading
from .channel import LogForwarder, WorkerConnection, describe_error
from .host_reads import HostAttributeCaches, NodeInfo
from .host_states import HostState, build_states
from .request_specs import build_spec

LOG = logging.getLogger("nova.scheduler")


def answer_calls(channel: WorkerConnection) -> None:
    channel.send(result=os.getpid())
    calls = CallHandler(channel)
    for call in channel.receive():
        try:
            channel.send(result=getattr(calls, call["method"])(**call["arguments"]))
        except BaseException as error:  # An out-of-tree class may even call sys.exit().
            LOG.exception("An out-of-tree class failed")
            channel.send(error=describe_error(error))


class InstanceRequest:
    """The RequestSpec and the hosts for one instance of a request.

    `earlier` has the node UUID and the host name that were chosen for each earlier instance of the request.
    """

    def __init__(self, spec: str, request_id: str, instances: list[str], earlier: list[tuple[str, str]]) -> None:
        # After the last instance, the worker calls `begin` once more, to filter the alternate hosts. Like Nova, use the
        # last instance's index for that round.
        self.index = min(len(earlier), len(instances) - 1)
        self.spec = self.first_spec = build_spec(spec, request_id)
        self.first_spec.instance_uuid = instances[0]
        self.passed: list[HostState] = []
        self._earlier_instances = collections.defaultdict(list)
        if earlier:
            self.spec = build_spec(spec, request_id)
            self.spec.instance_uuid = instances[self.index]
        for instance, (node_uuid, host) in zip(instances, earlier):
            self._earlier_instances[node_uuid].append(instance)
            if self.spec.instance_group is not None:
                self.spec.instance_group.hosts.append(host)

    def add_earlier_instances(self, state: HostState) -> None:
        """If earlier instances of the request were placed on this host, add them to its usage."""
        for instance in self._earlier_instances.get(state.uuid, ()):
            state.pci_stats = copy.deepcopy(state.pci_stats)  # Other requests share the cached object.
            state.consume_from_request(self.spec)
            if self.spec.instance_group is not None:
                state.instances.setdefault(instance, objects.Instance(uuid=instance))


class CallHandler:
    """Each public method implements the worker's call of the same name."""

    def __init__(self, channel: WorkerConnection) -> None:
        self._channel = channel
        self._caches = HostAttributeCaches(channel.restart_timeout)
        self._filters: list[Any] = []
        self._weighers: list[Any] = []
        self._resources: dict[str, int] = {}
        self._request: InstanceRequest

    def load(self, log_level: int, filters: dict[str, Any], weighers: dict[str, Any]) -> dict[str, bool]:
        """Load the classes. Return two flags, which tell the worker how to call the filters."""
        _forward_logs(self._channel, log_level)
        self._filters = loading.load_filters(self._channel, **filters)
        self._weighers = loading.load_weighers(self._channel, **weighers)
        return {
            "overrides_filter_all": any(map(loading.overrides_filter_all, self._filters)),
            "filters_run_once": all(map(loading.runs_once_per_request, self._filters)),
        }

    def begin(self, attributes_version: int, resources: dict[str, int], question: dict[str, Any]) -> None:
        """Start the work for one instance. `question` holds the keyword arguments of `InstanceRequest`.

        The worker increases `attributes_version` when any node's attributes change. Aggregates count as attributes.
        """
        self._caches.aggregates.wanted_version = attributes_version
        self._resources, self._request = resources, InstanceRequest(**question)

    def filter(self, hosts: list[list[Any]], passed_before: list[str], is_forced: bool) -> dict[str, str]:
        """Filter a batch of nodes. Return a map from each rejected node's uuid to the name of the rejecting filter.

        `passed_before` lists the nodes that have already passed the filters for an earlier instance of the request.
        `is_forced` is True if the request forces its hosts or nodes. As in Nova, no filter runs then.
        """
        request, rejected = self._request, dict[str, str]()
        states = build_states(self._caches, [NodeInfo(*host) for host in hosts], self._resources)
        filters = [] if is_forced else self._filters
        if request.index:
            # In Nova, a later instance can use only the hosts that passed the filters for the first instance.
            passed_uuids = set(passed_before)
            unchecked = [state for state in states if state.uuid not in passed_uuids]
            self._run_filters(filters, unchecked, request.first_spec, index=0, rejected=rejected)
            states = [state for state in states if state.uuid not in rejected]
            for state in states:
                request.add_earlier_instances(state)
        request.passed += self._run_filters(filters, states, request.spec, request.index, rejected)
        return rejected

    def weigh(self) -> list[dict[str, Any]]:
        """Return each weigher's weights and multipliers for the nodes that passed. The nodes keep their order."""
        hosts = [weights.WeighedHost(state, 0.0) for state in self._request.passed]
        # Like Nova, do not weigh a single host.
        return [self._run_weigher(weigher, hosts) for weigher in self._weighers] if len(hosts) > 1 else []

    def _run_filters(
        self, filters: list[Any], states: list[HostState], spec: Any, index: int, rejected: dict[str, str]
    ) -> list[HostState]:
        """Return the states that pass, and add the others to `rejected`. `index` is the instance's position."""
        for host_filter in filters:
            name = type(host_filter).__name__
            self._channel.set_running(name)
            if states and host_filter.run_filter_for_index(index):
                passed = host_filter.filter_all(list(states), spec) or ()
                uuids = {state.uuid for state in passed if state.allocation_candidates}
                rejected.update((state.uuid, name) for state in states if state.uuid not in uuids)
                states = [state for state in states if state.uuid in uuids]
        return states

    def _run_weigher(self, weigher: Any, hosts: list[Any]) -> dict[str, Any]:
        self._channel.set_running(name := type(weigher).__name__)
        raw = [float(weight) for weight in weigher.weigh_objects(hosts, self._request.spec)]
        normalized = list(nova.weights.normalize(raw, minval=weigher.minval, maxval=weigher.maxval))
        multipliers = [float(weigher.weight_multiplier(host.obj)) for host in hosts]
        if len(raw) != len(hosts) or not all(map(math.isfinite, (*raw, *normalized, *multipliers))):
            raise ValueError("a weigher must give a finite weight and multiplier for each host")
        for host, weight, multiplier in zip(hosts, normalized, multipliers):
            host.weight += weight * multiplier
        return {"name": name, "raw": raw, "normalized": normalized, "multipliers": multipliers}


def _forward_logs(channel: WorkerConnection, level: int) -> None:
    logging.basicConfig(level=level, format="%(message)s", handlers=[LogForwarder(channel)], force=True)
    for entry in nova.conf.CONF.default_log_levels:
        name, _, level_name = entry.partition("=")
        logger = logging.getLogger(name)
        logger.setLevel(int(level_name) if level_name.isdigit() else level_name)
        logger.setLevel(max(logger.level, level))
