"""A shard as one worker knows it: the host table, and an engine under the shard's present rules."""

import logging
import time

from shardsched.api.inventory import Aggregate
from shardsched.conf.rules import resolve
from shardsched.conf.settings import RuleSettings
from shardsched.db.view import ShardView
from shardsched.engine.cycle import Engine
from shardsched.engine.stopwatch import Stopwatch
from shardsched.engine.table import HostTable

LOG = logging.getLogger(__name__)


class ShardState:
    def __init__(self, shard: str, view: ShardView, settings: RuleSettings, watch: Stopwatch) -> None:
        self.view = view
        self.hosts = HostTable()
        self.refreshed_at = time.monotonic()
        self._shard, self._watch = shard, watch
        self._settings = settings
        self._rules = resolve(settings, shard, ()).rules
        self._aggregates: tuple[Aggregate, ...] = ()
        self._resolved_from: tuple[RuleSettings, tuple[Aggregate, ...]] | None = None
        self._engine: Engine | None = None

    def reconfigure(self, settings: RuleSettings) -> None:
        self._settings = settings

    def refresh(self) -> None:
        delta = self.view.refresh()
        self.hosts.apply(delta)
        self.refreshed_at = time.monotonic()
        if delta.aggregates is not None:
            self._aggregates = delta.aggregates
        # New settings take effect here, and so never in the middle of a round.
        if (sources := (self._settings, self._aggregates)) != self._resolved_from:
            resolved = resolve(sources[0], self._shard, sources[1])
            for warning in resolved.warnings:
                LOG.warning("%s", warning)
            self._resolved_from, self._rules, self._engine = sources, resolved.rules, None
        if seconds := self._rules.max_report_age:
            self.hosts.set_silent(self.view.silent(seconds))

    @property
    def engine(self) -> Engine:
        """Raises PluginFailed if one of the shard's plugins cannot be built."""
        if self._engine is None:
            self._engine = Engine(self._shard, self.hosts, self._rules, self._watch)
        return self._engine
