"""Options of the [scheduler], [filter_scheduler] and [out_of_tree] sections.

A [shard:NAME] or [profile:NAME] section can override the options of [scheduler] and [filter_scheduler].
"""

import functools
from typing import Any, Final

from oslo_config import cfg, types

from shardsched.conf import plugin_catalog
from shardsched.conf.opts.named_sections import normalize_profile_name
from shardsched.conf.parsing.values import ValidatedOpt, index_opts
from shardsched.conf.plugin_catalog import OutOfTreeCheck
from shardsched.model.out_of_tree import OutOfTreeSettings
from shardsched.model.plugins import Option

SCHEDULER_OPTS: Final = index_opts(
    cfg.IntOpt(
        "max_attempts",
        default=3,
        min=1,
        help="Number of hosts returned for each instance: the selected host plus its alternates. "
        "A [shard:NAME] section can override this option.",
    )
)

# These options have their own section, because aggregate metadata can override any option of [filter_scheduler], and
# metadata must not be able to choose a program to run.
OUT_OF_TREE_OPTS: Final = index_opts(
    cfg.StrOpt(
        "python",
        help="In Nova mode, the Python interpreter that can import the cloud's Nova and the out-of-tree filters and "
        "weighers. The default is the interpreter that runs shardsched.",
    ),
    cfg.FloatOpt(
        "timeout",
        default=OutOfTreeSettings.timeout,
        min=0.1,
        help="Seconds that one call to an out-of-tree class may take. After that, the scheduling request fails, "
        "and the process that ran the class is replaced. Keep it below [router] timeout.",
    ),
)

_FILTER_SCHEDULER_OPTS: Final = index_opts(
    ValidatedOpt(
        "enabled_filters",
        plugin_catalog.resolve_filters,
        types.List(),
        default=[
            "ComputeFilter",
            "ComputeCapabilitiesFilter",
            "ImagePropertiesFilter",
            "ServerGroupAntiAffinityFilter",
            "ServerGroupAffinityFilter",
        ],
        help="The filters that a host must pass, in order. A request's own constraints are always enforced, "
        "regardless of this list. A [shard:NAME] section can override every option of this section.",
    ),
    ValidatedOpt(
        "weight_classes",
        plugin_catalog.resolve_weighers,
        types.List(),
        default=["nova.scheduler.weights.all_weighers", "StartupTimeWeigher"],
        help="The weighers that rank the hosts. all_weighers means the built-in weighers that Nova also has. "
        "In Nova mode the default is all_weighers only.",
    ),
    ValidatedOpt(
        "plugins",
        plugin_catalog.resolve_plugins,
        types.List(),
        default=[],
        help="Plugins for the other extension points, such as permit, bind and observer plugins, in order.",
    ),
    ValidatedOpt(
        "driver",
        plugin_catalog.resolve_driver,
        help="An external scheduler that selects among the hosts that pass the filters. If unset, the weighers select.",
    ),
    ValidatedOpt(
        "profile",
        normalize_profile_name,
        help="The [profile:NAME] section to use when neither a request nor its route names a profile. "
        "A profile overrides [shard:NAME], but cannot set profile, max_report_age or the pool sizes.",
    ),
    cfg.IntOpt(
        "max_report_age",
        default=0,
        min=0,
        help="A host gets no new instances if no report or loaded inventory has listed it for this many seconds. "
        "0 means that hosts do not need to report.",
    ),
    *(
        cfg.IntOpt(
            f"{pool}_pool_cpus",
            min=0,
            help=f"Number of CPUs in each host's {pool} pool. A host's own pool_sizes takes precedence.",
        )
        for pool in ("exclusive", "shared")
    ),
    cfg.IntOpt("host_subset_size", default=1, min=1, help="Select at random among this many of the best hosts."),
    cfg.IntOpt("random_seed", min=0, help="Seed that makes random choices repeatable. If unset, each run differs."),
    cfg.BoolOpt(
        "shuffle_best_same_weighed_hosts",
        default=False,
        help="Accepted for compatibility with Nova, and ignored. Ties are always broken at random.",
    ),
)
# The options that can name out-of-tree classes, each with the function that validates it.
CLASS_LIST_VALIDATORS: Final = {
    "enabled_filters": plugin_catalog.resolve_filters,
    "weight_classes": plugin_catalog.resolve_weighers,
}
# These options affect the state of a shard's hosts, which all of the shard's profiles share.
_NOT_IN_PROFILES: Final = ("profile", "max_report_age", "exclusive_pool_cpus", "shared_pool_cpus")


def get_filter_scheduler_opts(may_be_out_of_tree: OutOfTreeCheck | None = None) -> dict[str, cfg.Opt]:
    """Return the built-in options of [filter_scheduler], followed by the installed plugins' options.

    `may_be_out_of_tree` is called with the name of a filter or weigher that is not installed, and says whether it could
    be an out-of-tree class written for nova-scheduler. It is None outside Nova mode, where such classes cannot run.
    """
    plugin_options = sorted(plugin_catalog.catalog().options.items())
    opts = _FILTER_SCHEDULER_OPTS | {name: _to_oslo_opt(option) for name, option in plugin_options}
    for name, resolve in CLASS_LIST_VALIDATORS.items():
        validate, opt = functools.partial(resolve, may_be_out_of_tree=may_be_out_of_tree), opts[name]
        opts[name] = ValidatedOpt(name, validate, opt.type, default=opt.default, help=opt.help)
    return opts


def get_shard_opts(may_be_out_of_tree: OutOfTreeCheck | None = None) -> dict[str, cfg.Opt]:
    """Return the options that a [shard:NAME] section or `conf:` aggregate metadata can set."""
    return get_filter_scheduler_opts(may_be_out_of_tree) | SCHEDULER_OPTS


def get_profile_opts(may_be_out_of_tree: OutOfTreeCheck | None = None) -> dict[str, cfg.Opt]:
    return {name: opt for name, opt in get_shard_opts(may_be_out_of_tree).items() if name not in _NOT_IN_PROFILES}


def _to_oslo_opt(option: Option) -> cfg.Opt:
    kwargs: dict[str, Any] = {"default": option.default, "help": option.help}
    if option.kind in (int, float):
        kwargs["min"] = option.minimum
    elif option.kind is list and option.default is not None:
        kwargs["default"] = list(option.default)
    opt_classes = {bool: cfg.BoolOpt, int: cfg.IntOpt, float: cfg.FloatOpt, str: cfg.StrOpt, list: cfg.ListOpt}
    opt: cfg.Opt = opt_classes[option.kind](option.name, **kwargs)
    if (check := option.check) is None:
        return opt

    def validate(value: object) -> object:
        check(value)
        return value

    return ValidatedOpt(option.name, validate, opt.type, default=opt.default, help=option.help)
