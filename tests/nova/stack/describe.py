"""`python -m stack.describe` prints, as JSON, what the tests must know about the installed release of Nova."""

import json

import nova.conf
import os_traits
from nova import objects
from nova.objects import service
from nova.scheduler import filters, request_filter, weights
from oslo_versionedobjects import base


def main():
    objects.register_all()
    rules = (*request_filter.ALL_REQUEST_FILTERS, *filters.all_filters(), *weights.all_weighers())
    description = {
        "service_version": service.SERVICE_VERSION,
        "compute_rpc_version": service.SERVICE_VERSION_HISTORY[-1]["compute_rpc"],
        "object_versions": base.obj_tree_get_versions("RequestSpec"),
        "rules": [rule.__name__ for rule in rules],
        "filter_options": list(nova.conf.CONF.filter_scheduler),
        "traits": os_traits.get_traits(),
    }
    print(json.dumps(description))


if __name__ == "__main__":
    main()
