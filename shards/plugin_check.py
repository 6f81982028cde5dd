"""Whether a shard's plugins can be built under its settings. Options that are each valid may not be so together."""

from collections.abc import Iterable, Sequence

from shardsched.conf.rules import resolve
from shardsched.conf.settings import RuleSettings
from shardsched.engine.framework.profile import Framework
from shardsched.model.errors import InvalidInput, PluginFailed
from shardsched.model.inventory import Aggregate


def fault_in(
    rules: RuleSettings, shard: str, aggregates: Sequence[Aggregate], profile: str | None = None
) -> str | None:
    try:
        Framework(resolve(rules, shard, aggregates, profile).rules)
    except PluginFailed as failure:
        return str(failure)
    return None


def require_usable(rules: RuleSettings, shards: Iterable[str], aggregates: Sequence[Aggregate]) -> None:
    """Raises InvalidInput if the files are at fault. A worker does without `conf:` metadata that is."""
    for shard in sorted(shards):
        if (fault := fault_in(rules, shard, ())) and fault_in(rules, shard, aggregates):
            raise InvalidInput(f"in the shard {shard}, {fault}")
