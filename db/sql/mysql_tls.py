"""One TLS context for all of PyMySQL's connections that have no TLS options.

For each, it would read the system's certificates, which it then does not check. That is nine tenths of the cost of
connecting, and a burst of work opens dozens of connections.
"""

import ssl
from typing import Any

import pymysql


class SharingConnection(pymysql.Connection):  # type: ignore[misc]
    _unchecked: ssl.SSLContext | None = None

    def _create_ssl_ctx(self, options: Any) -> Any:
        if options:
            return super()._create_ssl_ctx(options)
        SharingConnection._unchecked = self._unchecked or super()._create_ssl_ctx(options)
        return self._unchecked


def connect(_dialect: object, _record: object, arguments: list[Any], options: dict[str, Any]) -> Any:
    """For SQLAlchemy's event `do_connect`."""
    return SharingConnection(*arguments, **options)
