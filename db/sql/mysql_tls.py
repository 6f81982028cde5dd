"""Shares one TLS context among all PyMySQL connections that have no TLS options.

PyMySQL would otherwise load the system's CA certificates for each such connection, even though these connections do
not verify the server. A burst of calls opens dozens of connections. With the shared context, a connection opens more
than ten times as fast (see "Optimizations" in docs/performance.md).
"""

import ssl
from typing import Any

import pymysql


class SharedContextConnection(pymysql.Connection):  # type: ignore[misc]
    _default_context: ssl.SSLContext | None = None

    def _create_ssl_ctx(self, options: Any) -> Any:
        if options:
            return super()._create_ssl_ctx(options)
        SharedContextConnection._default_context = self._default_context or super()._create_ssl_ctx(options)
        return self._default_context
