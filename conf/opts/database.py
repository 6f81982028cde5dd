"""A section that names a database."""

from shardsched.conf.opts import options
from shardsched.conf.parsing import urls, values
from shardsched.conf.parsing.sections import Section
from shardsched.conf.settings import DatabaseSettings


def database_settings(section: Section) -> DatabaseSettings:
    chosen = {name: values.default(opt) for name, opt in options.DATABASE.items()} | section.values
    return DatabaseSettings(
        url=urls.with_parameters(chosen["connection"] or urls.default_database_url(), chosen["connection_parameters"]),
        max_pool_size=chosen["max_pool_size"],
        max_overflow=chosen["max_overflow"],
        connection_recycle_time=chosen["connection_recycle_time"],
    )
