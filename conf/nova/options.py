"""Nova's own options that bear on scheduling, with Nova's names and defaults. They are read only in Nova mode."""

from dataclasses import fields
from typing import Any, Final

from oslo_config import cfg, types

from shardsched.conf.parsing.problems import shown
from shardsched.conf.parsing.values import CheckedOpt
from shardsched.conf.settings import NovaRequestSettings, NovaSettings

# keystoneauth reads these. Which options they have depends on their `auth_type`, so any is taken, as text.
SERVICE_SECTIONS: Final = ("placement", "neutron")
# An unknown option is worth a word only here. Elsewhere it belongs to another of Nova's services.
SCHEDULING_SECTIONS: Final = ("scheduler", "filter_scheduler", "metrics")


def _database_driver(name: str) -> str:
    if name != "db":
        raise ValueError(f"shardsched reads computes' heartbeats from the database, so {shown(name)} cannot work")
    return name


def _in_tree(path: str) -> str:
    if not path.startswith("nova.scheduler.filters."):
        raise ValueError(
            f"{shown(path)} is an out-of-tree class, which needs Nova's code and cannot be loaded; "
            "port it to a shardsched.filters plugin, and set this option aside"
        )
    return path


def _request_opts(*names: str) -> list[cfg.Opt]:
    defaults = {field.name: field.default for field in fields(NovaRequestSettings)}
    kinds: dict[type, Any] = {bool: types.Boolean(), str: types.String()}
    return [cfg.Opt(name, kinds[type(defaults[name])], default=defaults[name]) for name in names]


_LISTED: Final[dict[str, list[cfg.Opt]]] = {
    "DEFAULT": [
        *_request_opts("default_availability_zone"),
        cfg.IntOpt("service_down_time", default=NovaSettings.service_down_time),
        cfg.IntOpt("report_interval", default=NovaSettings.report_interval, min=0),
        cfg.BoolOpt("enable_new_services", default=True),
        CheckedOpt("servicegroup_driver", types.String(), _database_driver, default="db"),
    ],
    "scheduler": [
        *_request_opts(
            "limit_tenants_to_placement_aggregate",
            "placement_aggregate_required_for_tenants",
            "query_placement_for_image_type_support",
            "query_placement_for_routed_network_aggregates",
            "enable_isolated_aggregate_filtering",
            "image_metadata_prefilter",
        ),
        cfg.IntOpt("discover_hosts_in_cells_interval", default=NovaSettings.discover_hosts_in_cells_interval, min=-1),
        cfg.IntOpt("max_placement_results", min=1),
        cfg.IntOpt("workers", min=0),
    ],
    "filter_scheduler": [
        cfg.BoolOpt("pci_in_placement"),
        cfg.BoolOpt("track_instance_changes", default=True),
        CheckedOpt("available_filters", types.String(), _in_tree),
    ],
    "metrics": [],
    "compute": _request_opts("packing_host_numa_cells_allocation_strategy"),
    "workarounds": _request_opts("disable_fallback_pcpu_query"),
    **{name: [] for name in SERVICE_SECTIONS},
}
BY_SECTION: Final = {section: {opt.dest: opt for opt in opts} for section, opts in _LISTED.items()}
BY_SECTION["filter_scheduler"]["available_filters"].multi = True

# `[metrics] required` is the plugins' option `metrics_required`, so that a shard can override it like any other.
METRICS_PREFIX: Final = "metrics_"
