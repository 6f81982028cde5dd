"""Evaluates cases with Nova's own scheduler, without claiming.

It is a separate process, as Nova's configuration is global.

Each input line has settings and calls. Each output line has, for each call, the score of every node that passed, and
the pre-filters, filters and weighers that affected the outcome.

NUMATopologyFilter fits the same guest object once for each of a host's allocation candidates, and fitting changes it. A
second try can therefore pass a host that the first try and the compute would reject. With `as_computes`, each try gets
its own copy of the guest.
"""

import stack  # noqa: F401  # isort: skip

import contextlib
import json
import logging
import sys
from unittest import mock

import nova.conf
import oslo_messaging
from nova import config, context, exception, objects
from nova.scheduler import manager, request_filter, utils
from nova.virt import hardware

from stack.clients import TOKEN
from stack.fleet import PROJECT, USER

CONF = nova.conf.CONF


class Weighed(Exception):
    """Raised with the outcome, to skip the code that would claim."""


class Scheduler(manager.SchedulerManager):
    def _select_destinations(self, ctxt, spec, _uuids, allocation_requests, summaries, *_):
        hosts = list(self._get_all_host_states(ctxt.elevated(), spec, summaries))
        if allocation_requests is not None:
            hosts = [host for host in hosts if allocation_requests[host.uuid]]
        self._candidates = allocation_requests or {}
        passed = self._filtered(hosts, spec)
        scores = {each.obj.nodename: each.weight for each in self.host_manager.get_weighed_hosts(passed, spec)}
        raise Weighed(
            scores, self._decisive_filters(hosts, passed, spec) + self._decisive_weighers(passed, scores, spec)
        )

    def _filtered(self, hosts, spec):
        for host in hosts:
            # The filters modify these lists.
            host.allocation_candidates = list(self._candidates.get(host.uuid, ()))
        return list(self.host_manager.get_filtered_hosts(hosts, spec, 0) or ())

    def _decisive_filters(self, hosts, passed, spec):
        """Return the filters without which another host would have passed."""
        host_manager, decisive = self.host_manager, []
        enabled, removed = host_manager.enabled_filters, [host for host in hosts if host not in passed]
        try:
            for one in enabled:
                if type(one).__name__ in self.uncovered:
                    host_manager.enabled_filters = [other for other in enabled if other is not one]
                    decisive += [type(one).__name__] if self._filtered(removed, spec) else []
        finally:
            host_manager.enabled_filters = enabled
        return decisive

    def _decisive_weighers(self, passed, scores, spec):
        """Return the weighers without which none of the best hosts would have been best."""
        decisive = []
        for weigher in self.host_manager.weighers:
            if len(passed) > 1 and type(weigher).__name__ in self.uncovered:
                shares = self.host_manager.weight_handler.get_weighed_objects([weigher], passed, spec)
                without = {each.obj.nodename: scores[each.obj.nodename] - each.weight for each in shares}
                decisive += [] if _winners(scores) & _winners(without) else [type(weigher).__name__]
        return decisive

    def decisive_prefilters(self, ctxt, read_spec):
        """Return the pre-filters without which Placement would have offered more nodes."""

        def demand(left_out):
            spec = read_spec()
            for prefilter in request_filter.ALL_REQUEST_FILTERS:
                if prefilter is not left_out:
                    prefilter(ctxt, spec)
            return utils.resources_from_request_spec(ctxt, spec, self.host_manager)

        def offered(resources):
            candidates = self.placement_client.get_allocation_candidates(ctxt, resources)[0] or ()
            return {provider for candidate in candidates for provider in candidate["allocations"]}

        spec, acting = read_spec(), []
        if utils.request_is_rebuild(spec):
            return []
        try:
            for prefilter in request_filter.ALL_REQUEST_FILTERS:
                if prefilter.__name__ in self.uncovered and prefilter(ctxt, spec):
                    before, spec = _constraints(spec), read_spec()
                    acting += [prefilter] if before != _constraints(spec) else []
            with_all = offered(demand(None)) if acting else None
            return [prefilter.__name__ for prefilter in acting if offered(demand(prefilter)) > with_all]
        except (exception.RequestFilterFailed, exception.NoValidHost):
            return []


def _constraints(spec):
    destination = spec.requested_destination or objects.Destination()
    return spec.root_required, spec.root_forbidden, destination.aggregates, destination.forbidden_aggregates


def _winners(scores):
    return {node for node, score in scores.items() if score >= max(scores.values()) - 1e-7}


def _evaluate(scheduler, call):
    ctxt = context.RequestContext(USER, PROJECT, is_admin=False, roles=["member"], auth_token=TOKEN)

    def read_spec():
        if "spec_obj" not in call:
            spec = objects.RequestSpec.from_primitives(ctxt, call["request_spec"], call["filter_properties"])
            spec.is_bfv = False  # The legacy dicts have no such field, and one pre-filter raises if it is unset.
            return spec
        spec = objects.RequestSpec.obj_from_primitive(call["spec_obj"], ctxt)
        if (destination := spec.requested_destination) and "cell" in destination:
            destination.cell = scheduler.host_manager.cells[destination.cell.uuid]
        return spec

    try:
        scheduler.select_destinations(ctxt, spec_obj=read_spec())
    except oslo_messaging.ExpectedException:  # This is NoValidHost, wrapped for the RPC server.
        scores, decisive = {}, []
    except TypeError as error:
        # Stock crashes when Placement refuses its second query for pinned CPUs, so no host passes.
        if "'NoneType' object is not iterable" not in str(error):
            raise
        scores, decisive = {}, []
    except Weighed as outcome:
        scores, decisive = outcome.args
    return {"scores": scores, "decisive": decisive + scheduler.decisive_prefilters(ctxt, read_spec)}


def _fit_copies():
    fit = hardware.numa_fit_instance_to_host

    def fit_a_copy(host, guest, *arguments, **options):
        return fit(host, guest.obj_clone(), *arguments, **options)

    return mock.patch.object(hardware, "numa_fit_instance_to_host", fit_a_copy)


def _start(settings, instances):
    for section, options in settings.items():
        for name, value in options.items():
            CONF.set_override(name, value, section)
    scheduler = Scheduler()
    for host, uuids in instances.items():
        # This is what the computes' casts would have reported. It saves a query for each host and request.
        known = {uuid: objects.Instance(uuid=uuid, image_ref=None) for uuid in uuids}
        scheduler.host_manager._instance_info[host] = {"instances": known, "updated": True}
    return scheduler


def main():
    logging.disable(logging.WARNING)
    objects.register_all()
    config.parse_args(["stock"], default_config_files=sys.argv[1:])
    CONF.set_override("track_instance_changes", False, "filter_scheduler")
    for line in sys.stdin:
        batch = json.loads(line)
        scheduler = _start(batch["settings"], batch["instances"])
        scheduler.uncovered = batch["uncovered"]
        with _fit_copies() if batch.get("as_computes") else contextlib.nullcontext():
            print(json.dumps([_evaluate(scheduler, call) for call in batch["calls"]]), flush=True)
        for section, options in batch["settings"].items():
            for name in options:
                CONF.clear_override(name, section)


if __name__ == "__main__":
    main()
