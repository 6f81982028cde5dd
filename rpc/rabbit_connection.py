"""oslo.messaging's connection to RabbitMQ, with an option that the library still accepts but no longer honours."""

from typing import Any

from oslo_messaging._drivers import impl_rabbit


class RabbitConnection(impl_rabbit.Connection):  # type: ignore[misc]
    """Honours `ssl_enforce_hostname_verification = false`. The certificate must still be signed by `ssl_ca_file`.

    The oslo.messaging of older Nova releases does not check the name, so a working cloud's certificate may lack it.
    """

    def __init__(self, conf: Any, *arguments: Any, **options: Any) -> None:
        self._checks_name = conf.oslo_messaging_rabbit.ssl_enforce_hostname_verification
        super().__init__(conf, *arguments, **options)

    def _fetch_ssl_params(self) -> Any:
        params = super()._fetch_ssl_params()
        if isinstance(params, dict) and not self._checks_name:
            params.pop("server_hostname", None)
        return params
