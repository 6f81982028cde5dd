"""Finds the problems that a service would have with its log, tracing, broker and notifications, for `config check`."""

from collections.abc import Iterator
from importlib.metadata import entry_points

from shardsched.adapters.nova.notifications.notifier import SchedulerNotifier, has_driver
from shardsched.cli.services import broker, tracing
from shardsched.cli.services.log_destinations import find_fallbacks
from shardsched.conf.loading import LoadedConfig
from shardsched.conf.parsing.problems import Problem
from shardsched.model.errors import InvalidInput, SchedulerError, Unreachable, quoted, suggestion
from shardsched.router.queue.notifier import Notifier


def find_service_problems(loaded: LoadedConfig) -> Iterator[Problem]:
    """Yield the problems. An unreachable broker is only a warning, as the services may run on another machine."""
    yield from (Problem("log", None, fallback.warning, is_error=False) for fallback in find_fallbacks(loaded.oslo_conf))
    if warning := tracing.describe_missing_packages(loaded.oslo_conf):
        yield Problem("tracing", None, warning, is_error=False)
    broker.set_service_defaults(loaded)
    broker_error = None
    try:
        broker.check_broker(loaded)
    except SchedulerError as error:
        broker_error = str(error)
        yield Problem("broker", None, broker_error, is_error=not isinstance(error, Unreachable))
    # Notifications share the broker's options, so the same mistake may be found twice.
    yield from (problem for problem in _find_notification_problems(loaded) if problem.message != broker_error)


def _find_notification_problems(loaded: LoadedConfig) -> Iterator[Problem]:
    """Build the notifier as a router would, and yield its problems. Building a notifier opens no connection."""
    conf, nova, host = loaded.oslo_conf, loaded.settings.nova, loaded.settings.host
    if nova and not has_driver(conf):
        return
    try:
        notifier = SchedulerNotifier(conf, nova, host) if nova else Notifier(conf, host)
    except InvalidInput as error:
        yield Problem("notifications", None, str(error))
        return
    notifier.close()
    installed_drivers = entry_points(group="oslo.messaging.notify.drivers").names
    for name in sorted(set(conf.oslo_messaging_notifications.driver) - installed_drivers - {""}):
        message = f"[oslo_messaging_notifications] driver {quoted(name)} is not installed, so it is skipped"
        yield Problem("notifications", None, message + suggestion(name, installed_drivers), is_error=False)
