"""One worker's state of its shard: the host table, and an engine for each profile in use."""

import contextlib
import logging
import time
from collections.abc import Callable

from shardsched.conf.rules import resolve
from shardsched.conf.settings import RuleSettings
from shardsched.db.inventory.shard_view import ShardView
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.plugins.stopwatch import Stopwatch
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import InvalidInput, PluginFailed
from shardsched.model.hosts.fleet import ShardDelta
from shardsched.model.hosts.inventory import Aggregate
from shardsched.model.plugins import Rules
from shardsched.model.requests.request import Request
from shardsched.shards.state.assumed_plans import AssumedPlans
from shardsched.shards.state.framework_cache import FrameworkCache

LOG = logging.getLogger(__name__)

# Measured load is read at most once a second, and less often in a large shard, so that reading it takes little time.
_LOAD_ROWS_PER_SECOND = 1000


class ShardState:
    def __init__(
        self,
        shard: str,
        view: ShardView,
        settings: RuleSettings,
        frameworks: FrameworkCache,
        stopwatch: Stopwatch | None,
    ) -> None:
        self.view = view
        self.hosts, self.assumed = HostTable(), AssumedPlans()
        self.delta_callbacks: list[Callable[[ShardDelta], None]] = []
        self.refreshed_at = time.monotonic()
        self._next_load_read_at = self.refreshed_at
        self._frameworks, self._last_refresh_found_no_change = frameworks, False
        self.shard, self._settings, self._stopwatch = shard, settings, stopwatch
        self._rules = resolve(settings, shard, ()).rules
        self._aggregates: tuple[Aggregate, ...] = ()
        # Aggregate metadata whose key starts with `conf:` overrides the settings. `_resolved_from` has the settings and
        # aggregates that produced `_rules`. `_last_seen` has those of the latest refresh. The two differ if the latest
        # `conf:` metadata causes an error and is therefore ignored.
        self._resolved_from: tuple[RuleSettings, tuple[Aggregate, ...]] = settings, ()
        self._last_seen: tuple[RuleSettings, tuple[Aggregate, ...]] = self._resolved_from
        self._engines: dict[str | None, Engine] = {}  # By profile name.
        self._logged_problems: list[tuple[int, str]] = []  # The level and the text of each problem in the metadata.

    def reconfigure(self, settings: RuleSettings) -> None:
        """Switch to these settings at the next refresh. Unusable settings raise InvalidInput and change nothing."""
        self._frameworks.require_usable(settings, [self.shard], self._aggregates)
        self._settings = settings

    def refresh(self) -> None:
        with self.assumed.lock:
            changelog_positions = dict(self.view.heads)
            delta = self.assumed.add_to(self.view.refresh(before_long_read=lambda: self.assumed.wait_until_at_most(0)))
            self._last_refresh_found_no_change = changelog_positions == self.view.heads
        self.hosts.apply(delta)
        self.hosts.images.now = self.view.clock()
        for callback in self.delta_callbacks:
            callback(delta)
        self.refreshed_at = time.monotonic()
        if delta.aggregates is not None:
            self._aggregates = delta.aggregates
        # New settings take effect here, so that they never change in the middle of a batch.
        if (sources := (self._settings, self._aggregates)) != self._last_seen:
            self._last_seen = sources
            self._apply_settings(*sources)
        if seconds := self._rules.max_report_age:
            self.hosts.set_silent_nodes(self.view.silent_node_ids(seconds))
        if self.refreshed_at >= self._next_load_read_at and self._is_load_needed():
            self._read_load()

    def try_skip_refresh(self) -> bool:
        """Return True if `refresh` would probably find no change and can be skipped.

        In either case, do the part of `refresh` that needs no query.
        """
        with self.assumed.lock:
            self.hosts.apply(self.assumed.add_to(ShardDelta()))
        self.hosts.images.now = self.view.clock()
        return (
            self._last_refresh_found_no_change
            and not self.view.has_nodes_to_read_again
            and self._settings == self._last_seen[0]
            and not self._rules.max_report_age
        )

    def engine(self, profile: str | None = None) -> Engine:
        """Return a profile's engine, or the default one. Raises InvalidInput (unknown profile) or PluginFailed."""
        name = self._rules.profile if profile is None else profile.lower()
        if (engine := self._engines.get(name)) is None:
            framework = self._frameworks.get(self._rules_of(profile))
            if _reads_load(framework) and not self._is_load_needed():
                self._read_load()
            engine = self._engines[name] = Engine(self.shard, self.hosts, framework, self._stopwatch)
        return engine

    def record_request_type(self, request: Request) -> None:
        """Count a request in the engine's statistics of request types, unless the request's profile is unusable."""
        with contextlib.suppress(InvalidInput, PluginFailed):
            self.engine(request.profile).record_request_type(request)

    def find_framework(self, profile: str | None = None) -> Framework | None:
        """Return a profile's plugins, or None if they cannot be built."""
        with contextlib.suppress(InvalidInput, PluginFailed):
            return self.engine(profile).framework
        return None

    def built_framework(self, profile: str | None) -> Framework | None:
        """Return a profile's plugins only if they are already built. Any thread may call this."""
        engine = self._engines.get(self._rules.profile if profile is None else profile.lower())
        return engine.framework if engine else None

    def built_frameworks(self) -> dict[str | None, Framework]:
        return {name: engine.framework for name, engine in self._engines.copy().items()}

    def check_plugins(self) -> None:
        """Raise PluginFailed if the default profile's plugins would fail every request. Any thread may call this."""
        if framework := self._frameworks.find(self._rules):
            framework.check()

    def _is_load_needed(self) -> bool:
        return any(_reads_load(engine.framework) for engine in self._engines.values())

    def _read_load(self) -> None:
        loads = self.view.fresh_loads()
        self.hosts.set_loads(loads)
        self._next_load_read_at = time.monotonic() + max(len(loads) / _LOAD_ROWS_PER_SECOND, 1.0)

    def _apply_settings(self, settings: RuleSettings, aggregates: tuple[Aggregate, ...]) -> None:
        resolved = resolve(settings, self.shard, aggregates)
        problems = [(logging.WARNING, warning) for warning in resolved.warnings]
        must_check_plugins = resolved.rules != self._rules and aggregates
        if must_check_plugins and (error := self._frameworks.find_error(settings, self.shard, aggregates)):
            message = f"Ignoring the `conf:` metadata of the shard {self.shard}, because it causes an error: {error}"
            problems.append((logging.ERROR, message))
            last_good = self._resolved_from[1]
            aggregates = () if self._frameworks.find_error(settings, self.shard, last_good) else last_good
            resolved = resolve(settings, self.shard, aggregates)
        self._log_new_problems(problems)
        self._resolved_from, self._rules = (settings, aggregates), resolved.rules
        # Plugins may keep state, so a profile's plugins are rebuilt only if that profile's rules have changed.
        self._engines = {name: engine for name, engine in self._engines.items() if self._is_current(engine.rules)}
        self._frameworks.keep_only(self._is_current)

    def _log_new_problems(self, problems: list[tuple[int, str]]) -> None:
        """Log a problem when it appears, and not again on each reload or change of an aggregate."""
        for level, message in problems:
            if (level, message) not in self._logged_problems:
                LOG.log(level, "%s", message)
        self._logged_problems = problems

    def _rules_of(self, profile: str | None) -> Rules:
        settings, aggregates = self._resolved_from
        return resolve(settings, self.shard, aggregates, profile).rules

    def _is_current(self, rules: Rules) -> bool:
        try:
            return rules == self._rules_of(rules.profile)
        except InvalidInput:
            return False


def _reads_load(framework: Framework) -> bool:
    return any(plugin.reads_load for plugin in (*framework.filters, *framework.weighers))
