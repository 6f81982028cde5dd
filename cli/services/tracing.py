"""Checks that the OpenTelemetry packages are installed if oslo.messaging's tracing is enabled.

Without them, oslo.messaging would log a traceback for each message.
"""

from importlib.util import find_spec

from oslo_config import cfg

from shardsched.conf.opts.libraries import get_messaging_opts

_SECTION = "oslo_messaging_tracing"


def describe_missing_packages(conf: cfg.ConfigOpts) -> str | None:
    """Return a warning if tracing is enabled and a package that it needs is not installed."""
    conf.register_opts(get_messaging_opts()[_SECTION].values(), _SECTION)
    if not conf[_SECTION].tracing_enabled:
        return None
    protocol = "grpc" if conf[_SECTION].otlp_protocol == "grpc" else "http"
    if _is_installed("opentelemetry.sdk") and _is_installed(f"opentelemetry.exporter.otlp.proto.{protocol}"):
        return None
    return (
        f"[{_SECTION}] tracing_enabled is ignored, because OpenTelemetry's SDK or its {protocol} exporter is not "
        f"installed; run `pip install 'oslo.messaging[tracing-{protocol}]'`, or set the option to false"
    )


def turn_off(conf: cfg.ConfigOpts) -> None:
    conf.set_override("tracing_enabled", False, _SECTION)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # A parent package is missing.
        return False
