"""Filters and weighers as an operator would write them. Each acts only on a request that has its hint."""

import os
import sys
import time
from pathlib import Path

import nova.conf
from nova import objects, servicegroup
from nova.scheduler import filters, host_manager, utils, weights
from oslo_config import cfg
from oslo_log import log

LOG = log.getLogger(__name__)
CONF = nova.conf.CONF
CONF.register_opt(cfg.ListOpt("closed_hosts", default=[]), "operator")

print("The operator's classes are loaded.")


class ClosedHostsFilter(filters.BaseHostFilter):
    """Always acts, and reads an option of its own."""

    def host_passes(self, host_state, spec_obj):
        return host_state.host not in CONF.operator.closed_hosts


class FaultyFilter(filters.BaseHostFilter):
    def host_passes(self, host_state, spec_obj):
        fault = spec_obj.get_scheduler_hint("fault")
        if fault == "raise":
            raise RuntimeError("the licence server is down")
        if fault == "exit":
            sys.exit(3)
        if fault == "crash":
            os._exit(3)
        if fault == "hang":
            Path(spec_obj.get_scheduler_hint("folder"), str(os.getpid())).touch()
            time.sleep(3600)
        if fault == "print":
            print('{"result": {}}', flush=True)
            LOG.warning("The spec is %r, in the context %s", spec_obj, spec_obj._context.to_dict())
        return True


class ExpressionFilter(filters.BaseHostFilter):
    """Passes the hosts for which the hint `passes` is true."""

    hint = "passes"

    def host_passes(self, host_state, spec_obj):
        assert isinstance(host_state, host_manager.HostState)
        assert isinstance(spec_obj, objects.RequestSpec)
        names = {"host": host_state, "spec": spec_obj, "servicegroup": servicegroup}
        return eval(spec_obj.get_scheduler_hint(self.hint, "True"), names)  # noqa: S307


class OnceFilter(ExpressionFilter):
    hint = "passes_once"
    run_filter_once_per_request = True


class RebuildFilter(ExpressionFilter):
    hint = "passes_rebuild"
    RUN_ON_REBUILD = True


class SmallestFilter(filters.BaseHostFilter):
    """Keeps the hosts with the least RAM, which it can know only if it sees all of them at once."""

    def filter_all(self, filter_obj_list, spec_obj):
        count = spec_obj.get_scheduler_hint("smallest")
        return sorted(filter_obj_list, key=lambda host: host.total_usable_ram_mb)[: count and int(count)]


class PriceWeigher(weights.BaseHostWeigher):
    """Weighs a host by the hint `weight`. An aggregate can set the multiplier."""

    def weight_multiplier(self, host_state):
        return utils.get_weight_multiplier(host_state, "price_weight_multiplier", 2.0)

    def _weigh_object(self, host_state, weight_properties):
        return eval(weight_properties.get_scheduler_hint("weight", "0"), {"host": host_state})  # noqa: S307


class BoundedWeigher(weights.BaseHostWeigher):
    minval, maxval = 0, 1000

    def _weigh_object(self, host_state, weight_properties):
        return eval(weight_properties.get_scheduler_hint("bounded_weight", "0"), {"host": host_state})  # noqa: S307


class BrokenFilter(filters.BaseHostFilter):
    def __init__(self):
        raise RuntimeError("no licence file")


def all_weighers():
    return [PriceWeigher, BoundedWeigher]
