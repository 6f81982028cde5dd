"""Builds a keystoneauth client for an OpenStack service from its section of nova.conf."""

import os
from collections.abc import Mapping

import requests
from keystoneauth1 import exceptions, loading
from keystoneauth1.adapter import Adapter
from oslo_config import cfg

from shardsched.adapters.nova.auth.session import SessionLoader, TimeLimitedHttpAdapter, time_limit
from shardsched.model.errors import InvalidInput, Unreachable, quoted

_POOL_SIZE = 64
_CHECK_SECONDS = 10.0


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
        _require_tls_files(section, conf[section])
        auth = loading.load_auth_from_conf_options(conf, section)
        pool = requests.Session()
        for scheme in ("http://", "https://"):
            pool.mount(scheme, TimeLimitedHttpAdapter(pool_maxsize=_POOL_SIZE))
        session = SessionLoader().load_from_conf_options(conf, section, auth=auth, session=pool, app_name="shardsched")
        return loading.load_adapter_from_conf_options(conf, section, session=session, raise_exc=False)
    except (exceptions.ClientException, TypeError) as error:
        raise InvalidInput(f"[{section}]: {' '.join(str(error).split())}") from None


def check_endpoint(section: str, adapter: Adapter) -> None:
    """Log in, and look the service up in Keystone's catalog. Raises InvalidInput or Unreachable."""
    try:
        with time_limit(_CHECK_SECONDS):
            adapter.get_token()
            if not adapter.get_endpoint():
                raise exceptions.EndpointNotFound
    except exceptions.ClientException as error:
        if mistake := describe_mistake(section, adapter, error):
            raise InvalidInput(mistake) from None
        raise Unreachable(f"the Keystone in [{section}] did not answer ({type(error).__name__})") from None


def describe_mistake(section: str, adapter: Adapter, error: exceptions.ClientException) -> str | None:
    """Say which option to correct, or return None if the section's options did not cause the error.

    The returned text contains no address and no secret.
    """
    if isinstance(error, exceptions.HTTPClientError | exceptions.AuthPluginException):
        return f"Keystone refused the credentials in [{section}]"
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"the certificate of Keystone or of {section.title()} is not trusted; check [{section}] cafile"
    if isinstance(error, exceptions.EndpointNotFound):
        return _describe_missing_endpoint(section, adapter)
    return None


def _describe_missing_endpoint(section: str, adapter: Adapter) -> str:
    access = getattr(adapter.session.auth, "auth_ref", None)
    endpoints = (
        access.service_catalog.get_endpoints(adapter.service_type).get(adapter.service_type, []) if access else []
    )
    # The catalog comes with the token. Discard the token, or else an endpoint that is added later would not be found.
    adapter.invalidate()
    subject = f"Keystone's catalog has no {adapter.service_type} endpoint"
    regions = sorted({endpoint.get("region_id") or endpoint.get("region") or "" for endpoint in endpoints})
    if not regions:
        return f"{subject}; register one, or set [{section}] endpoint_override"
    if adapter.region_name and adapter.region_name not in regions:
        choices = " or ".join(map(quoted, regions))
        return f"{subject} in the region {quoted(adapter.region_name)}; set [{section}] region_name to {choices}"
    interfaces = ", ".join(sorted({str(endpoint.get("interface")) for endpoint in endpoints}))
    return f"{subject} that [{section}] valid_interfaces and service_name allow; it has the interfaces {interfaces}"


def _require_tls_files(section: str, options: Mapping[str, str | None]) -> None:
    """Check the TLS files now. `requests` would check them only at the first call, and raise a bare OSError."""
    for name in ("certfile", "keyfile", *(() if options["insecure"] else ("cafile",))):
        if (path := options[name]) and not os.access(path, os.R_OK):
            raise InvalidInput(f"[{section}] {name}: the file is missing, or shardsched's user cannot read it")


def _register_and_set(conf: cfg.ConfigOpts, section: str, opt: cfg.Opt, options: Mapping[str, str]) -> None:
    conf.register_opt(opt, section)
    names = [opt.dest, *((alias.name or "").replace("-", "_") for alias in opt.deprecated_opts)]
    if text := next(filter(None, map(options.get, names)), None):
        try:
            # `$name` was expanded when nova.conf was read, so escape `$` to stop oslo.config from expanding it again.
            conf.set_override(opt.dest, text.replace("$", r"\$"), section)
        except ValueError:
            raise InvalidInput(f"[{section}] {opt.dest}: expected a valid {opt.type.type_name}") from None
