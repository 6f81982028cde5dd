"""The options of `[queue]`."""

from typing import Final

from oslo_config import cfg, types

from shardsched.conf import plugin_catalog
from shardsched.conf.parsing.values import CheckedOpt
from shardsched.conf.settings import QueueSettings
from shardsched.model import plugins

_YEAR = 365 * 86_400


def _order_name(written: str) -> str:
    [name] = plugin_catalog.plugin_names([written])
    if not hasattr(plugins.installed(plugins.PLUGINS).classes[name], "queue_key"):
        raise ValueError(f"the plugin {name} is no queue order; use Priority, FairShare or another with queue_key()")
    return name


def _seconds(name: str, least: float, meaning: str) -> cfg.Opt:
    return cfg.FloatOpt(name, default=getattr(QueueSettings, name), min=least, max=_YEAR, help=meaning)


_LISTED: Final = (
    CheckedOpt(
        "order",
        types.String(),
        _order_name,
        default=QueueSettings.order,
        help="The plugin that says which submitted request goes first: Priority, FairShare, or one of your own.",
    ),
    _seconds(
        "initial_backoff", 0.01, "Seconds before a refused request is tried again. They double with each refusal."
    ),
    _seconds("max_backoff", 0.01, "The most that the backoff grows to."),
    _seconds(
        "reserve_after",
        0,
        "Seconds of waiting after which a request may keep room as it comes free, one at a time in each shard. "
        "0 turns this off, and lets small requests starve a large one.",
    ),
    _seconds("gang_timeout", 0.01, "Seconds from a gang's first member until it times out, if it is still incomplete."),
    _seconds("preemption_hold", 0.01, "Seconds for which room is held for a preemptor while its victims go."),
    cfg.IntOpt(
        "max_waiting",
        default=QueueSettings.max_waiting,
        min=1,
        help="Requests that may be in the queue. Further ones get `overloaded`.",
    ),
    _seconds("keep_outcomes", 1, "Seconds for which the outcome of a submitted request can be polled."),
)
QUEUE: Final = {opt.dest: opt for opt in _LISTED}
