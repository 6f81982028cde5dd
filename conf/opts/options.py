"""Every option that shardsched reads. The sample file is generated from these lists."""

import copy
import re
from collections.abc import Iterable
from typing import Any, Final

from oslo_config import cfg, types
from oslo_db.options import database_opts  # type: ignore[import-untyped, unused-ignore]

from shardsched.conf import plugin_catalog
from shardsched.conf.opts.profiles import profile_name
from shardsched.conf.opts.queue import QUEUE
from shardsched.conf.parsing import urls
from shardsched.conf.parsing.problems import shown
from shardsched.conf.parsing.values import CheckedOpt
from shardsched.conf.settings import RouterSettings
from shardsched.model.plugins import Option

DEFAULT_EXCHANGE: Final = "nova"

# Queues are named `TOPIC.SHARD` and `TOPIC.router@HOST`, and AMQP allows 255 bytes.
_QUEUE_NAME_PART = re.compile(r"[\w.:-]{1,100}", re.ASCII)


def _queue_name_part(name: str) -> str:
    if not _QUEUE_NAME_PART.fullmatch(name):
        raise ValueError(f"expected 1 to 100 letters, digits and . - _ :, got {shown(name)}")
    return name


def _address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]{1,253})):(\d{1,5})", text, re.ASCII)
    if not found or int(found[3]) > 65_535:
        raise ValueError(f"expected HOST:PORT, such as 127.0.0.1:9464 or [::1]:9464, got {shown(text)}")
    return found[1] or found[2], int(found[3])


def _by_name(opts: Iterable[cfg.Opt]) -> dict[str, cfg.Opt]:
    return {opt.dest: opt for opt in opts}


OSLO_DB: Final = _by_name(database_opts)


def _from_oslo_db(name: str, kind: types.ConfigType[Any], meaning: str) -> cfg.Opt:
    """oslo.db's option, with the range that it leaves unchecked and with what it means here."""
    opt = copy.copy(OSLO_DB[name])
    opt.type, opt.help = kind, meaning
    return opt


GENERAL: Final = _by_name(
    [
        CheckedOpt(
            "transport_url",
            types.String(),
            urls.check_transport_url,
            secret=True,
            help="The message broker, as rabbit://USER:PASSWORD@HOST:5672/. "
            "Unset, the router and the workers run inside the command's own process.",
        ),
        CheckedOpt(
            "control_exchange",
            types.String(),
            _queue_name_part,
            default=DEFAULT_EXCHANGE,
            help="The exchange that carries the scheduler's topics. Callers must use the same one.",
        ),
        CheckedOpt(
            "host",
            types.String(),
            _queue_name_part,
            sample_default="<this machine's name>",
            help="The name under which the router and the workers on this machine announce themselves.",
        ),
    ]
)

DATABASE: Final = _by_name(
    [
        CheckedOpt(
            "connection",
            types.String(),
            urls.check_database_url,
            secret=True,
            help="The ledger's SQLAlchemy URL, such as mysql+pymysql://USER:PASSWORD@HOST/shardsched or "
            "postgresql+psycopg://USER:PASSWORD@HOST/shardsched. "
            "Unset, it is an SQLite file in the user's data folder.",
        ),
        _from_oslo_db("connection_parameters", types.String(), "Added to the URL's query, as a=1&b=2."),
        _from_oslo_db(
            "max_pool_size", types.Integer(min=0), "Connections that a process keeps open; 0 for any number."
        ),
        _from_oslo_db("max_overflow", types.Integer(min=-1), "Further connections under load; -1 for any number."),
        _from_oslo_db(
            "connection_recycle_time", types.Integer(min=-1), "Seconds before a connection is replaced; -1 for never."
        ),
    ]
)


def _connection(meaning: str) -> dict[str, cfg.Opt]:
    return _by_name([CheckedOpt("connection", types.String(), urls.check_database_url, secret=True, help=meaning)])


# Each also takes the other options of [database].
NOVA_DATABASES: Final = {
    "api_database": _connection("Nova's API database. Setting it, as nova.conf does, turns Nova mode on."),
    "placement_database": _connection("In Nova mode, Placement's database. It is only read."),
    "shardsched_database": _connection("In Nova mode, the ledger's database, since [database] is then Nova's cell0."),
}

ROUTER: Final = _by_name(
    [
        CheckedOpt(
            "topic",
            types.String(),
            _queue_name_part,
            default=RouterSettings.topic,
            help="The topic that callers send to. A shard's workers listen on TOPIC.SHARD.",
        ),
        cfg.FloatOpt(
            "timeout",
            default=RouterSettings.timeout,
            min=0.001,
            max=86_400,
            help="Seconds until a request's deadline, after which it claims nothing.",
        ),
        cfg.ListOpt(
            "routes",
            default=[],
            help="The [route:NAME] sections to try, in order. A request that matches none goes to the default shard. "
            "Each section has `shard`, optionally `fallback` and `profile`, and what to match: flavor, project, "
            "zone, image, traits, resources, extra_specs, image_properties or hints.",
        ),
        cfg.IntOpt(
            "max_calls_per_shard",
            default=RouterSettings.max_calls_per_shard,
            min=1,
            help="Calls that one router lets wait for one shard. Further ones get `overloaded`.",
        ),
        cfg.IntOpt(
            "max_requests_per_shard",
            default=RouterSettings.max_requests_per_shard,
            min=1,
            help="Requests that one router lets wait for one shard. Further ones get `overloaded`.",
        ),
        cfg.IntOpt(
            "history_size",
            default=RouterSettings.history_size,
            min=0,
            help="For how many instances the latest decisions are kept, for `shardsched why` and the status page. "
            "0 records none.",
        ),
        cfg.BoolOpt(
            "nova_protocol",
            default=RouterSettings.nova_protocol,
            help="Outside Nova mode, answer nova-scheduler's methods too, from shardsched's own ledger. "
            "Nothing is claimed in Placement, so this is for trials, never for a real cloud.",
        ),
    ]
)

