"""Options of oslo.log and oslo.messaging, and the ConfigOpts object that passes values to those libraries.

Importing the two libraries takes longer than loading the configuration does, so they are imported on first use.
"""

import functools
from collections.abc import Mapping
from typing import Any

from oslo_config import cfg

from shardsched.conf.parsing.sources import PROJECT
from shardsched.conf.parsing.values import index_opts

# These RabbitMQ options of nova.conf are not passed to oslo.messaging:
# - `use_queue_manager` would name queues after the program, and would need a lock folder. Ignoring the option is safe,
#   because services with and without the queue manager can talk to each other.
# - `heartbeat_in_pthread` no longer exists in shardsched's version of oslo.messaging, which rejects a URL that sets it.
_IGNORED_RABBIT_OPTIONS = ("use_queue_manager", "heartbeat_in_pthread")


@functools.cache
def get_log_opts() -> dict[str, cfg.Opt]:
    # The module's name is private, but oslo.log publishes it as its `oslo.config.opts` entry point.
    from oslo_log import _options

    return {opt.dest: opt for _, opts in _options.list_opts() for opt in opts}


@functools.cache
def get_messaging_opts() -> dict[str, dict[str, cfg.Opt]]:
    from oslo_messaging.opts import list_opts  # type: ignore[import-untyped, unused-ignore]

    return {section or "DEFAULT": index_opts(*opts) for section, opts in list_opts()}


def build_config_opts(values: Mapping[str, Mapping[str, Any]]) -> cfg.ConfigOpts:
    """Return a ConfigOpts that holds only the validated `values`, and reads no file or environment variable."""
    from oslo_log import log

    conf = cfg.ConfigOpts()
    log.register_options(conf)
    conf([], project=PROJECT, prog=PROJECT, default_config_files=[], default_config_dirs=[], use_env=False)
    opts_by_section = get_messaging_opts() | {"DEFAULT": get_messaging_opts()["DEFAULT"] | get_log_opts()}
    for section, opts in opts_by_section.items():
        group = None if section == "DEFAULT" else section
        for name, value in values.get(section, {}).items():
            if name in opts and value is not None and name not in _IGNORED_RABBIT_OPTIONS:
                conf.register_opt(opts[name], group)
                usable_value = _drop_ignored_parameters(value) if name == "transport_url" else value
                conf.set_override(name, _escape_dollars(usable_value), group)
    return conf


def set_default(conf: cfg.ConfigOpts, section: str, name: str, value: object) -> None:
    """Change the default of an oslo.messaging option. A value that the operator set still takes precedence."""
    conf.register_opt(get_messaging_opts()[section][name], section)
    conf.set_default(name, value, section)


def _drop_ignored_parameters(url: str) -> str:
    """Remove the ignored options from a transport URL's query. oslo.messaging reads query parameters as options."""
    address, _, query = url.partition("?")
    new_query = "&".join(part for part in query.split("&") if part.partition("=")[0] not in _IGNORED_RABBIT_OPTIONS)
    return f"{address}?{new_query}" if new_query else address


def _escape_dollars(value: Any) -> Any:
    """Escape each `$`. The value's `$name` references are already expanded, and oslo.config would expand it again."""
    if isinstance(value, tuple):
        return [_escape_dollars(item) for item in value]
    return value.replace("$", r"\$") if isinstance(value, str) else value
