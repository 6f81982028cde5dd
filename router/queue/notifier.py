"""Sends the queue's notifications through oslo.messaging."""

from typing import Any

import oslo_messaging
from oslo_config import cfg

from shardsched.model.errors import Unreachable
from shardsched.rpc.transport import SEND_RETRIES, open_notification_transport


class _CheckedTransport(oslo_messaging.transport.NotificationTransport):  # type: ignore[misc]
    """Records a failure to send, so that `Notifier.send` can report it.

    oslo.messaging's drivers only log such a failure, so the caller would not know that the notification was lost.
    """

    failure: Exception | None = None

    def _send_notification(self, *arguments: Any, **options: Any) -> None:
        try:
            super()._send_notification(*arguments, **options)
        except Exception as error:
            self.failure = error


class Notifier:
    """Sends notifications as `[oslo_messaging_notifications]` says, except that the default driver is messagingv2."""

    def __init__(self, conf: cfg.ConfigOpts, host: str) -> None:
        self._transport = _CheckedTransport(open_notification_transport(conf)._driver)
        driver = None if conf.oslo_messaging_notifications.driver else "messagingv2"
        self._notifier = oslo_messaging.Notifier(self._transport, f"shardsched.{host}", driver, retry=SEND_RETRIES)

    def send(self, event: str, payload: dict[str, Any]) -> None:
        """Send one notification, or raise Unreachable. Only one thread may call this."""
        self._transport.failure = None
        self._notifier.info({}, event, payload)
        if self._transport.failure:
            raise Unreachable(f"cannot send notifications: {type(self._transport.failure).__name__}")

    def close(self) -> None:
        self._transport.cleanup()
