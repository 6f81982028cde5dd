"""Nova mode's settings, and the parts of Nova's configuration that shardsched cannot honour."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from shardsched.conf.nova import options
from shardsched.conf.opts.database import database_settings
from shardsched.conf.parsing import values
from shardsched.conf.parsing.problems import Problem
from shardsched.conf.parsing.sections import Section
from shardsched.conf.settings import NovaRequestSettings, NovaSettings

_NEEDED = {
    "shardsched_database": ("connection", "a database of shardsched's own, on the server that holds Nova's"),
    "placement_database": ("connection", "Placement's database, as in placement.conf; a read-only user will do"),
    "database": ("connection", "cell0's database, as nova-scheduler has it"),
    "DEFAULT": ("transport_url", "the broker that Nova's API and super-conductor use"),
    "placement": ("auth_type", "how to sign in to Placement, as nova-scheduler has it"),
}


def build_nova(sections: Mapping[str, Section], problems: list[Problem]) -> NovaSettings:
    def section(name: str) -> Section:
        return sections.get(name, Section())

    switch = section("api_database").places["connection"]
    for name, (key, meaning) in _NEEDED.items():
        is_invalid = key in section(name).places and key not in section(name).values
        signs_in_elsewhere = name == "placement" and "auth_section" in section(name).values
        if not (section(name).values.get(key) or is_invalid or signs_in_elsewhere):
            problems.append(switch.error(f"[api_database] turns Nova mode on, which needs [{name}] {key}: {meaning}"))
    _check_ledger_is_apart(sections, problems)
    _name_what_differs(sections, problems)
    chosen: dict[str, Any] = {
        key: section(name).values.get(key, values.default(opt))
        for name, opts in options.BY_SECTION.items()
        for key, opt in opts.items()
    }
    return NovaSettings(
        api_database=database_settings(section("api_database")),
        cell0_database=database_settings(section("database")),
        placement_database=database_settings(section("placement_database")),
        placement=_service(sections, "placement"),
        neutron=_service(sections, "neutron"),
        requests=NovaRequestSettings(**{field.name: chosen[field.name] for field in fields(NovaRequestSettings)}),
        service_down_time=_down_time(chosen["service_down_time"], chosen["report_interval"]),
        report_interval=chosen["report_interval"],
        discover_hosts_in_cells_interval=chosen["discover_hosts_in_cells_interval"],
    )


def check_outside_nova_mode(sections: Mapping[str, Section], problems: list[Problem]) -> None:
    """Otherwise a forgotten nova.conf would quietly start an empty scheduler on SQLite."""
    for name in ("shardsched_database", "placement_database"):
        if (section := sections.get(name)) and section.values.get("connection"):
            cause = f"[{name}] is read only in Nova mode; pass nova.conf too, which sets [api_database] connection"
            problems.append(section.places["connection"].error(cause))


def _down_time(down_time: int, report_interval: int) -> int:
    """Nova lengthens a time in which a compute could not have reported."""
    return down_time if down_time > report_interval else int(report_interval * 2.5)


def _service(sections: Mapping[str, Section], name: str) -> dict[str, str]:
    own = sections.get(name, Section()).values
    shared = sections.get(str(own.get("auth_section")).lower(), Section()).values
    return {key: text for key, text in (own | shared).items() if text is not None and key != "auth_section"}


def _check_ledger_is_apart(sections: Mapping[str, Section], problems: list[Problem]) -> None:
    ledger = sections.get("shardsched_database", Section())
    for name in ("api_database", "database", "placement_database"):
        url = sections.get(name, Section()).values.get("connection")
        if url and url == ledger.values.get("connection"):
            cause = (
                f"[shardsched_database] connection is the same as [{name}]'s; shardsched needs a database of its own"
            )
            problems.append(ledger.places["connection"].error(cause))


def _name_what_differs(sections: Mapping[str, Section], problems: list[Problem]) -> None:
    scheduler = sections.get("scheduler", Section())
    if "workers" in scheduler.places:
        cause = "[scheduler] workers has no effect on shardsched; `serve --workers N` sets the workers of each shard"
        problems.append(scheduler.places["workers"].warning(cause))
    for section in sections.values():
        if section.values.get("max_report_age"):
            cause = "max_report_age is refused in Nova mode, where service_down_time says when a host is silent"
            problems.append(section.places["max_report_age"].error(cause))
    notifications = sections.get("oslo_messaging_notifications", Section())
    if set(notifications.values.get("driver", ())) - {"noop", "", None}:
        cause = "shardsched does not send the scheduler.select_destinations.start and .end notifications"
        problems.append(notifications.places["driver"].warning(cause))
