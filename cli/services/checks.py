"""Finds, for `config check`, what a service would report about its log and its broker when it starts."""

from collections.abc import Iterator

from shardsched.cli.services import broker
from shardsched.cli.services.log_destinations import find_fallbacks
from shardsched.conf.loading import Loaded
from shardsched.conf.parsing.problems import Problem
from shardsched.model.errors import SchedulerError, Unreachable


def find_service_problems(loaded: Loaded) -> Iterator[Problem]:
    """An unreachable broker is only a warning, because the command may run on any machine."""
    yield from (Problem("log", None, fallback.warning, is_error=False) for fallback in find_fallbacks(loaded.oslo_conf))
    broker.set_service_defaults(loaded)
    try:
        broker.check_broker(loaded)
    except SchedulerError as error:
        yield Problem("broker", None, str(error), is_error=not isinstance(error, Unreachable))
