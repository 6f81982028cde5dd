"""Options of [database], and of the other database sections that Nova mode uses."""

import copy
from collections.abc import Mapping
from typing import Any, Final

import platformdirs
from oslo_config import cfg
from oslo_config.types import ConfigType, Integer, String
from oslo_db.options import database_opts  # type: ignore[import-untyped, unused-ignore]

from shardsched.conf.parsing.sources import PROJECT
from shardsched.conf.parsing.values import ValidatedOpt, index_opts
from shardsched.conf.settings import DatabaseSettings
from shardsched.model.text.urls import validate_database_url

OSLO_DB_OPTS: Final = index_opts(*database_opts)


def _connection_opts(help_text: str) -> dict[str, cfg.Opt]:
    return index_opts(ValidatedOpt("connection", validate_database_url, secret=True, help=help_text))


def _oslo_opt(name: str, opt_type: ConfigType[Any], help_text: str) -> cfg.Opt:
    """Return a copy of an oslo.db option with our own help text, and with a type that checks its range."""
    opt = copy.copy(OSLO_DB_OPTS[name])
    opt.type, opt.help = opt_type, help_text
    return opt


DATABASE_OPTS: Final = _connection_opts(
    "SQLAlchemy URL of shardsched's database, such as mysql+pymysql://USER:PASSWORD@HOST/shardsched or "
    "postgresql+psycopg://USER:PASSWORD@HOST/shardsched. The default is an SQLite file in the user's data folder."
) | index_opts(
    _oslo_opt("connection_parameters", String(), "Query parameters to add to the URL, as in a=1&b=2."),
    _oslo_opt("max_pool_size", Integer(min=0), "Number of connections that a process keeps open. 0 means no limit."),
    _oslo_opt("max_overflow", Integer(min=-1), "Number of extra connections allowed under load. -1 means no limit."),
    _oslo_opt(
        "connection_recycle_time", Integer(min=-1), "Seconds after which a connection is replaced. -1 means never."
    ),
)

# These sections also accept the other options of [database].
NOVA_MODE_SECTIONS: Final = {
    "api_database": _connection_opts("URL of Nova's API database. Setting it enables Nova mode."),
    "placement_database": _connection_opts("In Nova mode, the URL of Placement's database. It is only read."),
    "shardsched_database": _connection_opts(
        "In Nova mode, the URL of shardsched's database, because [database] is then Nova's cell0."
    ),
}


def build_database_settings(section_values: Mapping[str, Any]) -> DatabaseSettings:
    values = {name: section_values.get(name, opt.default) for name, opt in DATABASE_OPTS.items()}
    return DatabaseSettings(values.pop("connection") or _build_default_url(), **values)


def _build_default_url() -> str:
    path = str(platformdirs.user_data_path(PROJECT) / f"{PROJECT}.sqlite")
    if "%" not in path and "?" not in path:
        return f"sqlite:///{path}"
    # SQLAlchemy must build this URL, because its versions escape % and ? differently. It is slow to import, so it is
    # imported only here.
    from sqlalchemy import URL

    return URL.create("sqlite", database=path).render_as_string()
