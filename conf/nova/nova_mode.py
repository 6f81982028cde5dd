"""Detects Nova mode, builds its settings from nova.conf, and reports unsupported options.

In Nova mode, shardsched replaces nova-scheduler.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any

from shardsched.conf.opts import nova
from shardsched.conf.opts.database import build_database_settings
from shardsched.conf.parsing.ini import Block
from shardsched.conf.parsing.problems import Problem
from shardsched.conf.settings import NovaRequestSettings, NovaSettings, StockSettings
from shardsched.conf.validation.sections import Sections

_REQUIRED_OPTIONS = (
    ("shardsched_database", "connection", "a separate database for shardsched, usually on the same server as Nova's"),
    ("placement_database", "connection", "Placement's database, as in placement.conf; a read-only user is enough"),
    ("database", "connection", "the cell0 database, as configured for nova-scheduler"),
    ("DEFAULT", "transport_url", "the broker that Nova's API and super-conductor use"),
    ("placement", "auth_type", "the authentication for Placement, as configured for nova-scheduler"),
)


def is_enabled(blocks: Iterable[Block]) -> bool:
    """Return whether the blocks set `[api_database] connection`, which enables Nova mode."""
    entries = [entry for block in blocks if block.header.lower() == "api_database" for entry in block.entries]
    connections = [entry.text for entry in entries if entry.key == "connection"]
    return bool(connections and connections[-1])


def is_nova_file(blocks: Sequence[Block]) -> bool:
    """Return whether a file belongs to Nova: it enables Nova mode, or it has none of shardsched's own sections."""
    return is_enabled(blocks) or not any(nova.is_shardsched_section(block.header) for block in blocks)


def build_settings(sections: Sections, stock: StockSettings) -> NovaSettings:
    """Collect Nova's options. `stock` has the settings that Nova's own scheduler would run with."""
    values: dict[str, Any] = {}
    for name, opts in nova.OPTS_BY_SECTION.items():
        values |= {key: sections[name].values.get(key, opt.default) for key, opt in opts.items()}
    values["pci_aliases"] = tuple(filter(None, values["alias"] or ()))
    down_time, report_interval = values["service_down_time"], values["report_interval"]
    return NovaSettings(
        api_database=build_database_settings(sections["api_database"].values),
        cell0_database=build_database_settings(sections["database"].values),
        placement_database=build_database_settings(sections["placement_database"].values),
        placement=_get_keystoneauth_options(sections, "placement"),
        neutron=_get_keystoneauth_options(sections, "neutron"),
        requests=NovaRequestSettings(**{field.name: values[field.name] for field in fields(NovaRequestSettings)}),
        # Like Nova, override a service_down_time that is not longer than report_interval.
        service_down_time=down_time if down_time > report_interval else int(report_interval * 2.5),
        report_interval=report_interval,
        discover_hosts_in_cells_interval=values["discover_hosts_in_cells_interval"],
        stock=stock,
        release=sections["DEFAULT"].values.get("nova_release"),
        notification_format=values["notification_format"] or NovaSettings.notification_format,
        versioned_notifications_topics=tuple(values["versioned_notifications_topics"] or ()),
        reports_dir=values["log_dir"],
        skip_hypervisor_version_check_on_lm=bool(values["skip_hypervisor_version_check_on_lm"]),
    )


def find_problems(sections: Sections) -> Iterator[Problem]:
    for name, key, description in _REQUIRED_OPTIONS:
        section = sections[name]
        is_invalid = key in section.locations and key not in section.values
        uses_auth_section = name == "placement" and "auth_section" in section.values
        if not (section.values.get(key) or is_invalid or uses_auth_section):
            message = f"[api_database] enables Nova mode, which requires [{name}] {key}: {description}"
            yield sections["api_database"].locations["connection"].error(message)
    own_section = sections["shardsched_database"]
    for name in ("api_database", "database", "placement_database"):
        if (url := sections[name].values.get("connection")) and url == own_section.values.get("connection"):
            message = f"[shardsched_database] connection is the same as in [{name}]"
            yield own_section.locations["connection"].error(f"{message}; shardsched needs a database of its own")
    if sections["DEFAULT"].values.get("config_source"):
        message = "shardsched does not read config_source; copy any scheduler options from there into its own file"
        yield sections["DEFAULT"].locations["config_source"].warning(message)
    if location := sections["scheduler"].locations.get("workers"):
        yield location.warning("[scheduler] workers has no effect; `serve --workers N` sets the workers of each shard")
    for section in sections.values():
        if section.values.get("max_report_age"):
            message = "max_report_age is refused in Nova mode, where service_down_time decides when a host is down"
            yield section.locations["max_report_age"].error(message)


def find_unused_databases(sections: Sections) -> Iterator[Problem]:
    """Outside Nova mode, report the databases that only Nova mode uses. The user probably forgot to pass nova.conf."""
    for name in ("shardsched_database", "placement_database"):
        if sections[name].values.get("connection"):
            message = f"[{name}] is used only in Nova mode; pass nova.conf too, which sets [api_database] connection"
            yield sections[name].locations["connection"].error(message)


def _get_keystoneauth_options(sections: Sections, name: str) -> dict[str, str]:
    values = sections[name].values
    if auth_section := values.get("auth_section"):
        # Only the login options come from the `auth_section`. That section is often [keystone_authtoken], whose other
        # options, such as `service_type = compute`, would be wrong for Placement and Neutron.
        login = sections[auth_section.lower()].values
        values = {key: text for key, text in values.items() if not _is_login_option(key)}
        values |= {key: text for key, text in login.items() if _is_login_option(key)}
    return {key: text for key, text in values.items() if text is not None and key != "auth_section"}


def _is_login_option(key: str) -> bool:
    return key.replace("-", "_") not in nova.SESSION_AND_ADAPTER_OPTIONS
