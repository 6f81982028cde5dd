"""Sorts queue entries with the plugin that `[queue] order` names."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from shardsched.model import plugins
from shardsched.model.errors import PluginFailed
from shardsched.model.plugins import Rules
from shardsched.model.queue.tickets import ProjectUse, Waiter
from shardsched.router.queue.entry import QueueEntry

LOG = logging.getLogger(__name__)

# Counting every project's usage scans the claims. If a scan is slow, its result is reused for _REUSE_FACTOR times as
# long as the scan took, counted from the start of the scan.
_SLOW_SCAN_SECONDS = 0.05
_REUSE_FACTOR = 20


class QueueSorter:
    """Calls the queue-order plugin. If the plugin fails, entries are sorted by priority and then by age."""

    def __init__(self, name: str, rules: Rules, read_use: Callable[[], ProjectUse]) -> None:
        self._name, self._read_use = name, read_use
        self._capacity: Counter[str] = Counter()
        self._used: dict[str | None, Counter[str]] = {}
        self._stale_at = 0.0
        self._has_failed = False
        try:
            self._plugin = plugins.installed(plugins.PLUGINS).classes[name](rules)
        except Exception as error:
            self._plugin = None
            self._log_failure(error)
        # True if the plugin alternates between projects according to their usage, as FairShare does.
        self.takes_turns = hasattr(self._plugin, "take_turns")

    def sort(self, entries: Sequence[QueueEntry]) -> list[QueueEntry]:
        if len(entries) < 2:
            return list(entries)
        use = self._project_use() if self.takes_turns and len({entry.waiter.project for entry in entries}) > 1 else None
        try:
            key = self._plugin.queue_key
            ordered = sorted(entries, key=lambda entry: (min(map(key, entry.waiter.requests)), entry.number))
            if use is None:
                return ordered
            remaining = {entry.number: entry for entry in ordered}
            turns: Iterable[Waiter] = self._plugin.take_turns([entry.waiter for entry in ordered], use)
            return [*(remaining.pop(waiter.number) for waiter in turns), *remaining.values()]
        except Exception as error:
            self._log_failure(error)
            return sorted(entries, key=lambda entry: (-entry.waiter.priority, entry.number))

    def record_placed(self, waiter: Waiter) -> None:
        if self.takes_turns:
            self._used.setdefault(waiter.project, Counter()).update(waiter.demand)

    def _project_use(self) -> ProjectUse:
        if (started := time.monotonic()) >= self._stale_at:
            capacity, used = self._read_use()
            self._capacity, self._used = Counter(capacity), {project: Counter(each) for project, each in used.items()}
            seconds = time.monotonic() - started
            self._stale_at = started + (seconds * _REUSE_FACTOR if seconds > _SLOW_SCAN_SECONDS else 0)
        return ProjectUse(self._capacity, self._used)

    def _log_failure(self, error: Exception) -> None:
        if not self._has_failed:
            LOG.error("Falling back to sorting by priority and age: %s", PluginFailed.from_error(self._name, error))
        self._has_failed = True
