"""A shard as one worker knows it: the host table, and an engine for each profile that is in use."""

import contextlib
import logging
import time
from collections.abc import Callable

from shardsched.conf.rules import resolve
from shardsched.conf.settings import RuleSettings
from shardsched.db.claims.optimistic import OptimisticClaim, presume
from shardsched.db.feed.shard_view import ShardView
from shardsched.engine.framework.cycle import Engine
from shardsched.engine.framework.profile import Framework
from shardsched.engine.framework.stopwatch import Stopwatch
from shardsched.engine.table.host_table import HostTable
from shardsched.model.errors import InvalidInput, PluginFailed
from shardsched.model.fleet import Plan, ShardDelta
from shardsched.model.inventory import Aggregate
from shardsched.model.plugins import Rules
from shardsched.shards.plugin_check import fault_in, require_usable

LOG = logging.getLogger(__name__)


class ShardState:
    def __init__(self, shard: str, view: ShardView, settings: RuleSettings, watch: Stopwatch | None) -> None:
        self.view = view
        self.hosts = HostTable()
        self.watchers: list[Callable[[ShardDelta], None]] = []
        self.refreshed_at = time.monotonic()
        self._is_quiet = False
        self._shard, self._watch = shard, watch
        self._settings = settings
        self._rules = resolve(settings, shard, ()).rules
        self._aggregates: tuple[Aggregate, ...] = ()
        self._resolved_from: tuple[RuleSettings, tuple[Aggregate, ...]] = settings, ()
        self._last_offered: tuple[RuleSettings, tuple[Aggregate, ...]] = self._resolved_from
        # By `Rules.profile`.
        self._engines: dict[str | None, Engine] = {}

    def reconfigure(self, settings: RuleSettings) -> None:
        """Raises InvalidInput, and then keeps the old ones."""
        require_usable(settings, [self._shard], self._aggregates)
        self._settings = settings

    def refresh(self) -> None:
        heads, delta = self.view.heads, self.view.refresh()
        self._is_quiet = heads == self.view.heads
        self.hosts.apply(delta)
        self.hosts.images.now = self.view.clock()
        for watcher in self.watchers:
            watcher(delta)
        self.refreshed_at = time.monotonic()
        if delta.aggregates is not None:
            self._aggregates = delta.aggregates
        # New settings take effect here, and so never in the middle of a round.
        if (sources := (self._settings, self._aggregates)) != self._last_offered:
            self._last_offered = sources
            self._take_on(*sources)
        if seconds := self._rules.max_report_age:
            self.hosts.set_silent(self.view.silent(seconds))

    def presume_fresh(self) -> bool:
        """Stand in for `refresh`, unless the last one found others' changes, or the next would do more than read."""
        if not self._is_quiet or self._settings != self._last_offered[0] or self._rules.max_report_age:
            return False
        self.hosts.images.now = self.view.clock()
        return True

    def presumption(self, plan: Plan) -> OptimisticClaim:
        return presume(self._shard, self.view.heads, plan, self.hosts.usage(self.hosts.row_of(plan.picks[0].node)))

    def engine(self, profile: str | None = None) -> Engine:
        """By default the shard's own. Raises InvalidInput for an unknown profile, and PluginFailed."""
        name = self._rules.profile if profile is None else profile.lower()
        if (engine := self._engines.get(name)) is None:
            engine = self._engines[name] = Engine(self._shard, self.hosts, self._rules_of(profile), self._watch)
        return engine

    def lineup(self, profile: str | None = None) -> Framework | None:
        """None where `engine` raises."""
        with contextlib.suppress(InvalidInput, PluginFailed):
            return self.engine(profile).lineup
        return None

    def built(self, profile: str | None) -> Framework | None:
        """Unlike `lineup` it builds nothing, so any thread may call it."""
        engine = self._engines.get(self._rules.profile if profile is None else profile.lower())
        return engine.lineup if engine else None

    def all_built(self) -> dict[str | None, Framework]:
        return {name: engine.lineup for name, engine in self._engines.copy().items()}

    def _take_on(self, settings: RuleSettings, aggregates: tuple[Aggregate, ...]) -> None:
        resolved = resolve(settings, self._shard, aggregates)
        for warning in resolved.warnings:
            LOG.warning("%s", warning)
        if resolved.rules != self._rules and aggregates and (fault := fault_in(settings, self._shard, aggregates)):
            LOG.error("Passing over the `conf:` metadata of the shard %s, under which %s", self._shard, fault)
            last_good = self._resolved_from[1]
            aggregates = () if fault_in(settings, self._shard, last_good) else last_good
            resolved = resolve(settings, self._shard, aggregates)
        self._resolved_from, self._rules = (settings, aggregates), resolved.rules
        # Plugins may keep state, so they are built anew only if their own rules have changed.
        self._engines = {name: engine for name, engine in self._engines.items() if self._is_current(engine)}

    def _rules_of(self, profile: str | None) -> Rules:
        settings, aggregates = self._resolved_from
        return resolve(settings, self._shard, aggregates, profile).rules

    def _is_current(self, engine: Engine) -> bool:
        try:
            return engine.rules == self._rules_of(engine.rules.profile)
        except InvalidInput:
            return False
