"""Builds and caches a shard's plugins.

Settings are also checked by building their plugins, because individually valid options may conflict with each other.
"""

from collections.abc import Callable, Iterable, Sequence

from shardsched.conf.rules import resolve
from shardsched.conf.settings import RuleSettings
from shardsched.constraints.registry import CONSTRAINTS
from shardsched.engine.framework.profile import Framework
from shardsched.model.errors import InvalidInput, PluginFailed
from shardsched.model.hosts.inventory import Aggregate
from shardsched.model.plugins import Rules


class FrameworkCache:
    """Keeps a Framework (a set of built plugins) for each `Rules` (a shard's resolved options).

    If settings are checked and later used, the cache avoids building their plugins twice.
    """

    def __init__(self) -> None:
        self._frameworks: list[Framework] = []

    def get(self, rules: Rules) -> Framework:
        """Return the framework for the rules, building it if necessary. Raises PluginFailed."""
        if (framework := self.find(rules)) is None:
            self._frameworks.append(framework := Framework(rules, CONSTRAINTS))
        return framework

    def find(self, rules: Rules) -> Framework | None:
        """Return the framework for the rules only if it is already built. Any thread may call this."""
        return next((each for each in self._frameworks if each.rules == rules), None)

    def keep_only(self, is_current: Callable[[Rules], bool]) -> None:
        outdated = [each for each in self._frameworks if not is_current(each.rules)]
        self._frameworks = [each for each in self._frameworks if each not in outdated]
        for framework in outdated:
            framework.close()

    def find_error(
        self, settings: RuleSettings, shard: str, aggregates: Sequence[Aggregate], profile: str | None = None
    ) -> str | None:
        """Build the shard's plugins. Return the error message if that fails, or else None."""
        try:
            self.get(resolve(settings, shard, aggregates, profile).rules)
        except PluginFailed as error:
            return str(error)
        return None

    def require_usable(self, settings: RuleSettings, shards: Iterable[str], aggregates: Sequence[Aggregate]) -> None:
        """Raise InvalidInput if some shard's plugins cannot be built with the settings in the config files."""
        for shard in sorted(shards):
            # If the plugins can be built without the aggregates, the error comes from the aggregates' `conf:` metadata.
            # Do not raise such an error, because workers ignore invalid metadata.
            if self.find_error(settings, shard, aggregates) and (error := self.find_error(settings, shard, ())):
                raise InvalidInput(f"in the shard {shard}, {error}")
