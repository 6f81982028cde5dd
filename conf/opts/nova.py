"""The options of nova.conf that affect scheduling, with Nova's names and defaults.

They are read only in Nova mode, in which shardsched replaces nova-scheduler.
"""

from typing import Final

from oslo_config import cfg

from shardsched.conf.opts.named_sections import PREFIXES
from shardsched.conf.parsing.problems import quote_masked
from shardsched.conf.parsing.values import ValidatedOpt, index_opts
from shardsched.conf.plugin_catalog import is_dotted_path
from shardsched.conf.settings import NovaRequestSettings, NovaSettings

# The options of these sections depend on their `auth_type`, so any option is accepted as text for keystoneauth.
KEYSTONEAUTH_SECTIONS: Final = ("placement", "neutron")
# keystoneauth always reads these options from the section itself, and never from its `auth_section`.
SESSION_AND_ADAPTER_OPTIONS: Final = frozenset(
    (
        *("cafile", "certfile", "keyfile", "insecure", "tls_ciphers", "tls_min_version"),
        *("timeout", "collect_timing", "split_loggers", "connect_retries", "connect_retry_delay"),
        *("status_code_retries", "status_code_retry_delay", "retriable_status_codes"),
        *("service_type", "service_name", "valid_interfaces", "interface", "region_name", "endpoint_override"),
        *("version", "min_version", "max_version"),
    )
)
# Unknown options in nova.conf are reported only in these sections. Elsewhere they belong to other Nova services.
SCHEDULING_SECTIONS: Final = ("scheduler", "filter_scheduler", "metrics")
# Nova does not have these sections.
SHARDSCHED_SECTIONS: Final = (
    "router",
    "queue",
    "status",
    "load",
    "out_of_tree",
    "shardsched_database",
    "placement_database",
)
# Each option of Nova's [metrics] is an alias of a [filter_scheduler] option with this prefix. For example,
# `[metrics] required` sets `metrics_required`. A shard can override the prefixed option.
METRICS_PREFIX: Final = "metrics_"


def is_shardsched_section(header: str) -> bool:
    return header.lower() in SHARDSCHED_SECTIONS or header.lower().replace(" ", "").startswith(PREFIXES)


def _validate_servicegroup_driver(name: str) -> str:
    if name != "db":
        raise ValueError(
            f"shardsched reads compute heartbeats from the database, so {quote_masked(name)} cannot work; "
            "set it to db on every Nova service, including the computes"
        )
    return name


def _validate_filter_path(path: str) -> str:
    if not is_dotted_path(path):
        raise ValueError(f"expected the dotted path of one class or function, got {quote_masked(path)}")
    return path


def _request_flag(name: str) -> cfg.Opt:
    """Return a boolean option whose default is the field of NovaRequestSettings with the same name."""
    return cfg.BoolOpt(name, default=getattr(NovaRequestSettings, name))


OPTS_BY_SECTION: Final = {
    "DEFAULT": index_opts(
        cfg.StrOpt("default_availability_zone", default=NovaRequestSettings.default_availability_zone),
        cfg.IntOpt("service_down_time", default=NovaSettings.service_down_time),
        cfg.IntOpt("report_interval", default=NovaSettings.report_interval, min=0),
        cfg.StrOpt("config_source"),
        cfg.BoolOpt("enable_new_services", default=True),
        ValidatedOpt("servicegroup_driver", _validate_servicegroup_driver, default="db"),
    ),
    "scheduler": index_opts(
        _request_flag("limit_tenants_to_placement_aggregate"),
        _request_flag("placement_aggregate_required_for_tenants"),
        _request_flag("query_placement_for_image_type_support"),
        _request_flag("query_placement_for_routed_network_aggregates"),
        _request_flag("enable_isolated_aggregate_filtering"),
        _request_flag("image_metadata_prefilter"),
        cfg.IntOpt("discover_hosts_in_cells_interval", default=NovaSettings.discover_hosts_in_cells_interval, min=-1),
        cfg.IntOpt("max_placement_results", min=1),
        cfg.IntOpt("workers", min=0),
    ),
    "filter_scheduler": index_opts(
        _request_flag("pci_in_placement"),
        cfg.BoolOpt("track_instance_changes", default=True),
        ValidatedOpt("available_filters", _validate_filter_path),
    ),
    "compute": index_opts(_request_flag("packing_host_numa_cells_allocation_strategy")),
    "notifications": index_opts(
        cfg.StrOpt(
            "notification_format",
            default=NovaSettings.notification_format,
            choices=("unversioned", "versioned", "both"),
        ),
        cfg.ListOpt("versioned_notifications_topics", default=list(NovaSettings.versioned_notifications_topics)),
    ),
    "oslo_reports": index_opts(cfg.StrOpt("log_dir")),
    "pci": index_opts(cfg.StrOpt("alias")),
    "workarounds": index_opts(
        _request_flag("disable_fallback_pcpu_query"),
        cfg.BoolOpt("skip_hypervisor_version_check_on_lm", default=NovaSettings.skip_hypervisor_version_check_on_lm),
    ),
}
# As in Nova, these two options may be repeated, and each line adds a value.
OPTS_BY_SECTION["filter_scheduler"]["available_filters"].multi = True
OPTS_BY_SECTION["pci"]["alias"].multi = True
