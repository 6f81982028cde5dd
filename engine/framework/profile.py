"""Instantiates a profile's plugins, and groups them by the extension points that they implement.

A profile is a named scheduling configuration, as in kube-scheduler.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from shardsched.engine.plugins import extension_points
from shardsched.engine.plugins.base import Filter, Weigher
from shardsched.engine.plugins.questions import QuestionAdvisor
from shardsched.engine.table.host_table import HostTable
from shardsched.model import plugins
from shardsched.model.errors import PluginFailed
from shardsched.model.hosts.plan import Plan
from shardsched.model.labels.dependencies import Dependencies
from shardsched.model.plugins import Rules
from shardsched.model.requests.request import Request

T = TypeVar("T")


class ConstraintSet(Protocol):
    """The interface through which the engine runs the constraints. `constraints.registry` implements it."""

    weighers: Sequence[type[Weigher]]

    def dependencies(self, request: Request) -> Dependencies: ...
    def prepare(self, hosts: HostTable, request: Request) -> None: ...
    def filters(self, hosts: HostTable, request: Request, rules: Rules, optional: Sequence[Filter]) -> list[Filter]: ...
    def request_filters(self, hosts: HostTable, request: Request, rules: Rules) -> list[Filter]: ...
    def colocations(self, hosts: HostTable, request: Request) -> dict[str, str]: ...
    def add_to_plan(self, hosts: HostTable, plan: Plan) -> Plan: ...


class Framework:
    """The plugins of one profile, with one object per plugin class. Creating a Framework may raise PluginFailed."""

    def __init__(self, rules: Rules, constraints: ConstraintSet) -> None:
        self.rules, self.constraints = rules, constraints
        built: dict[object, Any] = {}

        def build(entry_point_group: str, name: str) -> Any:
            try:
                cls = plugins.installed(entry_point_group).classes[name]
                if cls not in built:
                    built[cls] = cls(rules)
            except PluginFailed:
                raise
            except Exception as error:
                raise PluginFailed.from_error(name, error) from error
            return built[cls]

        def implementing(point: type[Any]) -> list[Any]:
            return [plugin for plugin in built.values() if isinstance(plugin, point)]

        listed_filters = [build(plugins.FILTERS, name) for name in rules.filters]
        self.filters: list[Filter] = [plugin for plugin in listed_filters if not plugin.is_constraint]
        self.weighers: list[Weigher] = [build(plugins.WEIGHERS, name) for name in rules.weighers if not rules.driver]
        listed_plugins = [build(plugins.PLUGINS, name) for name in rules.plugins]
        self.filters += [
            plugin for plugin in listed_plugins if isinstance(plugin, Filter) and plugin not in self.filters
        ]
        self.weighers += [
            plugin for plugin in listed_plugins if isinstance(plugin, Weigher) and plugin not in self.weighers
        ]
        self.weighers += [cls(rules) for cls in constraints.weighers if cls not in built and not rules.driver]
        self.driver: extension_points.Driver | None = build(plugins.DRIVERS, rules.driver) if rules.driver else None
        # An external plugin is one from another package.
        self.has_external_filters = any(map(_is_external, self.filters))
        self.has_external_weighers = any(map(_is_external, self.weighers))
        self.all_plugins: list[object] = list(built.values())
        self.queue_orders: list[extension_points.QueueOrder] = implementing(extension_points.QueueOrder)
        self.pre_filters: list[extension_points.PreFilter] = implementing(extension_points.PreFilter)
        self.post_filters: list[extension_points.PostFilter] = implementing(extension_points.PostFilter)
        self.preemption_plugins: list[extension_points.MakeRoom] = implementing(extension_points.MakeRoom)
        self.pre_scores: list[extension_points.PreScore] = implementing(extension_points.PreScore)
        # Advisors are slow plugins that filter and score nodes. They run outside the worker's lock.
        self.advisors: list[extension_points.Advisor | QuestionAdvisor] = implementing(extension_points.Advisor)
        self.advisors += implementing(QuestionAdvisor)
        self.reserves: list[extension_points.Reserve] = implementing(extension_points.Reserve)
        self.permits: list[extension_points.Permit] = implementing(extension_points.Permit)
        self.pre_binds: list[extension_points.PreBind] = implementing(extension_points.PreBind)
        self.binds: list[extension_points.Bind] = implementing(extension_points.Bind)
        self.observers: list[extension_points.Observer] = implementing(extension_points.Observer)
        if rules.is_dry_run:
            self.reserves, self.permits, self.pre_binds, self.binds, self.observers = [], [], [], [], []
        self.has_binding_cycle = bool(self.reserves or self.permits or self.pre_binds or self.binds)
        # Binding plugins and advisors have side effects. If a request is already placed and is sent again, they must
        # not run again.
        self.has_side_effects = self.has_binding_cycle or bool(self.advisors)
        for name, plugin in zip(rules.plugins, listed_plugins, strict=True):
            if hasattr(plugin, "reserve") != hasattr(plugin, "unreserve"):
                raise PluginFailed(f"the plugin {name} must have both reserve() and unreserve(), or neither")
            if not isinstance(plugin, (Filter, Weigher, QuestionAdvisor, *extension_points.PLUGIN_POINTS)):
                raise PluginFailed(f"the plugin {name} has no method of an extension point, such as bind()")
        if rules.driver and not hasattr(self.driver, "propose"):
            raise PluginFailed(f"the driver {rules.driver} has no method propose()")

    def check(self) -> None:
        """Raise PluginFailed if an advisor is currently unable to filter or score any nodes. This may be slow."""
        for advisor in self.advisors:
            if isinstance(advisor, QuestionAdvisor):
                advisor.check()

    def close(self) -> None:
        for advisor in self.advisors:
            if isinstance(advisor, QuestionAdvisor):
                advisor.close()

    def sort_waiting(self, waiting: Iterable[T], request_of: Callable[[T], Request]) -> list[T]:
        """Sort stably by the QueueOrder plugins' keys. The first plugin takes precedence. Raises PluginFailed."""
        ordered = list(waiting)
        for plugin in reversed(self.queue_orders):
            try:
                keys = [plugin.queue_key(request_of(each)) for each in ordered]
                ordered = [ordered[index] for index in sorted(range(len(keys)), key=keys.__getitem__)]
            except Exception as error:
                raise PluginFailed.from_error(plugin_name(plugin), error) from error
        return ordered


def plugin_name(plugin: object) -> str:
    return getattr(plugin, "name", type(plugin).__name__)


def call_plugin(plugin: object, method: Callable[..., T], *arguments: object, returns: Any = object) -> T:
    """Call a plugin's method. Raise PluginFailed if it raises, or if its result is not of the type `returns`."""
    try:
        result = method(*arguments)
        if not isinstance(result, returns):
            raise TypeError(f"{method.__name__}() cannot return {type(result).__name__}")
    except Exception as error:
        raise PluginFailed.from_error(plugin_name(plugin), error) from error
    return result


def applicable_plugins(candidates: Iterable[T], request: Request) -> list[T]:
    """Return the plugins that apply to the request. A plugin without an `applies` method always applies."""
    return [
        plugin
        for plugin in candidates
        if not (applies := getattr(plugin, "applies", None)) or call_plugin(plugin, applies, request)
    ]


def _is_external(plugin: object) -> bool:
    return not type(plugin).__module__.startswith("shardsched.")
