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
        self._aggregates: tuple[Aggregate, ...] = ()
        self._engine: Engine | None = None

    def refresh(self) -> None:
        delta = self.view.refresh()
        self.hosts.apply(delta)
        self.refreshed_at = time.monotonic()
        if delta.aggregates is not None and delta.aggregates != self._aggregates:
            self._aggregates, self._engine = delta.aggregates, None

    @property
    def engine(self) -> Engine:
        """Raises PluginFailed if one of the shard's plugins cannot be built."""
        if self._engine is None:
            resolved = resolve(self._settings, self._shard, self._aggregates)
            for warning in resolved.warnings:
                LOG.warning("%s", warning)
            self._engine = Engine(self._shard, self.hosts, resolved.rules, self._watch)
        return self._engine
