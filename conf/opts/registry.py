"""Lists the options of each section that has a fixed name. etc/shardsched.conf.sample is generated from this list."""

import copy

from oslo_config import cfg

from shardsched.conf.opts import database, load, scheduler, service


def get_opts_by_section() -> dict[str, dict[str, cfg.Opt]]:
    return {
        "DEFAULT": service.DEFAULT_OPTS,
        "database": database.DATABASE_OPTS,
        "router": service.ROUTER_OPTS,
        "queue": service.QUEUE_OPTS,
        "status": service.STATUS_OPTS,
        "load": load.LOAD_OPTS,
        "scheduler": scheduler.SCHEDULER_OPTS,
        "filter_scheduler": scheduler.get_filter_scheduler_opts(),
        "out_of_tree": scheduler.OUT_OF_TREE_OPTS,
        **database.NOVA_MODE_SECTIONS,
    }


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """Return the options for oslo-config-generator, which calls this function through an entry point."""
    return [(section, copy.deepcopy(list(opts.values()))) for section, opts in get_opts_by_section().items()]
