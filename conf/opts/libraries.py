"""The options of oslo.log and oslo.messaging, and the ConfigOpts that hands them their values.

Importing the two takes longer than all the rest of loading, so it waits until a file or a caller needs them.
"""

import functools
from collections.abc import Mapping
from typing import Any

from oslo_config import cfg

from shardsched.conf.parsing.sources import PROJECT


@functools.cache
def log_options() -> dict[str, cfg.Opt]:
    # The module's name is private, but it is what oslo.log publishes as its `oslo.config.opts` entry point.
    from oslo_log import _options

    return {opt.dest: opt for _, opts in _options.list_opts() for opt in opts}


@functools.cache
def messaging_options() -> dict[str, dict[str, cfg.Opt]]:
    from oslo_messaging import opts  # type: ignore[import-untyped, unused-ignore]

    return {section or "DEFAULT": {opt.dest: opt for opt in listed} for section, listed in opts.list_opts()}


def build_config_opts(values: Mapping[str, Mapping[str, Any]]) -> cfg.ConfigOpts:
    """A ConfigOpts that reads no file or variable itself, so that it holds just what was checked."""
    from oslo_log import log

    conf = cfg.ConfigOpts()
    log.register_options(conf)
    conf([], project=PROJECT, prog=PROJECT, default_config_files=[], default_config_dirs=[], use_env=False)
    known = messaging_options() | {"DEFAULT": messaging_options()["DEFAULT"] | log_options()}
    for section, opts in known.items():
        group = None if section == "DEFAULT" else section
        for name, value in values.get(section, {}).items():
            if name in opts and value is not None:
                conf.register_opt(opts[name], group)
                conf.set_override(name, _literal(value), group)
    return conf


def set_default(conf: cfg.ConfigOpts, section: str, name: str, value: object) -> None:
    """Change one of oslo.messaging's defaults. What the operator set still wins."""
    conf.register_opt(messaging_options()[section][name], section)
    conf.set_default(name, value, section)


def _literal(value: Any) -> Any:
    """oslo.config substitutes even in overrides, and these values have been through that once."""
    if isinstance(value, tuple):
        return [_literal(item) for item in value]
    return value.replace("$", r"\$") if isinstance(value, str) else value
