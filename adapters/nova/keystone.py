"""Builds a keystoneauth client for an OpenStack service from its section of nova.conf."""

from collections.abc import Mapping

import requests
from keystoneauth1 import exceptions, loading
from keystoneauth1.adapter import Adapter
from keystoneauth1.session import TCPKeepAliveAdapter
from oslo_config import cfg

from shardsched.model.errors import InvalidInput

_POOL_SIZE = 64


def connect(section: str, service_type: str, options: Mapping[str, str]) -> Adapter:
    """Build the client without contacting the service. Raises InvalidInput, which never quotes an option's value."""
    conf = cfg.ConfigOpts()
    conf([], default_config_files=[], default_config_dirs=[], use_env=False)
    adapter_opts = loading.get_adapter_conf_options(include_deprecated=False)
    cfg.set_defaults(adapter_opts, service_type=service_type, valid_interfaces=["internal", "public"])
    opts = [*loading.get_session_conf_options(), *loading.get_auth_common_conf_options(), *adapter_opts]
    try:
        if plugin := options.get("auth_type") or options.get("auth_plugin"):
            opts += loading.get_auth_plugin_conf_options(plugin)
        for opt in opts:
            _register_and_set(conf, section, opt, options)
        auth = loading.load_auth_from_conf_options(conf, section)
        pool = requests.Session()
        for scheme in ("http://", "https://"):
            pool.mount(scheme, TCPKeepAliveAdapter(pool_maxsize=_POOL_SIZE))
        session = loading.load_session_from_conf_options(conf, section, auth=auth, session=pool, app_name="shardsched")
        return loading.load_adapter_from_conf_options(conf, section, session=session, raise_exc=False)
    except (exceptions.ClientException, TypeError) as error:
        raise InvalidInput(f"[{section}]: {' '.join(str(error).split())}") from None


def _register_and_set(conf: cfg.ConfigOpts, section: str, opt: cfg.Opt, options: Mapping[str, str]) -> None:
    conf.register_opt(opt, section)
    names = [opt.dest, *((alias.name or "").replace("-", "_") for alias in opt.deprecated_opts)]
    if text := next(filter(None, map(options.get, names)), None):
        try:
            # oslo.config substitutes `$name` even in overrides, but loading has already done so. Escape each `$`.
            conf.set_override(opt.dest, text.replace("$", r"\$"), section)
        except ValueError:
            raise InvalidInput(f"[{section}] {opt.dest}: expected a valid {opt.type.type_name}") from None
