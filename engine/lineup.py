"""One profile's plugins, built once and sorted by the points that they take part in."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from shardsched.api import plugins
from shardsched.api.errors import PluginFailed
from shardsched.api.plugins import Rules
from shardsched.api.request import Request
from shardsched.engine import points
from shardsched.engine.plugins import Filter, Weigher
from shardsched.engine.weighers.parts import TopologyPreferenceWeigher
from shardsched.engine.weighers.preferences import STATED

T = TypeVar("T")


class Lineup:
    """A class that is listed more than once is built once, so its points can share state. Raises PluginFailed."""

    def __init__(self, rules: Rules) -> None:
        built: dict[object, Any] = {}

        def build(kind: str, name: str) -> Any:
            try:
                cls = plugins.installed(kind).classes[name]
                if cls not in built:
                    built[cls] = cls(rules)
            except Exception as error:
                raise PluginFailed.blaming(name, error) from error
            return built[cls]

        def having(point: type[Any]) -> list[Any]:
            return [plugin for plugin in built.values() if isinstance(plugin, point)]

        self.filters: list[Filter] = [build(plugins.FILTERS, name) for name in rules.filters]
        self.weighers: list[Weigher] = [build(plugins.WEIGHERS, name) for name in rules.weighers if not rules.driver]
        others = [build(plugins.PLUGINS, name) for name in rules.plugins]
        self.filters += [each for each in others if isinstance(each, Filter) and each not in self.filters]
        self.weighers += [each for each in others if isinstance(each, Weigher) and each not in self.weighers]
        self.weighers += [
            kind(rules) for kind in (*STATED, TopologyPreferenceWeigher) if kind not in built and not rules.driver
        ]
        self.driver: points.Driver | None = build(plugins.DRIVERS, rules.driver) if rules.driver else None
        self.everyone: list[object] = list(built.values())
        self.queue_orders: list[points.QueueOrder] = having(points.QueueOrder)
        self.pre_filters: list[points.PreFilter] = having(points.PreFilter)
        self.post_filters: list[points.PostFilter] = having(points.PostFilter)
        self.preemptors: list[points.MakeRoom] = having(points.MakeRoom)
        self.pre_scores: list[points.PreScore] = having(points.PreScore)
        self.advisors: list[points.Advisor] = having(points.Advisor)
        self.reserves: list[points.Reserve] = having(points.Reserve)
        self.permits: list[points.Permit] = having(points.Permit)
        self.pre_binds: list[points.PreBind] = having(points.PreBind)
        self.binds: list[points.Bind] = having(points.Bind)
        self.observers: list[points.Observer] = having(points.Observer)
        if rules.rehearsal:
            self.reserves, self.permits, self.pre_binds, self.binds, self.observers = [], [], [], [], []
        self.follows_picks = bool(self.reserves or self.permits or self.pre_binds or self.binds)
        # Such plugins act outside the table, so they are spared a repeat of a request that is placed.
        self.reaches_out = self.follows_picks or bool(self.advisors)
        # Whether a decision that is thrown away would have been heard of, or acted on.
        self.is_discreet = not (self.reaches_out or self.post_filters or self.driver)
        for name, plugin in zip(rules.plugins, others, strict=True):
            if hasattr(plugin, "reserve") != hasattr(plugin, "unreserve"):
                raise PluginFailed(f"the plugin {name} must have both reserve() and unreserve(), or neither")
            if not isinstance(plugin, (Filter, Weigher, *points.OF_PLUGINS)):
                raise PluginFailed(f"the plugin {name} has no method of an extension point, such as bind()")
        if rules.driver and not hasattr(self.driver, "propose"):
            raise PluginFailed(f"the driver {rules.driver} has no method propose()")

    def in_order(self, waiting: Iterable[T], request_of: Callable[[T], Request]) -> list[T]:
        """The first queue order counts most, and ties stay as they were. Raises PluginFailed."""
        ordered = list(waiting)
        for plugin in reversed(self.queue_orders):
            try:
                keys = [plugin.queue_key(request_of(each)) for each in ordered]
                ordered = [ordered[index] for index in sorted(range(len(keys)), key=keys.__getitem__)]
            except Exception as error:
                raise PluginFailed.blaming(name_of(plugin), error) from error
        return ordered


def name_of(plugin: object) -> str:
    return getattr(plugin, "name", type(plugin).__name__)


def run(plugin: object, method: Callable[..., T], *arguments: object, gives: Any = object) -> T:
    """Call a plugin's method. If it raises, or its result is not of the type `gives`, it is blamed by name."""
    try:
        result = method(*arguments)
        if not isinstance(result, gives):
            raise TypeError(f"{method.__name__}() cannot return {type(result).__name__}")
    except Exception as error:
        raise PluginFailed.blaming(name_of(plugin), error) from error
    return result


def applying(candidates: Iterable[T], request: Request) -> list[T]:
    return [
        each for each in candidates if not (applies := getattr(each, "applies", None)) or run(each, applies, request)
    ]
