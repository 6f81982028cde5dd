"""Options of the [load] section, which says how the measured CPU and memory use of hosts is collected and smoothed."""

from typing import Final

from oslo_config import cfg

from shardsched.conf.parsing.values import ValidatedOpt, index_opts
from shardsched.model.hosts.load import HostLoadSettings
from shardsched.model.text.urls import validate_http_url


def _seconds_opt(name: str, minimum: float, help_text: str) -> cfg.Opt:
    return cfg.FloatOpt(name, default=getattr(HostLoadSettings, name), min=minimum, max=86_400, help=help_text)


def _query_opt(name: str, help_text: str) -> cfg.Opt:
    return cfg.StrOpt(name, default=getattr(HostLoadSettings, name), help=help_text)


LOAD_OPTS: Final = index_opts(
    ValidatedOpt(
        "prometheus_url",
        validate_http_url,
        secret=True,
        help="The URL of the Prometheus server from which routers read load, such as "
        "https://USER:PASSWORD@HOST:9090. If unset, load comes only from agents' reports.",
    ),
    cfg.StrOpt(
        "prometheus_ca_file",
        help="A file of CA certificates with which to verify Prometheus. If unset, the system's CAs are used.",
    ),
    _seconds_opt("interval", 0.1, "Seconds between two reads of Prometheus."),
    _seconds_opt("max_age", 0.1, "Seconds after which a host's last sample is stale."),
    _seconds_opt("warm_up", 0, "Seconds from an instance's arrival on a host until the samples show its whole load."),
    _seconds_opt(
        "window",
        0.1,
        "Seconds over which load is smoothed. `rebalance --level` moves only instances that have been measured on "
        "their host for this long.",
    ),
    _query_opt("host_cpu_query", "PromQL for each host's busy CPUs, with the host's name in the label `nodename`."),
    _query_opt(
        "host_memory_query",
        "PromQL for each host's used memory in bytes, with the host's name in the label `nodename`.",
    ),
    _query_opt(
        "instance_cpu_query", "PromQL for each instance's busy CPUs, with the instance's id in the label `instance_id`."
    ),
    _query_opt(
        "instance_memory_query",
        "PromQL for each instance's used memory in bytes, with the instance's id in the label `instance_id`.",
    ),
)