STATUS: Final = _by_name(
    [
        CheckedOpt(
            "listen",
            types.String(),
            _address,
            help="HOST:PORT on which a router serves its status page, /metrics and /healthz, read-only and with no "
            "authentication. Unset, nothing listens. A change needs a restart.",
        )
    ]
)

SCHEDULER: Final = _by_name(
    [
        cfg.IntOpt(
            "max_attempts",
            default=3,
            min=1,
            help="Hosts named for each instance: the chosen one and its alternates. A shard can override it.",
        )
    ]
)

_CORE_RULES: Final = _by_name(
    [
        CheckedOpt(
            "enabled_filters",
            types.List(),
            plugin_catalog.filter_names,
            default=[
                "ComputeFilter",
                "ComputeCapabilitiesFilter",
                "ImagePropertiesFilter",
                "ServerGroupAntiAffinityFilter",
                "ServerGroupAffinityFilter",
            ],
            help="The filters that a host must pass, in order. What a request states is enforced whatever is listed. "
            "A [shard:NAME] section can override this and every other option of this section.",
        ),
        CheckedOpt(
            "weight_classes",
            types.List(),
            plugin_catalog.weigher_names,
            default=["nova.scheduler.weights.all_weighers", "StartupTimeWeigher"],
            help="The weighers that rank the hosts. all_weighers means the built-in ones that Nova has too, "
            "and in Nova mode it alone is the default.",
        ),
        CheckedOpt(
            "plugins",
            types.List(),
            plugin_catalog.plugin_names,
            default=[],
            help="Plugins for the other steps of scheduling, such as permits, binds and observers, in order.",
        ),
        CheckedOpt(
            "driver",
            types.String(),
            plugin_catalog.driver_name,
            help="Another scheduler, which picks among the hosts that pass the filters. Unset, the weighers do.",
        ),
        CheckedOpt(
            "profile",
            types.String(),
            profile_name,
            help="The [profile:NAME] section for requests that get none from themselves or their route. "
            "It can set the other options of this section, and wins over the shard's.",
        ),
        cfg.IntOpt(
            "max_report_age",
            default=0,
            min=0,
            help="A host that no report or inventory load has listed for this many seconds takes nothing new. "
            "0 means that hosts need not report.",
        ),
        *(
            cfg.IntOpt(
                f"{kind}_pool_cpus",
                min=0,
                help=f"Sets this many of each host's CPUs aside for {kind} use, unless the host has pool_sizes.",
            )
            for kind in ("exclusive", "shared")
        ),
        cfg.IntOpt("host_subset_size", default=1, min=1, help="Choose at random among this many of the best hosts."),
        cfg.IntOpt("random_seed", min=0, help="Makes the random choices repeatable. Unset, they differ in each run."),
        cfg.BoolOpt(
            "shuffle_best_same_weighed_hosts",
            default=False,
            help="Accepted for Nova's sake. Ties always break at random.",
        ),
    ]
)


def filter_scheduler() -> dict[str, cfg.Opt]:
    """The core's options, then those of the installed filters and weighers."""
    return _CORE_RULES | {name: _as_opt(option) for name, option in sorted(plugin_catalog.catalog().options.items())}


def per_shard() -> dict[str, cfg.Opt]:
    """What `[shard:NAME]` and `conf:` metadata can set."""
    return filter_scheduler() | SCHEDULER


def per_profile() -> dict[str, cfg.Opt]:
    """Which hosts count as silent, and the sizes of their pools, are the same for all of a shard's profiles."""
    of_the_shard = ("profile", "max_report_age", "exclusive_pool_cpus", "shared_pool_cpus")
    return {name: opt for name, opt in per_shard().items() if name not in of_the_shard}


def by_section() -> dict[str, dict[str, cfg.Opt]]:
    return {
        "DEFAULT": GENERAL,
        "database": DATABASE,
        "router": ROUTER,
        "queue": QUEUE,
        "status": STATUS,
        "scheduler": SCHEDULER,
        "filter_scheduler": filter_scheduler(),
        **NOVA_DATABASES,
    }


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """The entry point for oslo-config-generator."""
    return [(section, copy.deepcopy(list(opts.values()))) for section, opts in by_section().items()]


def _as_opt(option: Option) -> cfg.Opt:
    details: dict[str, Any] = {"default": option.default, "help": option.help}
    if option.kind in (int, float):
        details["min"] = option.minimum
    elif option.kind is list and option.default is not None:
        details["default"] = list(option.default)
    kinds = {bool: cfg.BoolOpt, int: cfg.IntOpt, float: cfg.FloatOpt, str: cfg.StrOpt, list: cfg.ListOpt}
    opt: cfg.Opt = kinds[option.kind](option.name, **details)
    if (check := option.check) is None:
        return opt

    def checked(value: object) -> object:
        check(value)
        return value

    return CheckedOpt(option.name, opt.type, checked, default=opt.default, help=option.help)
