"""Sends the notifications `scheduler.select_destinations.start` and `.end` in the background, so no boot waits."""

import logging
import queue
from typing import Final, Literal

import oslo_messaging
from oslo_config import cfg

from shardsched.adapters.nova.notifications.payloads import Primitive, legacy_payload, versioned_payload
from shardsched.adapters.nova.objects.context import RequestContext
from shardsched.concurrency.threads import start_daemon_thread
from shardsched.conf.settings import NovaSettings
from shardsched.rpc.transport import open_notification_transport

LOG = logging.getLogger(__name__)

Phase = Literal["start", "end"]

_MAX_WAITING: Final = 2000
_CLOSE_SECONDS: Final = 5.0


def has_driver(conf: cfg.ConfigOpts) -> bool:
    section = getattr(conf, "oslo_messaging_notifications", None)
    return bool(set(getattr(section, "driver", None) or ()) - {"noop", ""})


class SchedulerNotifier:
    """Queues notifications, and sends them from a background thread. It drops new ones while the queue is full.

    The constructor makes no connection, and raises InvalidInput if the settings cannot be used.
    """

    def __init__(self, conf: cfg.ConfigOpts, settings: NovaSettings, host: str) -> None:
        self._transport = open_notification_transport(conf)
        self._formats = []
        if settings.notification_format != "versioned":
            self._formats.append((oslo_messaging.Notifier(self._transport, f"scheduler.{host}"), legacy_payload))
        if settings.notification_format != "unversioned":
            topics = list(settings.versioned_notifications_topics)
            notifier = oslo_messaging.Notifier(self._transport, f"nova-scheduler:{host}", topics=topics)
            self._formats.append((notifier, versioned_payload))
        self._waiting: queue.SimpleQueue[tuple[Phase, RequestContext, Primitive] | None] = queue.SimpleQueue()
        self._is_dropping = False
        self._thread = start_daemon_thread(self._send_waiting)

    def notify(self, phase: Phase, context: RequestContext, spec: Primitive) -> None:
        was_dropping, self._is_dropping = self._is_dropping, self._waiting.qsize() >= _MAX_WAITING
        if not self._is_dropping:
            self._waiting.put((phase, context, spec))
        elif not was_dropping:
            LOG.warning("Dropping notifications, because %d are waiting for their broker", _MAX_WAITING)

    def close(self) -> None:
        self._waiting.put(None)  # This tells the thread to end.
        self._thread.join(_CLOSE_SECONDS)
        if not self._thread.is_alive():
            self._transport.cleanup()

    def _send_waiting(self) -> None:
        for phase, context, spec in iter(self._waiting.get, None):
            for notifier, build_payload in self._formats:
                try:
                    notifier.info(context, f"scheduler.select_destinations.{phase}", build_payload(spec))
                except Exception:
                    LOG.exception("Cannot send a notification for request %s", context.request_id)
